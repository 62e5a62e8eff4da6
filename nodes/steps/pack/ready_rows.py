"""Records that are rows already."""

from collections.abc import Collection, Sequence

from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Shortcut
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.sources.records import first_fields, records_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.pack.rows import AsRows
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import Row
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.reading import Reading


class ReadyRows(Map[Row, Row]):
    """Boundaries where a source whose records hold "token_ids" joins a graph, without being tokenized or packed.

    Each such record becomes a row of `seq_len` tokens with the fields {"record": it}. Only "token_ids" and `also_read`
    are decoded, or all fields for None. If the source has an index, a rank fetches none but its own rows.
    """

    takes = gives = Row
    costly = False

    @checks_keywords
    def __init__(
        self, source: BaseNode[Row], seq_len: PositiveInt, also_read: Sequence[str] | None = None, min_length: int = 0
    ) -> None:
        super().__init__(source)

    @classmethod
    def declare(cls, seq_len: PositiveInt, also_read: Sequence[str] | None, min_length: int) -> Declaration:
        def shortcut(source: Source[Options]) -> Shortcut | None:
            if not cls.is_ready(source):
                return None
            if min_length:
                raise OptionError(
                    f"min_length is for raw documents, but source {source.name!r} has ready rows. Use a filter instead."
                )
            return Shortcut(AsRows.step(tokens=seq_len), seq_len)

        fields = None if also_read is None else ("token_ids", *also_read)
        return Declaration(reading=Reading(fields=fields), shortcut=shortcut)

    @classmethod
    def is_ready(cls, source: Source[Options]) -> bool:
        return "token_ids" in _columns(source)

    def apply(self, item: Row) -> Row:
        return item


def _columns(source: Source[Options]) -> Collection[str]:
    if source.has_index and not (source.options.transform or source.options.columns):
        return first_fields(source)
    with uncounted(silent=True):
        records = (record for block in records_of(source) for record in block.values)
        return next((record for record in records if isinstance(record, dict)), ())
