"""Plain text, of which a line, a paragraph or the whole file is a record."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Stage
from tokenloom.nodes.io.formats.lines import LineFormat
from tokenloom.nodes.io.read.blocks import BlockAndCursor, Blocks, Record, in_blocks, without_faults
from tokenloom.nodes.io.read.lines import LONG_RECORD, NumberedLines
from tokenloom.nodes.io.read.text import TextFile, decode
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import Packed, RawRecords
from tokenloom.schemas.reading import Reading

_BLANK_LINE = re.compile(rb"\n[ \t\r\f\v]*+\n")


class Text(LineFormat):
    def cut(self, file: DataFile, split_bytes: int, reading: Reading) -> list[Split]:
        by_line = reading.options.text_unit == "line"
        return super().cut(file, split_bytes, reading) if by_line else [Split(file, 0, file.size)]

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        if reading.options.text_unit == "line":
            return _DecodeLines(super().stream(split, reading))
        return Blocks(partial(_blocks, split.file, reading))


class _DecodeLines(Stage[RawRecords, RawRecords]):
    takes = gives = RawRecords

    def next(self) -> RawRecords:
        while True:
            lines = self.pull()
            data = lines.values.data if isinstance(lines.values, Packed) else b"".join(lines.values)
            try:
                texts = decode(data).split("\n")[: len(lines.sizes)]
                values: list[Any] = [{"text": text} for text in map(str.rstrip, texts, repeat("\r"))]
            except RecordError:
                values = [_record(line.rstrip(b"\r\n")) for line in lines.values]
            if (block := without_faults(RawRecords(values, lines.origins, lines.sizes))).values:
                return self.checked(block)


def _record(data: bytes) -> dict[str, str] | RecordError:
    try:
        return {"text": decode(data).replace("\r\n", "\n")}
    except RecordError as error:
        return error


def _blocks(file: DataFile, reading: Reading, cursor: list[int] | None) -> Iterator[BlockAndCursor]:
    lines = NumberedLines(TextFile(file, reading), cursor)
    records = _paragraphs(lines) if reading.options.text_unit == "paragraph" else _whole(lines)
    return in_blocks(file, records, reading.block_bytes)


def _whole(lines: NumberedLines) -> Iterator[Record]:
    data = bytearray()
    for line in lines:
        data += line + lines.buffered(lambda held: -1)
    if data and not data.isspace():
        yield _record(bytes(data)), 1, len(data), lines.cursor


def _blank_line_in(lines: bytes) -> int:
    found = _BLANK_LINE.search(b"\n" + lines)
    return found.start() if found else -1


def _paragraphs(lines: NumberedLines) -> Iterator[Record]:
    data = bytearray()
    while True:
        line = next(lines, None)
        if line and not line.isspace():
            data += line
            if len(data) > LONG_RECORD:
                data += lines.buffered(_blank_line_in)
            continue
        if data:
            yield _record(bytes(data).rstrip(b"\r\n")), lines.first_line, len(data), lines.cursor
        if line is None:
            return
        data.clear()
        lines.start_record()
