"""Work on single rows after a rank has chosen its own. Here a bad row cannot be removed, so it becomes a filler."""

from collections.abc import Mapping
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.each import blame
from tokenloom.nodes.sources.source import Source
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.common import Options


def has_failed(row: Row) -> bool:
    """A failed row has no fields, until Collate gives it a stand-in's."""
    return row.filler and not row.fields


class EachRow(Map[Step, Step]):
    takes = gives = Step

    def fields_of(self, row: Row) -> dict[str, Any]:
        """The row's new fields. Raise a RecordError if it is bad."""
        raise NotImplementedError

    def apply(self, item: Step) -> Step:
        return item.with_rows([self._counted_once(row) for row in item.rows])

    def wants(self, row: Row) -> bool:
        return not has_failed(row)

    def _counted_once(self, row: Row) -> Row:
        if not self.wants(row):
            return row
        if not row.filler:
            return self._changed(row)
        # A filler copies another rank's row, and that rank counts it.
        with Ledger():
            return self._changed(row)

    def _changed(self, row: Row) -> Row:
        try:
            return row.with_fields(self.fields_of(row))
        except Exception as error:
            blame(error, row.origins[0])
        return row.with_fields({}).as_filler()


class FetchRows(EachRow):
    """Reads the record of each row that is still only a place, so that a rank fetches none but its own."""

    def __init__(self, source: BaseNode[Step], sources: Mapping[str, Source[Options]]) -> None:
        super().__init__(source)
        self._sources = sources

    def wants(self, row: Row) -> bool:
        return not row.fields

    def fields_of(self, row: Row) -> dict[str, Any]:
        (record,) = self._sources[row.origins[0][0].source].index.fetch(row.origins)
        if isinstance(record, RecordError):
            raise record
        return {"record": record}
