"""Parquet: streamed a few rows at a time, or fetched from copies of its row groups."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from torchdata.nodes import BaseNode

from tokenloom.nodes.formats.arrow import Batches, write_batches
from tokenloom.nodes.formats.base import Format, Shard
from tokenloom.nodes.formats.columns import blaming, records_in
from tokenloom.nodes.formats.indexed import projection
from tokenloom.nodes.read.blocks import Block, Blocks, rows_block
from tokenloom.nodes.read.faults import damaged
from tokenloom.nodes.read.mapped import mapped, mapped_copy
from tokenloom.nodes.storage.cache import Copy
from tokenloom.nodes.storage.ranges import is_local, read_range
from tokenloom.nodes.storage.reading import BLOCK_BYTES, Reading
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import MIB, ReadOptions

_MOST_ROWS_AT_ONCE = 1024
# Cutting costs a read of the footer before the first batch, so only large files are worth it.
_FEWEST_SPLITS = 4


class Parquet(Format):
    has_table = True

    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        edges = [0]
        if file.size >= _FEWEST_SPLITS * split_bytes:
            with suppress(FileError):  # It is raised when the file is read.
                for start in ParquetTable(file, reading).starts:
                    if start - edges[-1] >= split_bytes:
                        edges.append(start)
        return [Split(file, start, stop) for start, stop in pairwise([*edges, file.size])]

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        return Blocks(lambda row: ParquetTable(split.file, reading).blocks(split, row or 0))

    def table(self, file: DataFile, reading: Reading) -> "ParquetTable":
        return ParquetTable(file, reading)


class ParquetTable:
    direct = False

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        with blaming(file):
            reader = self._open(None)
            self._footer, self.columns = reader.metadata, reader.schema_arrow.names
            groups = map(self._footer.row_group, range(self._footer.num_row_groups))
            self.shards = [Shard(group.num_rows, max(1, group.total_byte_size)) for group in groups]
        self._projection = projection(self.columns, reading)
        self._firsts = list(accumulate((shard.rows for shard in self.shards), initial=0))
        if self._firsts[-1] != self._footer.num_rows or any(shard.rows < 0 for shard in self.shards):
            raise damaged(file, "its row groups do not add up to its rows")
        *sizes, total = accumulate((shard.size for shard in self.shards), initial=0)
        self.starts = [file.size * before // total for before in sizes]
        """About where each row group starts in the file, which decides its split."""

    def blocks(self, split: Split, row: int) -> Iterator[Block]:
        with blaming(self._file):
            for group, start in enumerate(self.starts):
                first = self._firsts[group]
                if split.start <= start < split.stop and row < self._firsts[group + 1]:
                    for batch in self._read(group, self._reading.block_bytes):
                        if first >= row:
                            size = max(1, sum(map(_bytes_in, batch.columns)) // batch.num_rows)
                            yield rows_block(self._file, first, records_in(batch, bool(self._projection)), size)
                        first += batch.num_rows

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        records = []
        with blaming(self._file):
            for group, run in groupby(rows, lambda row: bisect_right(self._firsts, row) - 1):
                part = f"row group {group} {self._projection}"
                copy = Copy(self._file, part, self.shards[group].size, partial(self._unpack, group))
                batches = mapped_copy(copy, self._reading.options, self._batches)
                records += batches.fetch(row - self._firsts[group] for row in run)
        return records

    def _batches(self, buffer: pa.Buffer) -> Batches:
        return Batches(self._file, buffer, self._reading)

    def _unpack(self, group: int, stream: BinaryIO) -> None:
        write_batches(self._file, self._read(group, 4 * BLOCK_BYTES), self._reading, stream)

    def _read(self, group: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        left, size = self.shards[group]
        rows = min(max(1, batch_bytes * left // size), _MOST_ROWS_AT_ONCE)
        for batch in self._open(self._footer).iter_batches(rows, [group], self._projection, use_threads=False):
            left -= batch.num_rows
            if left >= 0:
                yield batch
        if left:
            raise damaged(self._file, f"row group {group} does not hold the rows that the footer says")

    def _open(self, footer: Any) -> pq.ParquetFile:
        file, options = self._file, self._reading.options
        source = pa.BufferReader(mapped(file, options, pa.py_buffer)) if file.compression else _Ranges(file, options)
        ahead = MIB // 4 if is_local(file) else 4 * MIB
        return pq.ParquetFile(
            source, metadata=footer, pre_buffer=False, buffer_size=ahead, page_checksum_verification=True
        )


def _bytes_in(column: pa.Array) -> int:
    """The size of the values themselves. `nbytes` may change with pyarrow's version, and the shuffle with it."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _bytes_in(column.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_bytes_in, column.flatten()))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        return _bytes_in(column.flatten())
    if hasattr(column, "total_values_length"):
        return int(column.total_values_length)
    return int(
        len(column) * kind.bit_width // 8 if pa.types.is_primitive(kind) and kind != pa.null() else column.nbytes
    )


class _Ranges(io.RawIOBase):
    """A file for pyarrow, of which each read is one checked and retried range."""

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self._file, self._options, self._at = file, options, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = read_range(self._file, self._at, self._file.size if size < 0 else self._at + size, self._options)
        self._at += len(data)
        return data
