"""Splitting bytes into records at a delimiter: a block at a time, or line by line where a record spans several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from itertools import accumulate
from typing import Any, cast

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.window import Window, changed_data
from tokenloom.nodes.io.read.content import opened
from tokenloom.nodes.io.read.faults import of_the_file, record_too_large
from tokenloom.nodes.io.read.read import with_keywords
from tokenloom.nodes.io.read.text import TextFile, bom_size
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk, Packed, RawRecords, offsets_of
from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.reading import Reading

_MOST_DISCARDED = 512 * MIB
"""How much further a record that is too large is followed, to skip it."""
_MOST_WAITING = 4096
"""Records that are cut ahead of their turn. As objects, tiny ones take thirty times their bytes in each open file."""

LONG_RECORD = 16 << 10
"""From this size on, a record is worth taking many lines at a time."""


@dataclass(slots=True)
class _Uncut:
    """What is left of a chunk of `size` bytes. Many files are open, and none may hold on to what it has given."""

    data: bytes
    file: DataFile
    size: int


class Delimited(Window[Any, RawRecords]):
    """A block ends with the record that fills it, wherever the chunks end.

    It gives the records that start before `stop`. Its source starts at byte `first`. For the records of a later range,
    that is one delimiter before the range, and it is told to `discard` the record that holds that place.
    """

    takes, gives = Chunk, RawRecords
    # In shorter chunks than were saved, windows without a block may come first, and move the skip and the mark.
    compared = ("check",)
    delimiter: bytes
    leads = False
    """Whether the delimiter starts a record."""
    remedy = "Raise that option."
    """For a record past max_record_bytes."""

    def __init__(self, source: BaseNode[Chunk], reading: Reading, first: int, discard: bool, stop: int | None) -> None:
        self.mark = {"byte": first, "line": 1, "discard": discard}
        super().__init__(source, reading.block_bytes)
        self.limit, self._stop = reading.options.max_record_bytes, stop

    def records(self, file: DataFile, data: bytes) -> tuple[RawRecords, int]:
        """The records of a block that starts at the mark, and how many lines it has."""
        raise NotImplementedError

    def size(self, item: _Uncut) -> int:
        return item.size

    def more_follows(self) -> bool:
        return self._stop is None or self.mark["byte"] < self._stop

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        # Chunks differ with the storage and the decompressor, so the saved window may have held more blocks than this.
        while (beyond := self._served - len(self._outputs)) > 0 and self._fill():
            self._served = beyond

    def restore(self, state: State | None) -> State | None:
        self._truncation: FileError | None = None
        self._discarded = 0
        return super().restore(state)

    def pull(self) -> _Uncut:
        try:
            chunk, skip = super().pull(), 0 if self._held else self._skip
            # After a restore, the saved place may lie in a longer chunk than this.
            while skip and len(chunk.data) <= skip:
                chunk = Chunk(chunk.data + super().pull().data, chunk.file)
            return _Uncut(chunk.data[skip:], chunk.file, len(chunk.data))
        except FileError as error:
            if error.kind != "truncated_archive":
                raise
            self._truncation = error  # It waits until the whole records before it are served.
            raise StopIteration from None

    def next(self) -> RawRecords:
        try:
            block = super().next()
            cast(list[RawRecords | None], self._outputs)[self._served - 1] = None
            return block
        except StopIteration:
            if self._truncation is None:
                raise
            error = self._truncation
        except FileError as damage:
            error = damage
        if error.position is None and self.delimiter == b"\n" and self._stop is None:
            error.position = self.mark["line"] + sum(chunk.data.count(b"\n") for _, chunk, _ in self._held)
        raise error

    def cut(self, items: list[_Uncut], skip: int, last: bool) -> tuple[list[RawRecords], int]:
        file, width = items[0].file, len(self.delimiter)
        data = b"".join([chunk.data for chunk in items])
        # A record that a leading delimiter ends needs its last unit kept, for that delimiter to be seen as its end.
        whole, used = max(0, len(data) - len(data) % width - width * (self.leads and not last)), 0
        if self.mark["discard"]:
            end = self._end_after(data, 0)
            used = end or whole
            self._advance(used, lines=1 if end else 0, discard=not end)
            self._discarded = 0 if end else self._discarded + used
            if self._discarded > max(_MOST_DISCARDED, self.limit):
                raise of_the_file(record_too_large(self.limit, f"Its end is not in sight. {self.remedy}")).at(file)
        blocks: list[RawRecords] = []
        # No cut follows the last, so what that one left would be lost.
        records, most = 0, math.inf if last else _MOST_WAITING
        while used < len(data) and self.more_follows() and not self.mark["discard"] and records < most:
            span = self.wanted if self._stop is None else min(self.wanted, self._stop - self.mark["byte"])
            end = self._end_after(data, used + (span - 1) // width * width)
            if not end and last:
                end = self._last_end(data) if self._truncation else len(data)
            # A record that is past the limit before it has ended is refused now, and the rest of it discarded.
            endless = not (end or blocks) and whole - max(self._last_end(data), used) > self.limit
            end = whole if endless else end
            if end <= used:
                break
            block, lines = self.records(file, data[used:end])
            if end - used > self.limit:
                block = block.take([i for i in range(len(block.values)) if self._fits(block, i)])
            self._advance(end - used, lines - endless, discard=endless)
            blocks += [block] if block.values else []
            used, records = end, records + len(block.values)
        at = used
        for chunk in items:
            chunk.data, at = chunk.data[at:], max(0, at - len(chunk.data))
        return blocks, len(data) if last else used

    def _end_after(self, data: bytes, at: int) -> int:
        """Where the record that holds that place ends, or 0."""
        width = len(self.delimiter)
        at += width * self.leads
        while (at := data.find(self.delimiter, at)) > 0 and at % width:
            at += -at % width
        return at + width * (not self.leads) if at >= 0 else 0

    def _last_end(self, data: bytes) -> int:
        width, end = len(self.delimiter), len(data)
        while (at := data.rfind(self.delimiter, 0, end)) > 0 and at % width:
            end = at - at % width + width
        return at + width * (not self.leads) if at >= 0 else 0

    def _fits(self, block: RawRecords, index: int) -> bool:
        if block.sizes[index] > self.limit:
            reject(record_too_large(self.limit, self.remedy).at(*block.origins[index]))
        return block.sizes[index] <= self.limit

    def _advance(self, size: int, lines: int, discard: bool) -> None:
        self.mark = {"byte": self.mark["byte"] + size, "line": self.mark["line"] + lines, "discard": discard}


class Lines(Delimited):
    """Gives the lines that are not blank, in blocks of about `block_bytes`. One past `max_record_bytes` is a fault.

    For the lines that start in a range of bytes, read from `start - 1`: the line that holds that byte is another's.
    """

    delimiter = b"\n"

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Chunk],
        reading: Reading | None = None,
        start: int = 0,
        stop: int | None = None,
        *,
        block_bytes: PositiveInt | None = None,
        max_record_bytes: int | None = None,
    ) -> None:
        reading = reading or Reading()
        options = with_keywords(reading.options, max_record_bytes=max_record_bytes)
        reading = replace(reading, options=options, block_bytes=block_bytes or reading.block_bytes)
        super().__init__(source, reading, max(start - 1, 0), start > 0, stop)

    def records(self, file: DataFile, data: bytes) -> tuple[RawRecords, int]:
        lines = BytesIO(data).readlines()
        sizes = list(map(len, lines))
        lengths, first = np.fromiter(sizes, np.int64, len(sizes)), self.mark[file.unit]
        positions = first + offsets_of(lengths)[:-1] if file.unit == "byte" else range(first, first + len(lines))
        if bom := self.mark["byte"] == 0 and bom_size(file, lines[0]):
            lines[0] = lines[0][bom:] or b"\n"
        if not (bom or any(map(bytes.isspace, lines))):
            return RawRecords(Packed(data, lengths), Origins.of(file, positions), sizes), len(lines)
        block = RawRecords(lines, Origins.of(file, positions), sizes)
        return block.take([i for i, line in enumerate(lines) if not line.isspace()]), len(lines)


class OneBlock(Node[RawRecords]):
    """The block and the states that `Lines` gives for a small file, at a fraction of the cost of setting one up."""

    gives = RawRecords

    def __init__(self, block: RawRecords, block_bytes: int) -> None:
        super().__init__()
        self._block, self._block_bytes = block, block_bytes

    @classmethod
    def of(cls, text: TextFile) -> "OneBlock | None":
        """None unless the text is at hand, and has nothing to leave out, such as a BOM or a blank line."""
        file, data, block_bytes = text.file, text.whole, text.reading.block_bytes
        if not data or len(data) >= min(block_bytes, text.options.max_record_bytes) or not data[:1].isascii():
            return None
        lines = BytesIO(data).readlines()
        if any(map(bytes.isspace, lines)):
            return None
        sizes = list(map(len, lines))
        positions = [0, *accumulate(sizes[:-1])] if file.unit == "byte" else range(1, len(lines) + 1)
        return cls(RawRecords(lines, Origins.of(file, positions), sizes), block_bytes)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._served = initial_state["served"] if initial_state else 0
        if initial_state and initial_state.get("check", self._block_bytes) != self._block_bytes:
            raise changed_data()

    def get_state(self) -> State:
        return _state_of_lines(self._served, self._block_bytes)

    def next(self) -> RawRecords:
        if self._served:
            raise StopIteration
        self._served = 1
        return self._block


@cache
def _state_of_lines(served: int, block_bytes: int) -> State:
    state = {"source": {"offset": 0}, "skip": 0, "mark": {"byte": 0, "line": 1, "discard": False}, "served": served}
    return state | {"check": block_bytes} if served else state


class NumberedLines:
    """Every line as bytes, blank ones too, for records that span several.

    `byte` and `line` are those of the next one, and make the cursor. The reader expects to want no more after `stop`.
    """

    def __init__(self, text: TextFile, cursor: Sequence[int] | None = None, stop: int | None = None) -> None:
        self._file, self._limit = text.file, text.options.max_record_bytes
        self.byte, self.line = cursor or (0, 1)
        self.start_record()
        self.byte = self.byte or text.first_byte
        self._content = opened(text.chunks(self.byte, stop))

    @property
    def cursor(self) -> list[int]:
        return [self.byte, self.line]

    @property
    def record_size(self) -> int:
        return self.byte - self._first_byte

    def start_record(self) -> None:
        """The lines from here on count toward one record's size."""
        self._first_byte, self.first_line = self.byte, self.line

    def __iter__(self) -> "NumberedLines":
        return self

    def __next__(self) -> bytes:
        try:
            data = self._content.readline(self._limit + 1)
        except FileError as error:
            raise error.at(self._file, self.line) from None
        if not data:
            raise StopIteration
        return self._counted(data, 1)

    def buffered(self, stop_in: Callable[[bytes], int]) -> bytes:
        """The whole lines that are at hand, at once, so that an endless record is soon refused.

        `stop_in` takes them, and gives a place in the first that must be left, or -1.
        """
        try:
            held = self._content.peek()
        except FileError as error:
            raise error.at(self._file, self.line) from None
        whole = held[: held.rfind(b"\n") + 1]
        stop = stop_in(whole)
        data = self._content.read(len(whole) if stop < 0 else whole.rfind(b"\n", 0, stop) + 1)
        return self._counted(data, data.count(b"\n"))

    def _counted(self, data: bytes, lines: int) -> bytes:
        self.byte, self.line = self.byte + len(data), self.line + lines
        if self.record_size > self._limit:
            # Nothing tells where such a record ends, so it cannot be skipped.
            raise of_the_file(record_too_large(self._limit)).at(self._file, self.first_line)
        return data
