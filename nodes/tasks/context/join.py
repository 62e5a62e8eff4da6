"""Joining each row with the row of the same domain and number in a side dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Once
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.batch.collate import padded
from tokenloom.nodes.steps.batch.each_row import EachRow
from tokenloom.nodes.steps.tokens.documents import IdArray
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary, check_ids
from tokenloom.nodes.tasks.context.build import BuildContexts, builder_before
from tokenloom.nodes.tasks.context.side_data import SideData
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.window import DistillRecord, RetrievalRecord
from tokenloom.schemas.rows import Row, Step

_PASSAGES, _NEIGHBORS, _SCORES = "retrieved_token_ids", "retrieved_neighbor_token_ids", "retrieval_scores"
_NOTHING = np.empty(0, np.int32)
Sources = Mapping[str, Source[Any]]


class Passages:
    """Gives "contexts", their "context_lengths" before padding and, for RePlug, their "context_scores"."""

    def __init__(self, builder: BuildContexts, pad_id: int, vocabulary: Vocabulary) -> None:
        self._wanted, self._mode, self._width = builder.num_context, builder.retrieval_mode, builder.shape[1]
        self._pad_id, self._vocabulary, self._schema = pad_id, vocabulary, RecordSchema(RetrievalRecord)
        self._scored = builder.placement == "replug"
        self.columns = (_PASSAGES, *[_NEIGHBORS] * (self._mode != "no_neighbor"), *[_SCORES] * self._scored)

    def __call__(self, record: Any) -> dict[str, Any]:
        record = self._schema.one(record)
        found = min(self._wanted, len(record[_PASSAGES]))
        for column in self.columns:
            if (entries := len(record.get(column, ()))) < found:
                problem = f'"{column}" has {entries} entries for {len(record[_PASSAGES])} passages'
                raise RecordError(problem, "Store one for each passage.", kind="unequal_passages", field=column)
        count("padded/missing_passages", self._wanted - found)
        whole = self._sequences(record, found)
        kept = [ids[: self._width] for ids in whole]
        lengths = np.array([len(ids) for ids in kept])
        count("cut/passage_tokens", sum(map(len, whole)) - int(lengths.sum()))
        contexts = self._vocabulary.check(padded(kept, self._pad_id, self._width), _PASSAGES)
        fields: dict[str, Any] = {"contexts": contexts, "context_lengths": lengths}
        if self._scored:
            scores = np.full(self._wanted, -np.inf, np.float32)
            scores[:found] = record.get(_SCORES, ())[:found]
            fields["context_scores"] = np.tile(scores, len(kept) // self._wanted)
        return fields

    def _sequences(self, record: Any, found: int) -> list[IdArray]:
        missing = [_NOTHING] * (self._wanted - found)
        passages: list[IdArray] = record[_PASSAGES][:found] + missing
        if self._mode == "no_neighbor":
            return passages
        neighbors: list[IdArray] = record.get(_NEIGHBORS, [])[:found] + missing
        if self._mode == "separate":
            return passages + neighbors
        return [np.concatenate(pair, dtype=np.int64) for pair in zip(passages, neighbors, strict=True)]


class Teacher:
    """Gives "distill_prob" and "distill_index"."""

    columns = ("target_prob", "target_index")

    def __init__(self, seq_len: int) -> None:
        self._seq_len, self._schema = seq_len, RecordSchema(DistillRecord)

    def __call__(self, record: Any) -> dict[str, Any]:
        record = self._schema.one(record)
        prob, index = record["target_prob"], record["target_index"]
        for column in self.columns:
            if len(record[column]) != self._seq_len:
                problem = f'"{column}" covers {len(record[column]):,} positions, but seq_len is {self._seq_len:,}'
                remedy = "Pass the seq_len that the teacher ran with."
                raise RecordError(problem, remedy, kind="distill_length", field=column)
        if prob.shape[1] != index.shape[1] + 1:
            problem = f'"target_prob" has {prob.shape[1]} columns for the {index.shape[1]} of "target_index"'
            remedy = "Store one more, last, for all other tokens."
            raise RecordError(problem, remedy, kind="distill_width", field="target_prob")
        # A teacher's head may be wider than the tokenizer's vocabulary.
        return {"distill_prob": prob, "distill_index": check_ids(index, None, "target_index")}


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

    @checks_keywords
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

    @checks_keywords
    def __init__(self, source: BaseNode[Step], sources: Sources, distill: Any = None, once: Once | None = None) -> None:
        super().__init__(source)
        self.join(sources, distill, once, Teacher(builder_before(self).seq_len))

    @classmethod
    def declare(cls, sources: Sources, distill: Any, once: Once | None) -> Declaration:
        return cls.declare_files(sources, distill, once or Once())
