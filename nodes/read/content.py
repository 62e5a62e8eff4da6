"""A file's content, decompressed if need be, as chunks or as a Python file."""

import io
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.read.decompress import Decompress
from tokenloom.nodes.read.read import Read
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk
from tokenloom.schemas.options.common import ReadOptions

BOM = b"\xef\xbb\xbf"


def chunks_of(file: DataFile, options: ReadOptions, start: int = 0, stop: int | None = None) -> BaseNode[Chunk]:
    """The content from `start`. The reader expects to want little after `stop`."""
    return Decompress(Read(file, options), start) if file.compression else Read(file, options, start, stop)


def open_content(file: DataFile, options: ReadOptions, start: int = 0, stop: int | None = None) -> io.BufferedReader:
    """It holds nothing that needs closing."""
    return io.BufferedReader(_Chunks(chunks_of(file, options, start, stop)), 64 << 10)


def without_bom(file: DataFile, head: bytes) -> bytes:
    """The first bytes of a text file, less the mark that says it is UTF-8."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise FileError("the text is UTF-16, not UTF-8", "Save the file as UTF-8.", kind="not_utf8").at(file)
    return head.removeprefix(BOM)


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
