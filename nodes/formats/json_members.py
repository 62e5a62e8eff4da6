"""Finding the members of a JSON array or object, so that each can be parsed, and be at fault, alone."""

import json
import re
from collections.abc import Iterator

from tokenloom.nodes.read.content import chunks_of, without_bom
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

_NOT_SPACE = re.compile(r"[^ \t\r\n]|\Z")
_skip_value = json.JSONDecoder(strict=False, parse_int=len, parse_float=len).raw_decode


class JsonText:
    """A whole file that starts with a bracket. It is held as Latin-1, so that a character is a byte."""

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._check_size(0 if file.compression else file.size)
        data = bytearray()
        for chunk in chunks_of(file, options):
            data += chunk.data
            self._check_size(len(data))
        data[:3] = without_bom(file, bytes(data[:3]))
        self._text = data.decode("latin-1")
        opening, self._start = self._next(0)
        self.is_object = opening == "{"

    def whole(self) -> bytes:
        return self._text.encode("latin-1")

    def members(self, after: int) -> Iterator[tuple[bytes, bytes, int]]:
        """Each member's key (empty in an array), value and end, from the end of one or from 0."""
        closing = "}" if self.is_object else "]"
        at, first = after or self._start + 1, not after
        while self._next(at)[0] != closing:
            key, at = b"", at if first else self._expect(",", at) + 1
            if self.is_object:
                key, at = self._value(self._expect('"', at))
                at = self._expect(":", at) + 1
            value, at = self._value(self._next(at)[1])
            yield key, value, at
            first = False
        more, at = self._next(self._next(at)[1] + 1)
        if more:
            raise self._broken("more follows the closing bracket", at)

    def _next(self, at: int) -> tuple[str, int]:
        found = _NOT_SPACE.search(self._text, at)
        return (found[0], found.start()) if found else ("", at)

    def _expect(self, wanted: str, at: int) -> int:
        found, at = self._next(at)
        if found != wanted:
            raise self._broken(f"expecting {wanted!r}" if found else "the file ends too soon", at)
        return at

    def _value(self, start: int) -> tuple[bytes, int]:
        try:
            stop = _skip_value(self._text, start)[1]
        except json.JSONDecodeError as error:
            raise self._broken(error.msg.removesuffix(" at"), error.pos) from None
        except RecursionError:
            problem = f"the JSON is nested deeper than max_json_depth={self._options.max_json_depth}"
            raise self._placed(FileError(problem, "Flatten the record.", kind="nested_too_deep"), start) from None
        return self._text[start:stop].encode("latin-1"), stop

    def _broken(self, cause: str, at: int) -> FileError:
        column = at - self._text.rfind("\n", 0, at)
        remedy = "Mend the file. If it holds one record a line, name it .jsonl."
        return self._placed(FileError(f"broken JSON ({cause} at column {column:,})", remedy, kind="broken_json"), at)

    def _placed(self, error: FileError, at: int) -> FileError:
        error.position = self._text.count("\n", 0, at) + 1
        return error.at(self._file)

    def _check_size(self, size: int) -> None:
        if size > self._options.max_json_bytes:
            problem = (
                f"one JSON value fills the file, which is larger than max_json_bytes={self._options.max_json_bytes:,}"
            )
            raise FileError(problem, "Raise that option, or write JSON Lines.", kind="json_too_large").at(self._file)
