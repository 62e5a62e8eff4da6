"""A Parquet file's column chunks: where they lie, reading them ahead of pyarrow, and how much they may decode to."""

import io
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.nodes.io.storage.ranges import fetch_ahead, read_range
from tokenloom.nodes.io.storage.store import REMOTE_CHUNK
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

_LENGTH = struct.Struct("<I")
_LONGEST_HEADER = 64
_END, _FLAGS, _INTEGER, _STRUCT = 0, (1, 2), 5, 12
_STRUCT_STARTS = 1 << 64
_DICTIONARY_PAGE = 2
_WIDEST_NUMBER = 8


def paths_in(footer: pq.FileMetaData, columns: Collection[str] | None) -> dict[int, str]:
    """The stored columns of those fields, by number. A nested field has several."""
    return {
        number: column.path
        for number, column in enumerate(map(footer.schema.column, range(footer.num_columns)))
        if columns is None or any(f"{column.path}.".startswith(f"{name}.") for name in columns)
    }


def check_entries(footer: pq.FileMetaData, group: int, paths: dict[int, str]) -> None:
    """A row group's `column` aborts the process on a damaged or encrypted entry. A reader raises, before any read."""
    reader = pq.ParquetFile(_Unread(), metadata=footer, pre_buffer=False, buffer_size=1)
    with suppress(_ReadError):
        next(reader.iter_batches(1, [group], list(paths.values()), use_threads=False), None)


def range_of(chunk: Any) -> range:
    dictionary = chunk.dictionary_page_offset
    start = max(0, dictionary if dictionary and dictionary < chunk.data_page_offset else chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


class Ranges(io.RawIOBase):
    """A file for pyarrow, of which each read is one checked and retried range. Within `ahead` it reads on."""

    def __init__(self, file: DataFile, options: ReadOptions, ahead: Sequence[range] = ()) -> None:
        self._file, self._options, self._ahead, self._at = file, options, ahead, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else self._at + size
        for column in self._ahead:
            if self._at in column and stop in column:
                fetch_ahead(self._file, stop, min(column.stop, stop + REMOTE_CHUNK), self._options)
        data = read_range(self._file, self._at, stop, self._options)
        self._at += len(data)
        return data


class _ReadError(Exception):
    pass


class _Unread(io.RawIOBase):
    """A file that is large enough for any footer, and cannot be read."""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return 1 << 60

    def read(self, size: int = -1) -> bytes:
        raise _ReadError


def rows_that_fit(
    file: DataFile, chunks: Iterable[Any], rows: int, wanted: int, most: int, options: ReadOptions
) -> int:
    """Up to `wanted` of the group's `rows`, which take about `most` bytes at the worst."""
    per_row = 1
    for chunk in chunks:
        values, longest = -(-chunk.num_values // max(1, rows)), _WIDEST_NUMBER
        could_grow = wanted * values * chunk.total_uncompressed_size > most
        if could_grow and chunk.physical_type == "BYTE_ARRAY" and not file.compression:
            with suppress(IndexError, ValueError, struct.error, pa.ArrowException):  # pyarrow says what is damaged.
                longest = max(longest, _longest_repeated(file, chunk, most, options))
        per_row += values * longest
    return max(1, min(wanted, most // per_row))


def _longest_repeated(file: DataFile, chunk: Any, most: int, options: ReadOptions) -> int:
    """The longest value of the chunk's dictionary, or 0 if there are too few repeats to matter."""
    start = range_of(chunk).start
    header = io.BytesIO(read_range(file, start, start + _LONGEST_HEADER, options, peek=True))
    kind, size, stored, *rest = _integers(header)
    if kind != _DICTIONARY_PAGE or not 0 <= size <= chunk.total_uncompressed_size:
        return 0
    _, entries, *_ = rest[rest.index(_STRUCT_STARTS) :]
    if (chunk.num_values - entries) * size <= most:
        return 0
    page = read_range(file, start + header.tell(), start + header.tell() + stored, options, peek=True)
    if chunk.compression != "UNCOMPRESSED":
        page = _decompressed(page, size, chunk.compression.lower().replace("lz4", "lz4_raw"))
    at = longest = 0
    while len(page) - at > longest:
        (length,) = _LENGTH.unpack_from(page, at)
        at, longest = at + _LENGTH.size + length, max(longest, length)
    return min(longest, size)


def _decompressed(page: bytes, size: int, codec: str) -> bytes:
    try:
        return bytes(pa.decompress(page, size, codec, asbytes=True))
    except OSError as error:
        raise ValueError from error


def _integers(header: io.BytesIO) -> Iterator[int]:
    """The numbers of a page's header, which is in Thrift's compact form, as far as it is a dictionary's."""
    depth = 1
    while depth:
        kind = header.read(1)[0] & 0x0F
        if kind == _INTEGER:
            number, shift, byte = 0, 0, 0x80
            while byte & 0x80:
                byte = header.read(1)[0]
                number, shift = number | (byte & 0x7F) << shift, shift + 7
            yield number >> 1 ^ -(number & 1)
        elif kind == _STRUCT:
            depth += 1
            yield _STRUCT_STARTS
        elif kind == _END:
            depth -= 1
        elif kind not in _FLAGS:
            raise ValueError("another kind of page")
