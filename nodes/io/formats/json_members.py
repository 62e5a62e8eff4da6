"""Finding the members of a JSON array or object, so that each can be parsed, and be at fault, alone."""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom.nodes.io.read.content import chunks_of, opened
from tokenloom.nodes.io.read.faults import of_the_file, record_too_large
from tokenloom.nodes.io.read.text import TextFile
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.reading import Reading

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_skip_value = json.JSONDecoder(strict=False, parse_int=len, parse_float=len).raw_decode
_LEAST_READ = MIB // 4
_LONGEST_TOKEN = 16
"""What the parser makes of the last so many characters may change with the next, as for "1e" or "fals"."""
_ALWAYS_HELD = 64 * MIB
"""Only a value's end tells where the next starts. Up to this size one past max_record_bytes can still be skipped."""


class Span(NamedTuple):
    """An array or object in a file."""

    start: int
    is_object: bool
    is_nested: bool


class Member(NamedTuple):
    """What an object holds under a key, in outline."""

    key: str
    span: Span | None = None
    fields: frozenset[str] | None = None
    """An object's first key, or those of the object that starts a list. A list of chats has "messages"."""
    is_empty: bool = False


class JsonText:
    """A file that starts with a bracket. A stretch of it is held as Latin-1, so that a character is a byte.

    Places count from the end of any BOM.
    """

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._options = file, reading.options
        self._check_size(0 if file.compression else file.size)
        self._first_byte = TextFile(file, reading).first_byte
        self._open(0)
        opening, start = self._next(0)
        self.span = Span(start, opening == "{", False)

    def whole(self) -> bytes:
        self._seek(0)
        while self._hold_more(0):
            pass
        return self._text.encode("latin-1")

    def members(self, span: Span, after: int = 0) -> Iterator[tuple[bytes, bytes, int]]:
        """Each member's key (empty in an array), value and end, from the end of one or from the start."""
        for key, at in self._walk(span, after):
            value, self._end = self._value(at)
            yield key, value, self._end

    def outline(self, span: Span) -> Iterator[Member]:
        """An object's members, of any size. Each is given before its end is found."""
        for raw, at in self._walk(span, 0):
            key, opening = _key_in(raw), self._next(at)[0]
            if opening not in ("[", "{"):
                yield Member(key)
                self._end = self._value(at)[1]
                continue
            inner = Span(at, opening == "{", True)
            members = self.members(inner)
            first = next(members, None)
            fields = (
                frozenset([_key_in(first[0])] if first else ()) if inner.is_object else first and _fields_in(first[1])
            )
            yield Member(key, inner, fields, first is None)
            deque(members, 0)

    def _walk(self, span: Span, after: int) -> Iterator[tuple[bytes, int]]:
        """Each member's key and the start of its value. The caller sets `_end` to the end of that."""
        closing, first = "}" if span.is_object else "]", after <= span.start
        self._end = span.start + 1 if first else after
        self._seek(self._end)
        while (found := self._next(self._end))[0] != closing:
            key, at = b"", found[1] if first else self._expect(",", found[1]) + 1
            if span.is_object:
                key, at = self._value(self._expect('"', at))
                at = self._expect(":", at) + 1
            yield key, self._next(at)[1]
            first = False
        self._end = found[1] + 1
        if not span.is_nested and (more := self._next(self._end))[0]:
            raise self._broken("more follows the closing bracket", more[1])

    def _seek(self, at: int) -> None:
        if not self._base <= at <= self._base + len(self._text):
            self._open(at)

    def _open(self, at: int) -> None:
        self._content = opened(chunks_of(self._file, self._options, self._first_byte + at))
        self._text, self._base = "", at

    def _hold_more(self, start: int) -> bool:
        """Whether there was more. It lets go of what comes before `start`."""
        self._text, self._base = self._text[start - self._base :], start
        limit, held = self._options.max_record_bytes, len(self._text)
        room = max(limit, _ALWAYS_HELD) + 2 * _LONGEST_TOKEN - held
        if room <= 0:
            raise self._placed(of_the_file(record_too_large(limit)), start)
        self._text += self._content.read(min(room, max(held, _LEAST_READ))).decode("latin-1")
        self._check_size(self._first_byte + start + len(self._text))
        return len(self._text) > held

    def _next(self, at: int) -> tuple[str, int]:
        while not (found := _NOT_SPACE.search(self._text, at - self._base)):
            if not self._hold_more(at := self._base + len(self._text)):
                return "", at
        return found[0], self._base + found.start()

    def _expect(self, wanted: str, at: int) -> int:
        found, at = self._next(at)
        if found != wanted:
            raise self._broken(f"expecting {wanted!r}" if found else "the file ends too soon", at)
        return at

    def _value(self, start: int) -> tuple[bytes, int]:
        while True:
            stop, fault = self._end_of(start)
            near_the_end = stop > self._base + len(self._text) - _LONGEST_TOKEN
            if not (near_the_end or fault.startswith("Unterminated")) or not self._hold_more(start):
                break
        if fault:
            raise self._broken(fault, stop)
        return self._text[start - self._base : stop - self._base].encode("latin-1"), stop

    def _end_of(self, start: int) -> tuple[int, str]:
        """Where the value ends in what is held, or where and how it is broken."""
        try:
            return self._base + _skip_value(self._text, start - self._base)[1], ""
        except json.JSONDecodeError as error:
            return self._base + error.pos, error.msg.removesuffix(" at")
        except RecursionError:
            problem = f"the JSON is nested deeper than max_json_depth={self._options.max_json_depth}"
            raise self._placed(FileError(problem, "Flatten the record.", kind="nested_too_deep"), start) from None

    def _broken(self, cause: str, at: int) -> FileError:
        line, column = self._line_and_column(at)
        remedy = "Mend the file. If it holds one record a line, name it .jsonl."
        error = FileError(f"broken JSON ({cause} at column {column:,})", remedy, kind="broken_json")
        error.position = line
        return error.at(self._file)

    def _placed(self, error: FileError, at: int) -> FileError:
        error.position = self._line_and_column(at)[0]
        return error.at(self._file)

    def _line_and_column(self, at: int) -> tuple[int, int]:
        """It reads the file again up to there."""
        line, column, chunks = 1, 1, chunks_of(self._file, self._options, self._first_byte)
        while at and (chunk := next(chunks, None)):
            data = chunk.data[:at]
            line, at = line + data.count(b"\n"), at - len(data)
            column = len(data) - data.rfind(b"\n") if b"\n" in data else column + len(data)
        return line, column

    def _check_size(self, size: int) -> None:
        if size > self._options.max_json_bytes:
            problem = (
                f"one JSON value fills the file, which is larger than max_json_bytes={self._options.max_json_bytes:,}"
            )
            raise FileError(problem, "Raise that option, or write JSON Lines.", kind="json_too_large").at(self._file)


def _key_in(raw: bytes) -> str:
    return str(json.loads(raw.decode(errors="replace"), strict=False))


def _fields_in(item: bytes) -> frozenset[str] | None:
    if item.startswith(b"{"):
        return frozenset(_skip_value(item.decode(errors="replace"))[0])
    return frozenset(["messages"]) if item.lstrip(b"[ \t\r\n").startswith(b"{") else None
