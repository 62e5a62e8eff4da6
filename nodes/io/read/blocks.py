"""A node for the formats whose reader is best written as a generator that can start again at a cursor."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.io.read.faults import out_of_memory
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Packed, RawRecords
from tokenloom.schemas.origins import Origins

BlockAndCursor = tuple[RawRecords, Any]
"""Records, of which a bad one is a RecordError, and the cursor after them, which is JSON."""
Record = tuple[Any, int, int, Any]
"""A value or RecordError, its position, its size, and the cursor after it."""


class Blocks(Node[RawRecords]):
    """`read` takes a cursor that it gave before, or None for the start. It is not called until a block is wanted."""

    gives = RawRecords

    def __init__(self, read: Callable[[Any], Iterator[BlockAndCursor]]) -> None:
        super().__init__()
        self._read = read

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._cursor = initial_state["cursor"] if initial_state else None
        self._blocks: Iterator[BlockAndCursor] | None = None

    def get_state(self) -> State:
        return {"cursor": self._cursor}

    def next(self) -> RawRecords:
        # A generator that has raised looks finished, so it is kept only after it gave a block.
        blocks, self._blocks = self._blocks or self._read(self._cursor), None
        while True:
            block, cursor = next(blocks)
            block, self._cursor = without_faults(block), cursor
            if block.values:
                self._blocks = blocks
                return self.checked(block)


def without_faults(block: RawRecords) -> RawRecords:
    """Rejects each value that is a RecordError."""
    if isinstance(block.values, Packed) or RecordError not in set(map(type, block.values)):
        return block
    return block.take([i for i in range(len(block.values)) if _is_good(block, i)])


def _is_good(block: RawRecords, index: int) -> bool:
    if isinstance(value := block.values[index], RecordError):
        reject(value.at(*block.origins[index]))
    return not isinstance(value, RecordError)


def rows_block(file: DataFile, first: int, values: list[Any], size: int) -> BlockAndCursor:
    """Consecutive rows of about `size` bytes each. The cursor is the next row."""
    stop = first + len(values)
    return RawRecords(values, Origins.of(file, range(first, stop)), [size] * len(values)), stop


def in_blocks(file: DataFile, records: Iterable[Record], block_bytes: int) -> Iterator[BlockAndCursor]:
    """The records before a damaged place are still given."""
    values: list[Any] = []
    positions: list[int] = []
    sizes: list[int] = []
    held, cursor, damage = 0, None, None
    try:
        for value, position, size, cursor in records:
            values.append(value)
            positions.append(position)
            sizes.append(size)
            held += size
            if held >= block_bytes:
                yield _moved(file, values, positions, sizes), cursor
                held = 0
    except Exception as error:  # At exit this clause still runs, when the module's own names may be gone.
        if not isinstance(error, FileError | MemoryError):
            raise
        damage = error if isinstance(error, FileError) else out_of_memory(file)
    if values:
        yield _moved(file, values, positions, sizes), cursor
    if damage:
        raise damage.at(file)


def _moved(file: DataFile, values: list[Any], positions: list[int], sizes: list[int]) -> RawRecords:
    """Leaves the lists empty, so that a file that waits for its next turn holds none of the records that it gave."""
    moved = RawRecords(values.copy(), Origins.of(file, positions), sizes.copy())
    del values[:], positions[:], sizes[:]
    return moved
