"""Work on single rows after a rank has chosen its own. Here a bad row cannot be removed, so it becomes a filler."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.records.each import blame
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import RecordError, SchemaError
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.rows import Row, Step

_KEEP_LOSS = 'To keep it, return row.fields | {...}. For loss on every token, return a "loss" that is all true.'


def has_failed(row: Row) -> bool:
    """A failed row has no fields, until Collate gives it a stand-in's."""
    return row.filler and not row.fields


class EachRow(Map[Step, Step]):
    takes = gives = Step

    def fields_of(self, row: Row) -> dict[str, Any]:
        """All the fields that the row is to have, as in `row.fields | {...}`. Raise a RecordError if it is bad."""
        raise NotImplementedError

    def apply(self, item: Step) -> Step:
        return item.with_rows([self._changed(row) if self.wants(row) else row for row in item.rows])

    def wants(self, row: Row) -> bool:
        return not has_failed(row)

    def _changed(self, row: Row) -> Row:
        try:
            if not row.filler:
                fields = self.fields_of(row)
                if "loss" in row.fields and "input_ids" in fields and fields.keys().isdisjoint(("loss", "labels")):
                    raise SchemaError(f'{type(self).__name__} left out the row\'s "loss". {_KEEP_LOSS}')
                return row.with_fields(fields)
            # A filler copies another rank's row, and that rank counts it.
            with uncounted():
                return row.with_fields(self.fields_of(row))
        except Exception as error:
            return _failed(row, error)


class FetchRows(Map[Step, Step]):
    """Reads the record of each row that is still only a place, so that a rank fetches none but its own."""

    takes = gives = Step

    def __init__(self, source: BaseNode[Step], sources: Mapping[str, Source[Options]]) -> None:
        super().__init__(source)
        self._sources = sources
        # A read from a local map never lets go of the GIL, so a worker would only add its trip.
        self.costly = not all(data.indexed and data.index.direct for data in sources.values() if data.has_index)

    def apply(self, item: Step) -> Step:
        rows, wanted = list(item.rows), defaultdict(list)
        for slot, row in enumerate(rows):
            if not row.fields:
                wanted[row.origins[0][0].source].append(slot)
        for name, slots in wanted.items():
            records = self._sources[name].index.fetch([rows[slot].origins[0] for slot in slots])
            for slot, record in zip(slots, records, strict=True):
                row = rows[slot]
                rows[slot] = (
                    _failed(row, record) if isinstance(record, RecordError) else row.with_fields({"record": record})
                )
        return item.with_rows(rows)


def _failed(row: Row, error: Exception) -> Row:
    with uncounted() if row.filler else nullcontext():
        blame(error, row.origins[0])
    return row.with_fields({}).as_filler()
