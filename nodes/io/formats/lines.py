"""What the formats with a record on each line share."""

from functools import cached_property

from torchdata.nodes import BaseNode

from tokenloom.nodes.io.formats.base import Format, byte_ranges
from tokenloom.nodes.io.read.lines import Lines, OneBlock
from tokenloom.nodes.io.read.text import TextFile
from tokenloom.nodes.io.storage.ranges import read_range
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import GIB, MIB
from tokenloom.schemas.reading import Reading


class LineFormat(Format):
    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        if not file.compression:
            # A reader that starts in the middle cannot know its line.
            file.unit, file.line_at = "byte", _LineFinder(file, reading)
        return byte_ranges(file, split_bytes)

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        return lines_in(split, TextFile(split.file, reading))


def lines_in(split: Split, text: TextFile) -> BaseNode[RawRecords]:
    file, start, stop = split
    if (start, stop) == (0, file.size) and (block := OneBlock.of(text)):
        return block
    end = None if file.compression else stop
    # An open archive holds a chunk twice, and a mix has many open, each with small blocks.
    size = max(2 * text.reading.block_bytes, 1 << 18)
    return Lines(text.chunks(max(start - 1, 0), end, size), text.reading, start, end)


class _LineFinder:
    """Counts the lines before a byte, for messages, and remembers what it counted."""

    _STRIDE, _AHEAD = 4 * MIB, 16 << 10
    _REACH = 2 * GIB

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._line_at_stride = {0: 1}
        self._recent = 0, 1, b""
        """A byte, its line and what follows it, since bad records often come together."""

    def __call__(self, byte: int) -> int | None:
        if byte > self._REACH:
            return None
        at, line, ahead = self._recent
        if not at <= byte <= at + len(ahead):
            known, start = self._line_at_stride, byte - byte % self._STRIDE
            for at in range(0, start, self._STRIDE):
                if at + self._STRIDE not in known:
                    known[at + self._STRIDE] = known[at] + self._read(at, at + self._STRIDE).count(self._end)
            data = self._read(start, byte + self._AHEAD)
            at, line, ahead = byte, known[start] + data.count(self._end, 0, byte - start), data[byte - start :]
            self._recent = at, line, ahead
        return line + ahead.count(self._end, 0, byte - at)

    @cached_property
    def _end(self) -> bytes:
        return b"\r" if TextFile(self._file, self._reading).encoding.ends_lines_in_cr else b"\n"

    def _read(self, start: int, stop: int) -> bytes:
        return read_range(self._file, start, min(stop, self._file.size), self._reading.options)
