"""Megatron's token files: the ids in a .bin, and in an .idx where each sequence and document starts."""

import struct
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.io.formats.base import Shard
from tokenloom.nodes.io.read.faults import damaged, record_too_large
from tokenloom.nodes.io.read.mapped import is_direct, mapped, mapped_copy
from tokenloom.nodes.io.storage.cache import Copy
from tokenloom.nodes.io.storage.places import store_of
from tokenloom.nodes.io.storage.ranges import read_range, refuse_lfs_pointer
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.reading import Reading

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def index_of(lengths: NDArray[np.int64], dtype: np.dtype[Any]) -> bytes:
    """The .idx for a .bin of documents with these lengths, each of them one sequence."""
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == dtype)
    starts, numbers = offsets_of(lengths)[:-1] * dtype.itemsize, np.arange(len(lengths) + 1)
    columns = lengths.astype("<i4"), starts.astype("<i8"), numbers.astype("<i8")
    return _HEADER.pack(_MAGIC, 1, code, len(lengths), len(numbers)) + b"".join(map(np.ndarray.tobytes, columns))


class MegatronTable:
    """A row is a document. A remote .bin is downloaded in shards, each of the same number of documents."""

    columns = ("input_ids",)

    def __init__(self, file: DataFile, reading: Reading) -> None:
        assert file.index
        self._file, self._index, self._options = file, file.index, reading.options
        refuse_lfs_pointer(file, self._options)
        header = read_range(self._index, 0, _HEADER.size, self._options).ljust(_HEADER.size, b"\0")
        magic, version, code, self._sequences, edges = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise damaged(self._index, "it does not start as a Megatron index of token ids does")
        if not edges or self._index.size < _HEADER.size + 12 * self._sequences + 8 * edges:
            raise damaged(self._index, f"it is too short for its {self._sequences:,} sequences")
        # Some writers never end a document, so their index lists sequences alone.
        self.by_sequence: bool = edges == 1 and self._sequences > 0
        self._dtype, self._rows = np.dtype(_DTYPES[code]), self._sequences if self.by_sequence else edges - 1
        self._shard_rows = max(1, self._rows * reading.geometry.megatron_shard_bytes // max(1, file.size))
        firsts = [*range(0, self._rows, self._shard_rows), self._rows]
        self.shards = [
            Shard(stop - first, file.size * (stop - first) // self._rows) for first, stop in pairwise(firsts)
        ]
        self.direct = is_direct(file)

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        pointers, documents = mapped(self._index, self._options, self._lists)
        whole, sequences, width = self._file.size, self._sequences, self._dtype.itemsize

        def start_of(row: int) -> int:
            sequence = documents[row]
            return whole if sequence == sequences else pointers[sequence] if 0 <= sequence < sequences else -1

        ids, low, high = mapped(self._file, self._options, self._ids) if self.direct else None, 0, whole
        records: list[Any] = []
        for row in rows:
            start, stop = start_of(row), start_of(row + 1)
            if not self.direct:
                first = row - row % self._shard_rows
                low, high = start_of(first), start_of(min(first + self._shard_rows, self._rows))
            if not 0 <= low <= start <= stop <= high <= whole or (start | stop | low) % width:
                raise damaged(self._index, "its offsets are out of order").at(self._file, row)
            if stop - start > self._options.max_record_bytes:
                records.append(record_too_large(self._options.max_record_bytes))
                continue
            shard = self._shard(low, high) if ids is None else ids
            records.append({"input_ids": shard[(start - low) // width : (stop - low) // width].copy()})
        return records

    def _lists(self, buffer: Any) -> tuple[memoryview, Sequence[int]]:
        """Where each sequence starts in the .bin, and each document's first sequence."""
        data, count = memoryview(buffer)[_HEADER.size :], self._sequences
        pointers = data[4 * count : 12 * count].cast("q")
        documents = range(count + 1) if self.by_sequence else data[12 * count :][: 8 * self._rows + 8].cast("q")
        end = pointers[-1] + data[: 4 * count].cast("i")[-1] * self._dtype.itemsize if count else 0
        if end != self._file.size:
            raise damaged(self._file, f"it has {self._file.size:,} bytes, and its .idx says {end:,}")
        if documents[0] != 0 or documents[-1] != count or (count and pointers[0]):
            raise damaged(self._index, "its documents do not cover its sequences")
        return pointers, documents

    def _ids(self, buffer: Any) -> NDArray[Any]:
        return np.frombuffer(buffer, self._dtype, len(buffer) // self._dtype.itemsize)

    def _shard(self, start: int, stop: int) -> NDArray[Any]:
        copy = Copy(self._file, f"{start}-{stop}", stop - start, partial(self._download, start, stop))
        return mapped_copy(copy, self._options, self._ids)

    def _download(self, start: int, stop: int, stream: BinaryIO) -> None:
        if stop > start:
            store_of(self._file.fs, self._file.path, self._options).copy(self._file, start, stop, stream.write)
