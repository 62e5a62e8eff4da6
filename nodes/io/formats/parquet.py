"""Parquet: streamed a few rows at a time, or fetched from copies of its row groups."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from torchdata.nodes import BaseNode

from tokenloom.nodes.io.formats.arrow import Batches, write_batches
from tokenloom.nodes.io.formats.base import Format, Shard
from tokenloom.nodes.io.formats.columns import blaming, records_within, rows_past
from tokenloom.nodes.io.formats.indexed import projection
from tokenloom.nodes.io.formats.parquet_chunks import Ranges, check_entries, paths_in, range_of, rows_that_fit
from tokenloom.nodes.io.read.blocks import BlockAndCursor, Blocks, rows_block
from tokenloom.nodes.io.read.faults import damaged, of_the_file, record_too_large
from tokenloom.nodes.io.read.mapped import mapped, mapped_copy
from tokenloom.nodes.io.storage.cache import Copy
from tokenloom.nodes.io.storage.ranges import fetch_ahead, is_local, pieces_of
from tokenloom.nodes.io.storage.split_names import SPLIT_FIELDS
from tokenloom.nodes.io.storage.store import REMOTE_CHUNK
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.reading import Reading

_GROUPS_AHEAD = 8
_ALWAYS_DECODED = 64 * MIB
"""In a larger row group whose mean row is past max_record_bytes, no row is looked at."""


class Parquet(Format):
    unit = "row"
    has_table = True

    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        edges = [0]
        if file.size >= reading.geometry.parquet_fewest_splits * split_bytes:
            with suppress(FileError):  # It is raised when the file is read.
                for start in ParquetTable(file, reading).starts:
                    if start - edges[-1] >= split_bytes:
                        edges.append(start)
        return [Split(file, start, stop) for start, stop in pairwise([*edges, file.size])]

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        return Blocks(lambda row: ParquetTable(split.file, reading).blocks(split, row or 0))

    def fetch_ahead(self, split: Split, reading: Reading) -> None:
        if (pieces := pieces_of(split.file)) and not split.file.compression:
            pieces.background.start(lambda: ParquetTable(split.file, reading).fetch_first(split))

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
        self._only_to_choose = {*SPLIT_FIELDS}.intersection(self._projection or (), reading.optional)
        """Such a column has no part in any size, so that it leaves the order of the rows as it is."""
        self._checked_groups: set[int] = set()
        self._firsts = list(accumulate((shard.rows for shard in self.shards), initial=0))
        if self._firsts[-1] != self._footer.num_rows or any(shard.rows < 0 for shard in self.shards):
            raise damaged(file, "its row groups do not add up to its rows")
        *sizes, total = accumulate((shard.size for shard in self.shards), initial=0)
        self.starts = [file.size * before // total for before in sizes]
        """About where each row group starts in the file, which decides its split."""

    def blocks(self, split: Split, row: int) -> Iterator[BlockAndCursor]:
        groups, limit = self._groups_of(split, row), self._reading.options.max_record_bytes
        main = self._reading.weighed
        weighed = main and projection(self.columns, replace(self._reading, fields=main))
        weighed = [name for name in weighed or self._projection or () if name not in self._only_to_choose]
        with blaming(self._file):
            for number, group in enumerate(groups):
                for distance, later in enumerate(groups[number : number + 1 + _GROUPS_AHEAD]):
                    self._fetch_ahead(later, if_room=distance > 1)
                first = self._firsts[group]
                for batch in self._read(group, self._reading.block_bytes):
                    if first >= row:
                        columns = (batch.select(weighed) if weighed else batch).columns
                        size = max(1, sum(map(_bytes_in, columns)) // batch.num_rows)
                        records = records_within(limit, batch, bool(self._projection), rows_past(limit, batch))
                        yield rows_block(self._file, first, records, size)
                    first += batch.num_rows

    def fetch_first(self, split: Split) -> None:
        for group in self._groups_of(split, 0)[:1]:
            self._fetch_ahead(group, if_room=True)

    def _groups_of(self, split: Split, row: int) -> list[int]:
        inside = (group for group, start in enumerate(self.starts) if split.start <= start < split.stop)
        return [group for group in inside if row < self._firsts[group + 1]]

    @cached_property
    def _paths(self) -> dict[int, str]:
        return paths_in(self._footer, self._projection)

    def _chunks_of(self, group: int) -> list[Any]:
        if group not in self._checked_groups:
            check_entries(self._footer, group, self._paths)
            self._checked_groups.add(group)
        return list(map(self._footer.row_group(group).column, self._paths))

    def _remote_ranges(self, group: int) -> list[range]:
        if self._file.compression or not pieces_of(self._file):
            return []
        return list(map(range_of, self._chunks_of(group)))

    def _fetch_ahead(self, group: int, if_room: bool) -> None:
        for column in self._remote_ranges(group):
            stop = min(column.stop, column.start + REMOTE_CHUNK)
            fetch_ahead(self._file, column.start, stop, self._reading.options, if_room=if_room)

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
        write_batches(self._file, self._read(group, 2 * MIB), self._reading, stream)

    def _read(self, group: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        (left, size), options, geometry = self.shards[group], self._reading.options, self._reading.geometry
        rows = min(max(1, batch_bytes * left // size), geometry.parquet_rows_at_once)
        chunks = self._chunks_of(group)
        if sum(chunk.total_uncompressed_size for chunk in chunks) > max(
            _ALWAYS_DECODED, left * options.max_record_bytes
        ):
            raise of_the_file(record_too_large(options.max_record_bytes)).at(self._file, self._firsts[group])
        chunks = [chunk for chunk in chunks if chunk.path_in_schema not in self._only_to_choose]
        rows = rows_that_fit(self._file, chunks, left, rows, geometry.decoded_batch_bytes, options)
        reader = self._open(self._footer, self._remote_ranges(group))
        for batch in reader.iter_batches(rows, [group], self._projection, use_threads=False):
            left -= batch.num_rows
            if left >= 0:
                yield batch
        if left:
            raise damaged(self._file, f"row group {group} does not hold the rows that the footer says")

    def _open(self, footer: Any, ahead: Sequence[range] = ()) -> pq.ParquetFile:
        file, options = self._file, self._reading.options
        source = (
            pa.BufferReader(mapped(file, options, pa.py_buffer)) if file.compression else Ranges(file, options, ahead)
        )
        buffered = MIB // 4 if is_local(file) else REMOTE_CHUNK
        return pq.ParquetFile(
            source, metadata=footer, pre_buffer=False, buffer_size=buffered, page_checksum_verification=True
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
