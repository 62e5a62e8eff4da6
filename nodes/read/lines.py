"""Splitting bytes into lines, a block at a time."""

from io import BytesIO
from itertools import accumulate, repeat

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk, RawRecords


class Lines(Window[Chunk, RawRecords]):
    """Gives the lines that are not blank. A block ends with the line that fills it, wherever the chunks end.

    For the lines that start in a range of bytes, read from `start - 1`: the line that holds that byte is another's.
    """

    takes, gives = Chunk, RawRecords

    def __init__(
        self, source: BaseNode[Chunk], reading: Reading | None = None, start: int = 0, stop: int | None = None
    ) -> None:
        reading = reading or Reading()
        self.mark = {"byte": max(start - 1, 0), "line": 1, "discard": start > 0}
        super().__init__(source, reading.block_bytes)
        self._limit, self._stop = reading.options.max_record_bytes, stop

    def size(self, item: Chunk) -> int:
        return len(item.data)

    def more_follows(self) -> bool:
        return self._stop is None or self.mark["byte"] < self._stop

    def next(self) -> RawRecords:
        try:
            return super().next()
        except FileError as error:
            if self.held and self.held[0][1].file.unit == "line":
                held = b"".join(chunk.data for _, chunk, _ in self.held)
                error.at(self.held[0][1].file, self.mark["line"] + held.count(b"\n", self._skip))
            raise

    def cut(self, items: list[Chunk], skip: int, last: bool) -> tuple[list[RawRecords], int]:
        file = items[0].file
        data = b"".join([memoryview(items[0].data)[skip:], *(chunk.data for chunk in items[1:])])
        used = 0
        if self.mark["discard"]:
            end = data.find(b"\n") + 1
            used = end or len(data)
            self._advance(used, lines=1 if end else 0, discard=not end)
        blocks: list[RawRecords] = []
        while used < len(data) and self.more_follows():
            span = self.wanted if self._stop is None else min(self.wanted, self._stop - self.mark["byte"])
            end = data.find(b"\n", used + span - 1) + 1 or (len(data) if last else 0)
            if not end:
                return blocks, used + (0 if blocks else self._refuse_endless_line(file, data, used, blocks))
            self._add_block(file, data[used:end], blocks)
            used = end
        return blocks, used

    def _refuse_endless_line(self, file: DataFile, data: bytes, used: int, blocks: list[RawRecords]) -> int:
        """If the unfinished line is already past the limit, end the block with it and discard the rest of it."""
        if len(data) - max(data.rfind(b"\n") + 1, used) <= self._limit:
            return 0
        self._add_block(file, data[used:], blocks)
        self._advance(0, lines=-1, discard=True)
        return len(data) - used

    def _add_block(self, file: DataFile, data: bytes, blocks: list[RawRecords]) -> None:
        lines = BytesIO(data).readlines()
        sizes = list(map(len, lines))
        first = self.mark[file.unit]
        positions = accumulate(sizes[:-1], initial=first) if file.unit == "byte" else range(first, first + len(lines))
        if self.mark["byte"] == 0:
            lines[0] = lines[0].removeprefix(b"\xef\xbb\xbf") or b"\n"
        self._advance(len(data), len(lines))
        block = RawRecords(lines, list(zip(repeat(file), positions)), sizes)
        if len(data) > self._limit or any(map(bytes.isspace, lines)):
            block = block.take([i for i, line in enumerate(lines) if not line.isspace() and self._fits(block, i)])
        if block.values:
            blocks.append(block)

    def _fits(self, block: RawRecords, index: int) -> bool:
        if block.sizes[index] > self._limit:
            problem = f"the record is larger than max_record_bytes={self._limit:,}"
            reject(RecordError(problem, "Raise that option.", kind="record_too_large").at(*block.origins[index]))
        return block.sizes[index] <= self._limit

    def _advance(self, size: int, lines: int, discard: bool = False) -> None:
        self.mark = {"byte": self.mark["byte"] + size, "line": self.mark["line"] + lines, "discard": discard}
