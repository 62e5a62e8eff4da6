"""A file's content, decompressed if need be, as chunks or as a Python file."""

import io
from collections.abc import Callable
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.io.read.codecs import at_once
from tokenloom.nodes.io.read.decompress import Decompress
from tokenloom.nodes.io.read.read import Read
from tokenloom.nodes.io.storage.ranges import is_local, read_range
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk
from tokenloom.schemas.options.common import ReadOptions

HEAD_BYTES = 64 << 10


def chunks_of(
    file: DataFile, options: ReadOptions, start: int = 0, stop: int | None = None, chunk_bytes: int | None = None
) -> BaseNode[Chunk]:
    """The content from `start`. The reader expects to want little after `stop`."""
    if file.compression:
        return Decompress(Read(file, options, 0, stop), start, chunk_bytes=chunk_bytes)
    return Read(file, options, start, stop)


def head_of(file: DataFile, options: ReadOptions, size: int = HEAD_BYTES) -> tuple[bytes, bool]:
    """The content's first bytes, and whether they are all. Later damage is left to the reader, which says where."""
    if file.size < size and is_local(file):
        stored = read_range(file, 0, file.size, options)
        if whole := at_once(file.compression, stored, size) if file.compression else stored:
            return whole, True
    data = bytearray()
    try:
        for chunk in Decompress(Read(file, options, 0, size)):
            data += memoryview(chunk.data)[: size - len(data)]
            if len(data) == size:
                return bytes(data), False
    except FileError:
        if not data:
            raise
        return bytes(data), False
    return bytes(data), True


def reader_of(file: DataFile, options: ReadOptions, start: int, stop: int | None) -> Callable[[int], bytes]:
    """The `read` of the content as a Python file. What lies plain on a disk goes through no chunks."""
    if file.compression or not is_local(file):
        return opened(chunks_of(file, options, start, stop)).read

    def read(size: int) -> bytes:
        nonlocal start
        return read_range(file, start, start := start + size, options)

    return read


def opened(chunks: BaseNode[Chunk]) -> io.BufferedReader:
    """It holds nothing that needs closing."""
    return io.BufferedReader(_Chunks(chunks), 64 << 10)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: BaseNode[Chunk]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left and (chunk := next(self._chunks, None)):
            self._left = memoryview(chunk.data)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
