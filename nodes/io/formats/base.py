"""What every file format provides."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torchdata.nodes import BaseNode

from tokenloom.nodes.io.read.blocks import Blocks, Record, in_blocks
from tokenloom.nodes.io.read.content import HEAD_BYTES
from tokenloom.nodes.io.read.read import Read
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.reading import Reading


class Shard(NamedTuple):
    """Consecutive rows of a file that are downloaded or decompressed together."""

    rows: int
    size: int
    """About how many bytes it holds once decompressed."""


class Table(Protocol):
    """Random access to a file's rows. Making one reads no rows, it holds no file open, and threads may share it."""

    @property
    def shards(self) -> Sequence[Shard]: ...

    @property
    def columns(self) -> Sequence[str]:
        """All the file's top-level fields, whichever of them `fetch` reads."""

    @property
    def direct(self) -> bool:
        """Whether a row can be read without downloading or decompressing its shard."""

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        """The parsed records at these rows. A bad one is a RecordError in its place."""


class Format:
    """A new one needs `records` alone. For speed it may make whole blocks in `stream`, and `cut` large files."""

    unit = "line"
    """What a position counts."""
    indexed = False
    """Whether its rows are best shuffled by index, through `table`, and not by streaming them into a window."""
    has_table = False

    def __init__(self, *suffixes: str) -> None:
        self.suffixes = suffixes

    def records(self, file: DataFile, reading: Reading, cursor: Any) -> Iterator[Record]:
        """The file's records after a cursor that it gave, or from the start for None."""
        raise NotImplementedError

    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        """The file in parts of about `split_bytes` that can be read alone. It may set the file's `unit` to suit."""
        return [Split(file, 0, file.size)]

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        """The split's records in order, in blocks of about `reading.block_bytes`, none of them empty."""
        file = split.file
        return Blocks(lambda cursor: in_blocks(file, self.records(file, reading, cursor), reading.block_bytes))

    def fetch_ahead(self, split: Split, reading: Reading) -> None:
        """Starts to download what `stream` reads first of a remote split."""
        file, start, stop = split
        if start and not file.answers:
            Read(file, reading.options, 0, HEAD_BYTES).fetch_ahead()
        Read(file, reading.options, max(0, start - 1), stop).fetch_ahead()

    def table(self, file: DataFile, reading: Reading) -> Table:
        raise NotImplementedError


def byte_ranges(file: DataFile, split_bytes: int) -> list[Split]:
    """Splits for a format in which a reader can find the next record from any byte. An archive cannot seek."""
    step = file.size if file.compression else split_bytes
    return [Split(file, start, min(start + step, file.size)) for start in range(0, file.size, step)]
