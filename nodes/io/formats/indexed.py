"""What the formats with an index share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from torchdata.nodes import BaseNode

from tokenloom.nodes.io.formats.base import Format, Table
from tokenloom.nodes.io.read.blocks import BlockAndCursor, Blocks, rows_block
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.reading import Reading


class Indexed(Format):
    """In a source that also holds other formats, it streams its table from first row to last."""

    unit = "row"
    indexed = has_table = True

    def __init__(self, table: Callable[[DataFile, Reading], Table], *suffixes: str) -> None:
        super().__init__(*suffixes)
        self._table = table

    def table(self, file: DataFile, reading: Reading) -> Table:
        return self._table(file, reading)

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        return Blocks(partial(self._blocks, split, reading))

    def fetch_ahead(self, split: Split, reading: Reading) -> None:
        """Its shards go to the cache whole."""

    def _blocks(self, split: Split, reading: Reading, row: int | None) -> Iterator[BlockAndCursor]:
        yield from self.blocks(split.file, reading, lambda firsts: range(row or 0, firsts.stop, firsts.step))

    def blocks(
        self, file: DataFile, reading: Reading, choose: Callable[[range], Iterable[int]]
    ) -> Iterator[BlockAndCursor]:
        """`choose` gets the first row of each block, and gives those to read, in their order."""
        table = self.table(file, reading)
        rows = sum(shard.rows for shard in table.shards)
        size = max(1, sum(shard.size for shard in table.shards) // max(1, rows))
        step = max(1, reading.block_bytes // size)
        for first in choose(range(0, rows, step)):
            yield rows_block(file, first, table.fetch(range(first, min(first + step, rows))), size)


def projection(columns: Sequence[str], reading: Reading) -> list[str] | None:
    """The columns to read, or None for all: also if no needed field exists, so that a message can list them."""
    found = [name for name in columns if name in (reading.fields or ())]
    return None if set(found) <= set(reading.optional) else found
