"""JSON files: a record on each line, an array of records, an object with records, or one record."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, NoReturn

from torchdata.nodes import BaseNode

from tokenloom.nodes.io.formats.json_layout import layout_of
from tokenloom.nodes.io.formats.json_members import JsonText
from tokenloom.nodes.io.formats.lines import LineFormat, lines_in
from tokenloom.nodes.io.read.blocks import Blocks, Record, in_blocks
from tokenloom.nodes.io.read.content import HEAD_BYTES, opened
from tokenloom.nodes.io.read.faults import record_too_large
from tokenloom.nodes.io.read.text import TextFile
from tokenloom.nodes.io.storage.split_names import listed
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.reading import Reading

_RENAME = "Give it the suffix .json, or link to it by such a name."

_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")
_LIST_OF_MESSAGES = re.compile(rb'[^{]*\{[^{}\n]*"(role|from)": ?"')
"""Such a line is a record, even if the file has no other."""
_PREFACE = re.compile(rb"\s*+((?:[^\[{\s][^\r\n]*+\s*+)*+)")
_FENCE = re.compile(rb"^[ \t]*(```|~~~)|```\w*\s*$", re.MULTILINE)
_SEVERAL_LINES = re.compile(rb"\[\s*\{(?![^{}\n]*\"(role|from)\")|\{\s*\n")
_OPENS, _NESTS = re.compile(rb"\[|\{\s*\n"), re.compile(rb'":\s*[\[{]')
_LINE_AND_MORE = re.compile(rb"[^\r\n]*[}\]]\s*[\r\n]\s*[^\s,\]}]")


class _Start(NamedTuple):
    """What the start of a file says about the rest."""

    holds_lines: bool
    is_array_of_objects: bool
    is_one_value: bool
    """Whether it may be one value with records in it, for all that its start shows."""
    has_preface: bool
    """Whether other text comes before the first line that starts with a bracket."""
    is_fenced: bool


_one_of_a_kind = cache(_Start)
"""The garbage collector would walk one for each file."""


class JsonLines(LineFormat):
    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        file, text = split.file, TextFile(split.file, reading)
        start = file.learn(_start_of, text)
        if start.is_array_of_objects and not start.holds_lines:
            # It cannot be read as one: the file was cut into ranges, unseen, when the epoch was planned.
            return _refusal(file, "the file is one JSON array, not a record on each line", _RENAME, "json_array")
        if keys := keys_of_records(text):
            if split == (file, 0, file.size):
                return _one_value(file, reading)
            problem = f"the file is one JSON object with records under {listed(keys)}, not a record on each line"
            return _refusal(file, problem, _RENAME, "json_array")
        return _lines(split, text, start)


class JsonFile(LineFormat):
    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        if file.compression or not file.learn(_start_of, TextFile(file, reading)).holds_lines:
            return [Split(file, 0, file.size)]
        return super().cut(file, split_bytes, reading)

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        text = TextFile(split.file, reading)
        start = split.file.learn(_start_of, text)
        return _lines(split, text, start) if start.holds_lines else _one_value(split.file, reading)


def keys_of_records(text: TextFile) -> tuple[str, ...]:
    """Those under which the records lie, if the file is one such object."""
    start = text.file.learn(_start_of, text)
    if start.is_one_value and not start.holds_lines:
        with suppress(FileError):  # The reader of lines says where.
            layout = layout_of(text.file, text.reading)
            return layout.keys if any(span.is_nested for span in layout.spans or ()) else ()
    return ()


def _start_of(file: DataFile, text: TextFile) -> _Start:
    head = text.head
    is_array = _ARRAY_OF_OBJECTS.match(head) is not None and not _LIST_OF_MESSAGES.match(head)
    preface = _PREFACE.match(head)
    assert preface
    rest = head[preface.end() :].partition(b"\n```")[0]
    is_one_value = bool(_OPENS.match(rest) or _NESTS.search(rest)) and not _LINE_AND_MORE.match(rest)
    is_fenced = _FENCE.search(preface[1]) is not None
    if preface[1] and not is_fenced:
        # A broken first line may be followed by a last or a very long one.
        is_one_value = _SEVERAL_LINES.match(rest) is not None
    holds_lines = True
    # To be sure takes reading a whole line, so a .jsonl is believed unless its head gives cause for doubt.
    if file.format == "json" or is_array or is_one_value:
        with suppress(FileError):  # The reader of lines meets the same fault, and says where.
            holds_lines = _starts_with_lines(text)
    return _one_of_a_kind(holds_lines, is_array, is_one_value, bool(preface[1]), is_fenced)


def _starts_with_lines(text: TextFile) -> bool:
    """Whether the second line starts a value of its own, as it cannot inside one JSON value."""
    content = opened(text.chunks(text.first_byte, HEAD_BYTES))
    # An array is often one endless line.
    longest = 16 * MIB if text.head.startswith(b"[") else text.options.max_record_bytes
    first = b""
    while not first:
        if not (line := content.readline(longest)):
            return True
        first = line.strip()
    if not first.startswith((b"{", b"[")):
        return True
    if not line.endswith(b"\n"):
        return False
    second = next(filter(None, map(bytes.strip, iter(partial(content.readline, 4096), b""))), b"")
    if first.startswith(b"["):
        with suppress(ValueError, RecursionError):
            return bool(second) and json.loads(first.decode("latin-1")) is not None
        return False
    closed = first.endswith(b"}") and second[:1] not in (b"", b",", b"}", b"]")
    return closed or (second.startswith(b"{") and not first.endswith((b"[", b":", b",")))


def _lines(split: Split, text: TextFile, start: _Start) -> BaseNode[RawRecords]:
    """JSON as a chat model gives it is refused. Around JSON Lines, such text is a few bad records, to be skipped."""
    skips = getattr(text.options, "on_error", "raise") != "raise"
    if start.is_fenced and (start.is_one_value or not skips):
        problem, remedy = "the JSON is in a Markdown fence", "Remove the lines with ```, and any text around them."
    elif start.has_preface and start.is_one_value:
        problem, remedy = "other text comes before the JSON", "Remove all before its first bracket and after its last."
    else:
        return lines_in(split, text)
    return _refusal(split.file, problem, remedy, "broken_json")


def _refusal(file: DataFile, problem: str, remedy: str, kind: str) -> BaseNode[RawRecords]:
    def refuse(cursor: None) -> NoReturn:
        raise FileError(problem, remedy, kind=kind).at(file)

    return Blocks(refuse)


def _one_value(file: DataFile, reading: Reading) -> BaseNode[RawRecords]:
    file.unit, file.line_at = "record", None
    return Blocks(lambda cursor: in_blocks(file, _records(file, reading, cursor), reading.block_bytes))


def _records(file: DataFile, reading: Reading, cursor: list[int] | None) -> Iterator[Record]:
    text = JsonText(file, reading)
    after, number = cursor or (0, 0)
    limit = reading.options.max_record_bytes
    members: Iterator[tuple[bytes, bytes, int]]
    if (spans := layout_of(file, reading).spans if text.span.is_object else (text.span,)) is None:
        whole = text.whole()
        if b"\n{" in whole:  # If broken, it may be many lines of records, and must not be skipped as one.
            list(text.members(text.span))
        members = iter([] if after else [(b"", whole, 1)])
    else:
        reached = max((span.start for span in spans if span.start < after), default=0)
        members = chain(*[text.members(span, after) for span in spans if span.start >= reached])
    for key, value, after in members:
        number += 1
        record = _with_id(key, value) if key else value
        yield record_too_large(limit) if len(value) > limit else record, number, len(value), [after, number]


def _with_id(key: bytes, value: bytes) -> bytes:
    if value.startswith(b"["):
        return b'{"id":%b,"messages":%b}' % (key, value)
    if value.startswith(b"{"):
        return b'%b%b"id":%b}' % (value[:-1], b"," if value[1:-1].strip() else b"", key)
    return value
