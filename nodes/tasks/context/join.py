"""Joining each row with the row of the same domain and number in a side dataset."""

from collections.abc import Mapping
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Once
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.batch.each_row import EachRow
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.nodes.tasks.context.build import builder_before
from tokenloom.nodes.tasks.context.side_data import SideData
from tokenloom.nodes.tasks.context.side_records import Passages, Teacher
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Row, Step

Sources = Mapping[str, Source[Any]]


class _Join(EachRow):
    """Adds the fields that `read` makes of the side record. It goes by a row's origin, so any order is aligned."""

    option: str

    def join(self, sources: Sources, path: Any, once: Once | None, read: Passages | Teacher) -> None:
        once = once or Once()
        self._partners, self._read = once(once(SideData, sources, self.option, path).partners, read.columns), read

    @classmethod
    def declare_files(cls, sources: Sources, path: Any, once: Once) -> Declaration:
        digests, key = once(SideData, sources, cls.option, path).digests, f"the digest of the {cls.option} files"
        return Declaration(source_fingerprint={name: {key: digest} for name, digest in digests.items()})

    def fields_of(self, row: Row) -> dict[str, Any]:
        file, position = row.origins[0]
        partner = self._partners[file.source, file.url]
        place = partner.row_beside(position)
        (record,) = partner.side.fetch([place])
        if isinstance(record, RecordError):
            raise record
        try:
            return row.fields | self._read(record)
        except RecordError as error:
            raise error.at(*place) from None


class AddPassages(_Join):
    """Fills the contexts from the dataset at `retrieval`, or at the path that a source has under that name."""

    option = "retrieval"

    def __init__(
        self,
        source: BaseNode[Step],
        encoder: Encoder,
        sources: Sources,
        retrieval: Any = None,
        once: Once | None = None,
    ) -> None:
        super().__init__(source)
        self.join(sources, retrieval, once, Passages(builder_before(self), encoder.need("pad"), Vocabulary(encoder)))

    @classmethod
    def declare(cls, sources: Sources, retrieval: Any, once: Once | None) -> Declaration:
        return cls.declare_files(sources, retrieval, once or Once())


class AddTeacher(_Join):
    """Adds a teacher's probabilities from the dataset at `distill`, or at a source's own path of that name."""

    option = "distill"

    def __init__(self, source: BaseNode[Step], sources: Sources, distill: Any = None, once: Once | None = None) -> None:
        super().__init__(source)
        self.join(sources, distill, once, Teacher(builder_before(self).seq_len))

    @classmethod
    def declare(cls, sources: Sources, distill: Any, once: Once | None) -> Declaration:
        return cls.declare_files(sources, distill, once or Once())
