"""JSON Lines."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.formats.base import Format, byte_ranges
from tokenloom.nodes.read.content import chunks_of
from tokenloom.nodes.read.lines import Lines
from tokenloom.nodes.storage.ranges import read_range
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import GIB, MIB, ReadOptions


class JsonLines(Format):
    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        if not file.compression:
            # A reader that starts in the middle cannot know its line.
            file.unit, file.line_at = "byte", _LineFinder(file, reading.options)
        return byte_ranges(file, split_bytes)

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        file, start, stop = split
        end = None if file.compression else stop
        return Lines(chunks_of(file, reading.options, max(start - 1, 0), end), reading, start, end)


class _LineFinder:
    """Counts the lines before a byte, for messages, and remembers what it counted."""

    _STRIDE = 4 * MIB
    _REACH = 2 * GIB

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._line_at_stride = {0: 1}

    def __call__(self, byte: int) -> int | None:
        if byte > self._REACH:
            return None
        known, start = self._line_at_stride, byte - byte % self._STRIDE
        for at in range(0, start, self._STRIDE):
            if at + self._STRIDE not in known:
                known[at + self._STRIDE] = known[at] + self._newlines(at, at + self._STRIDE)
        return known[start] + self._newlines(start, byte)

    def _newlines(self, start: int, stop: int) -> int:
        return read_range(self._file, start, stop, self._options).count(b"\n") if stop > start else 0
