"""Text, which is always UTF-8: how it is decoded, its byte-order mark, and its line ends."""

import codecs
import re
from functools import cached_property
from typing import NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.read.content import chunks_of, head_of
from tokenloom.nodes.io.read.read import FromOffset
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk
from tokenloom.schemas.reading import Reading

_FIRST_LINE_ENDS_IN_CR = re.compile(rb"[^\r\n]*+\r.", re.DOTALL)
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 are a RecordError."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def not_utf8(error: UnicodeDecodeError) -> RecordError:
    problem = f"the text is not UTF-8 (byte 0x{error.object[error.start]:02x} at column {error.start + 1})"
    return RecordError(problem, "Save the file as UTF-8.", kind="not_utf8")


def without_bom(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8)


def bom_size(file: DataFile, head: bytes) -> int:
    """Where the text starts in a file with these first bytes."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError("the text is UTF-16, not UTF-8", "Save the file as UTF-8.", kind="not_utf8").at(file)
    return len(head) - len(without_bom(head))


class Encoding(NamedTuple):
    mark: bytes
    """Its byte-order mark, if any."""
    ends_lines_in_cr: bool
    """As older Macs save text, and some spreadsheets."""


_USUAL = Encoding(b"", ends_lines_in_cr=False)


class TextFile:
    """One reader's view of a file of text. A small one that it had to look at is not read twice."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self.file, self.reading, self.options = file, reading, reading.options
        self._whole: bytes | None = None

    @property
    def head(self) -> bytes:
        """The start of the text, as it is stored but for a byte-order mark."""
        return without_bom(self._stored_head)

    @property
    def encoding(self) -> Encoding:
        return self.file.learn(_encoding_of, self)

    @property
    def first_byte(self) -> int:
        """Where the text starts."""
        return bom_size(self.file, self.encoding.mark)

    @property
    def whole(self) -> bytes | None:
        """All of it as stored, if it has been read, and its lines end in LF or CRLF."""
        return None if self.encoding.ends_lines_in_cr else self._whole

    def chunks(self, start: int, stop: int | None, chunk_bytes: int | None = None) -> BaseNode[Chunk]:
        """As `chunks_of`, but lines end in LF or CRLF. Each byte keeps its place."""
        in_cr = self.encoding.ends_lines_in_cr
        if self._whole is None:
            chunks = chunks_of(self.file, self.options, start, stop, chunk_bytes)
        else:
            chunks = _Held(self.file, self._whole, start)
        return _CrToLf(chunks) if in_cr else chunks

    @cached_property
    def _stored_head(self) -> bytes:
        try:
            head, is_whole = head_of(self.file, self.options)
        except FileError:  # The reader meets the same fault, and says where.
            return b""
        self._whole = head if is_whole else None
        return head


def _encoding_of(file: DataFile, text: TextFile) -> Encoding:
    head = text._stored_head
    in_cr = b"\r" in head and b"\r\n" not in head and _FIRST_LINE_ENDS_IN_CR.match(head) is not None
    if in_cr or head.startswith(_MARKS):
        return Encoding(next(filter(head.startswith, _MARKS), b""), in_cr)
    return _USUAL


class _Held(FromOffset):
    """Content that is in memory already."""

    def __init__(self, file: DataFile, content: bytes, start: int) -> None:
        super().__init__(file, start)
        self._content = content

    def next(self) -> Chunk:
        if not (data := self._content[self._offset :]):
            raise StopIteration
        self._offset += len(data)
        return Chunk(data, self.file)


class _CrToLf(Map[Chunk, Chunk]):
    takes = gives = Chunk

    def apply(self, item: Chunk) -> Chunk:
        return Chunk(item.data.replace(b"\r", b"\n"), item.file)
