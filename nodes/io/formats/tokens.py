"""Token files without an index: a flat .bin, and .npy."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.io.formats.base import Format, byte_ranges
from tokenloom.nodes.io.formats.token_delimiter import Delimiter, delimiter_of
from tokenloom.nodes.io.formats.token_header import Header, check_length, header_of
from tokenloom.nodes.io.read.blocks import BlockAndCursor, Blocks
from tokenloom.nodes.io.read.content import chunks_of, reader_of
from tokenloom.nodes.io.read.faults import of_the_file, record_too_large
from tokenloom.nodes.io.read.lines import Delimited
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import Packed, RawRecords
from tokenloom.schemas.origins import Integers, Origins
from tokenloom.schemas.reading import Reading


class Tokens(Format):
    """A record is a row of a 2-D array, else a document by the file's delimiter, else `span` ids."""

    unit = "token"

    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        return byte_ranges(file, split_bytes)

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        try:
            delimiter = delimiter_of(split.file, reading)
        except FileError:
            delimiter = None  # It is raised again when a block is wanted, as any other damage is.
        if delimiter is None:
            return Blocks(partial(_equal_records, split, reading))
        return _ByDelimiter(split, reading, header_of(split.file, reading.options), delimiter)


def _records_before(byte: int, header: Header, record_bytes: int) -> int:
    return max(0, -((header.size - byte) // record_bytes))


def _block(file: DataFile, data: bytes, dtype: np.dtype[Any], starts: NDArray[np.int64], at: Integers) -> RawRecords:
    """`starts` counts ids."""
    edges = np.concatenate((starts, [len(data) // dtype.itemsize])) * dtype.itemsize
    lengths = edges[1:] - edges[:-1]
    return RawRecords(Packed(data[: edges[-1]], lengths, dtype), Origins.of(file, at), lengths.tolist())


class _ByDelimiter(Delimited):
    remedy = "Pass the eos_id that ends this file's documents, or raise that option."

    def __init__(self, split: Split, reading: Reading, header: Header, delimiter: Delimiter) -> None:
        file, width = split.file, header.dtype.itemsize
        self._header, self._id, self.leads = header, delimiter.id, delimiter.leads
        self.delimiter = np.array(delimiter.id, header.dtype).tobytes()
        before = _records_before(split.start, header, width)
        first = header.size + max(0, before - 1) * width
        stop = None if file.compression else split.stop
        super().__init__(chunks_of(file, reading.options, first, stop), reading, first, before > 0, stop)
        self._file = file

    def next(self) -> RawRecords:
        try:
            return super().next()
        except StopIteration:
            if self._file.compression:
                check_length(self._file, self._header, self.mark["byte"])
            raise

    def records(self, file: DataFile, data: bytes) -> tuple[RawRecords, int]:
        ids = np.frombuffer(data, self._header.dtype, len(data) // len(self.delimiter))
        starts = np.append(0, np.flatnonzero((ids[1:] if self.leads else ids[:-1]) == self._id) + 1)
        first = (self.mark["byte"] - self._header.size) // ids.itemsize
        return _block(file, data, ids.dtype, starts, starts + first), 0


def _equal_records(split: Split, reading: Reading, cursor: int | None) -> Iterator[BlockAndCursor]:
    file, options = split.file, reading.options
    header = header_of(file, options)
    length = header.row_length or reading.record_tokens
    size, stride = length * header.dtype.itemsize, 1 if header.row_length else length
    if header.row_length:
        file.unit = "row"
    if size > options.max_record_bytes:
        raise of_the_file(record_too_large(options.max_record_bytes)).at(file)
    first = _records_before(split.start, header, size) if cursor is None else cursor
    last = None if file.compression else _records_before(split.stop, header, size)
    stop = None if last is None else header.size + last * size
    read = reader_of(file, options, header.size + first * size, stop)
    step = max(1, reading.block_bytes // size)
    for record in count(first, step) if last is None else range(first, last, step):
        wanted = size * (step if last is None else min(step, last - record))
        data = read(wanted)
        if len(data) < wanted and (data or record != cursor):
            check_length(file, header, header.size + record * size + len(data))
        starts = np.arange(0, len(data) // header.dtype.itemsize, length)
        after = record + len(starts)
        yield _block(file, data, header.dtype, starts, range(record * stride, after * stride, stride)), after
        if len(data) < wanted:
            return
