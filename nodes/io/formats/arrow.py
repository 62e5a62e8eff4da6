"""Arrow files, as streams (which `datasets` saves) or in the file format (Feather)."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import pyarrow as pa

from tokenloom.nodes.io.formats.arrow_headers import outline_of
from tokenloom.nodes.io.formats.base import Shard
from tokenloom.nodes.io.formats.columns import blaming, has_dictionary, records_within, row_sizes, rows_past
from tokenloom.nodes.io.formats.indexed import projection
from tokenloom.nodes.io.read.faults import check_shard_size, damaged
from tokenloom.nodes.io.read.mapped import is_direct, mapped, mapped_copy
from tokenloom.nodes.io.storage.cache import Copy
from tokenloom.nodes.io.storage.ranges import pieces_of
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.reading import Reading

_END_OF_STREAM = b"\0\0\0\0"


class Batches:
    """The rows of a mapped file whose columns are not compressed."""

    def __init__(self, file: DataFile, buffer: pa.Buffer, reading: Reading) -> None:
        schema, batches = _open(file, buffer)
        self._columns = projection(schema.names, reading)
        self._batches = [batch.select(self._columns) if self._columns else batch for batch in batches]
        self._starts = list(accumulate((batch.num_rows for batch in self._batches), initial=0))
        self.rows = self._starts[-1]
        self._limit = reading.options.max_record_bytes
        self._too_large: dict[int, set[int]] = {}
        """For each batch that has been checked."""

    def fetch(self, rows: Iterable[int]) -> list[Any]:
        runs: list[list[int]] = []
        for row in rows:
            number = bisect_right(self._starts, row) - 1
            if runs and runs[-1][0] == number and runs[-1][2] == row:
                runs[-1][2] += 1
            else:
                runs.append([number, row, row + 1])
        return [record for run in runs for record in self._run(*run)]

    def _run(self, number: int, start: int, stop: int) -> list[Any]:
        batch = self._batches[number]
        if number not in self._too_large:
            _validate(batch)
            self._too_large[number] = rows_past(self._limit, batch)
        first = start - self._starts[number]
        too_large = {row - first for row in self._too_large[number] if 0 <= row - first < stop - start}
        return records_within(self._limit, batch.slice(first, stop - start), self._columns is not None, too_large)


def _validate(batch: pa.RecordBatch) -> None:
    """pyarrow follows a damaged offset out of the map. Text that is not UTF-8 is the fault of its record alone."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if not str(error).startswith("Invalid UTF8"):
                raise


def write_batches(file: DataFile, batches: Iterable[pa.RecordBatch], reading: Reading, stream: BinaryIO) -> None:
    """Writes a copy that `Batches` can map."""
    writer = None
    for batch in batches:
        check_shard_size(file, stream.tell() + batch.get_total_buffer_size(), reading.options)
        writer = writer or pa.ipc.new_stream(stream, batch.schema)
        writer.write_batch(batch)
    if writer:
        writer.close()


def _open(file: DataFile, buffer: pa.Buffer) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    serial = pa.ipc.IpcReadOptions(use_threads=False)
    if buffer[:6].to_pybytes() == b"ARROW1":
        reader = pa.ipc.open_file(buffer, options=serial)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    source = pa.BufferReader(buffer)
    reader = pa.ipc.open_stream(source, options=serial)

    def batches() -> Iterator[pa.RecordBatch]:
        end = source.tell()
        for batch in reader:
            end = source.tell()
            yield batch
        # pyarrow takes a stream that is cut between two batches for a whole one.
        if end == buffer.size or source.tell() != buffer.size or buffer[-4:].to_pybytes() != _END_OF_STREAM:
            raise damaged(file, "the Arrow stream does not close with its end mark")

    return reader.schema, batches()


class ArrowTable:
    """The file is one shard. If it has no outline, a remote one is downloaded now, to count its rows."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._packed = False
        if pieces_of(file) and not file.compression and (outline := outline_of(file, reading.options)):
            self.columns, self.shards, self.direct = outline.columns, [Shard(outline.rows, file.size)], False
        else:
            self._measure()

    def _measure(self) -> None:
        file, rows, size, decoded = self._file, 0, 0, 0
        with blaming(file):
            buffer = self._buffer()
            schema, batches = _open(file, buffer)
            self.columns = schema.names
            for batch in batches:
                batch.validate()
                rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
                self._packed = self._packed or not _lies_in(batch, buffer)
                if self._reading.geometry.weighs_repeated_values and has_dictionary(schema):
                    _validate(batch)
                    decoded += int(row_sizes(batch).sum())
        self._unpacked_size = size
        self.shards = [Shard(rows, max(decoded, size if self._packed else buffer.size))]
        self.direct = is_direct(file) and not self._packed

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        with blaming(self._file):
            if not self._packed:
                return mapped(self._file, self._reading.options, self._batches).fetch(rows)
            copy = Copy(self._file, "columns", self._unpacked_size, self._unpack)
            return mapped_copy(copy, self._reading.options, self._batches).fetch(rows)

    def _buffer(self) -> pa.Buffer:
        return mapped(self._file, self._reading.options, pa.py_buffer)

    def _batches(self, buffer: pa.Buffer) -> Batches:
        batches = Batches(self._file, buffer, self._reading)
        if batches.rows != self.shards[0].rows:
            raise damaged(self._file, "its batches do not hold the rows that their headers say")
        return batches

    def _unpack(self, stream: BinaryIO) -> None:
        write_batches(self._file, _open(self._file, self._buffer())[1], self._reading, stream)


def _lies_in(batch: pa.RecordBatch, whole: pa.Buffer) -> bool:
    """Whether reading it took no memory, as it does where columns are compressed."""
    parts = [part for column in batch.columns for part in column.buffers() if part is not None and part.size > 8]
    return all(0 <= part.address - whole.address < whole.size for part in parts)
