"""Splitting bytes into lines."""

from io import BytesIO
from itertools import accumulate, repeat

from torchdata.nodes import BaseNode

from tokenloom.nodes.read.content import without_bom
from tokenloom.nodes.read.delimited import Delimited
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk, RawRecords


class Lines(Delimited):
    """Gives the lines that are not blank.

    For the lines that start in a range of bytes, read from `start - 1`: the line that holds that byte is another's.
    """

    delimiter = b"\n"

    def __init__(
        self, source: BaseNode[Chunk], reading: Reading | None = None, start: int = 0, stop: int | None = None
    ) -> None:
        super().__init__(source, reading or Reading(), max(start - 1, 0), start > 0, stop)

    def records(self, file: DataFile, data: bytes) -> tuple[RawRecords, int]:
        lines = BytesIO(data).readlines()
        sizes = list(map(len, lines))
        first = self.mark[file.unit]
        positions = accumulate(sizes[:-1], initial=first) if file.unit == "byte" else range(first, first + len(lines))
        if self.mark["byte"] == 0:
            lines[0] = without_bom(file, lines[0]) or b"\n"
        block = RawRecords(lines, list(zip(repeat(file), positions)), sizes)
        if any(map(bytes.isspace, lines)):
            block = block.take([i for i, line in enumerate(lines) if not line.isspace()])
        return block, len(lines)
