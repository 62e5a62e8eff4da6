"""Arrow files, as streams (which `datasets` saves) or in the file format (Feather)."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import pyarrow as pa

from tokenloom.nodes.formats.base import Shard
from tokenloom.nodes.formats.columns import blaming, records_in
from tokenloom.nodes.formats.indexed import Indexed, projection
from tokenloom.nodes.read.faults import check_shard_size, damaged
from tokenloom.nodes.read.mapped import is_direct, mapped, mapped_copy
from tokenloom.nodes.storage.cache import Copy
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.files import DataFile

_END_OF_STREAM = b"\0\0\0\0"


class Arrow(Indexed):
    def table(self, file: DataFile, reading: Reading) -> "ArrowTable":
        return ArrowTable(file, reading)


class Batches:
    """The rows of a mapped file whose columns are not compressed."""

    def __init__(self, file: DataFile, buffer: pa.Buffer, reading: Reading) -> None:
        schema, batches = _open(file, buffer)
        self._columns = projection(schema.names, reading)
        self._batches = [batch.select(self._columns) if self._columns else batch for batch in batches]
        self._starts = list(accumulate((batch.num_rows for batch in self._batches), initial=0))
        self._unchecked = set(range(len(self._batches)))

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
        if number in self._unchecked:
            _validate(batch)
            self._unchecked.discard(number)
        return records_in(batch.slice(start - self._starts[number], stop - start), self._columns is not None)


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
    """The file is one shard. Only the whole of it tells how many rows it has, so a remote one is downloaded now."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._packed = False
        rows = size = 0
        with blaming(file):
            buffer = self._buffer()
            schema, batches = _open(file, buffer)
            self.columns = schema.names
            for batch in batches:
                batch.validate()
                rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
                self._packed = self._packed or not _lies_in(batch, buffer)
        self.shards = [Shard(rows, size if self._packed else buffer.size)]
        self.direct = is_direct(file) and not self._packed

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        with blaming(self._file):
            if not self._packed:
                return mapped(self._file, self._reading.options, self._batches).fetch(rows)
            copy = Copy(self._file, "columns", self.shards[0].size, self._unpack)
            return mapped_copy(copy, self._reading.options, self._batches).fetch(rows)

    def _buffer(self) -> pa.Buffer:
        return mapped(self._file, self._reading.options, pa.py_buffer)

    def _batches(self, buffer: pa.Buffer) -> Batches:
        return Batches(self._file, buffer, self._reading)

    def _unpack(self, stream: BinaryIO) -> None:
        write_batches(self._file, _open(self._file, self._buffer())[1], self._reading, stream)


def _lies_in(batch: pa.RecordBatch, whole: pa.Buffer) -> bool:
    """Whether reading it took no memory, as it does where columns are compressed."""
    parts = [part for column in batch.columns for part in column.buffers() if part is not None and part.size > 8]
    return all(0 <= part.address - whole.address < whole.size for part in parts)
