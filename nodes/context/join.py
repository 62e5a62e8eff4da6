"""Joining each row with the row of the same domain and number in a side dataset."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.each_row import EachRow
from tokenloom.nodes.sources.index import Index
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import DataFile, Place
from tokenloom.schemas.items import Row, Step


class Partner(NamedTuple):
    """Where the rows of one main file are in a side dataset."""

    side: Index
    files: list[DataFile]
    """The side dataset's files for the same domain."""
    starts: list[int]
    """The number, within the domain, of each one's first row."""
    first: int
    """The number, within the domain, of the main file's first row."""

    def place_of(self, position: int) -> Place:
        number = self.first + position
        slot = bisect_right(self.starts, number) - 1
        return self.files[slot], number - self.starts[slot]


Partners = Mapping[tuple[str, str], Partner]
"""By the main file's source and URL."""


class Join(EachRow):
    """Adds the fields that `read` makes of the side record. It goes by a row's origin, so any order is aligned."""

    def __init__(self, source: BaseNode[Step], partners: Partners, read: Callable[[Any], dict[str, Any]]) -> None:
        super().__init__(source)
        self._partners, self._read = partners, read

    def fields_of(self, row: Row) -> dict[str, Any]:
        file, position = row.origins[0]
        partner = self._partners[file.source, file.url]
        place = partner.place_of(position)
        (record,) = partner.side.fetch([place])
        if isinstance(record, RecordError):
            raise record
        try:
            return row.fields | self._read(record)
        except RecordError as error:
            raise error.at(*place) from None
