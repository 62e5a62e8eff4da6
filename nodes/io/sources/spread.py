"""Records from all over some files, for a question that their first records cannot answer."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from torchdata.nodes import IterableWrapper

from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.formats.indexed import Indexed
from tokenloom.nodes.io.read.blocks import without_faults
from tokenloom.nodes.io.records.parse import Parse
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import RawRecords, Records
from tokenloom.schemas.reading import Reading

T = TypeVar("T")

_PLACES = 32
_BLOCK_BYTES = 64 << 10


def spread_over(files: Sequence[DataFile], reading: Reading) -> Iterator[tuple[Records, int]]:
    """All their records in blocks, each with its size, from several places in turn. The holdout has no part in it."""
    reading = replace(reading, block_bytes=_BLOCK_BYTES)
    parse = Parse(IterableWrapper([]), reading.fields, reading.options.max_json_depth, reading.optional)
    # Cutting a file sets its unit, which is the run's to decide.
    parts = (_blocks(replace(file), max(1, _PLACES // len(files)), reading) for file in _ends_first(files) if file.size)
    return ((parse.apply(block), sum(block.sizes)) for block in _in_turns(parts))


def _blocks(file: DataFile, places: int, reading: Reading) -> Iterator[RawRecords]:
    format = FORMATS[file.format]
    if isinstance(format, Indexed):
        yield from (without_faults(block) for block, _ in format.blocks(file, reading, _ends_first))
    else:
        splits = format.cut(file, max(_BLOCK_BYTES, file.size // (places * _PLACES)), reading)
        yield from _in_turns((format.stream(split, reading) for split in _ends_first(splits)), places)


def _ends_first(items: Sequence[T]) -> Iterator[T]:
    """The first, the last, and then the middles of ever smaller stretches."""
    yield from items[:1]
    yield from items[1:][-1:]
    stretches = deque([(0, len(items) - 1)])
    while stretches:
        low, high = stretches.popleft()
        if low < (middle := (low + high) // 2):
            yield items[middle]
            stretches += (low, middle), (middle, high)


def _in_turns(parts: Iterator[Iterator[T]], width: int = _PLACES) -> Iterator[T]:
    """A part is opened only when its first item is wanted."""
    opened: deque[Iterator[T]] = deque()
    while True:
        part = next(parts, None) if len(opened) < width else None
        if part is None and not opened:
            return
        part = opened.popleft() if part is None else part
        if (item := next(part, None)) is not None:
            yield item
            opened.append(part)
