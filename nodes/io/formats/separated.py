"""CSV and TSV, with a header and the usual quoting. Every value is a string."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.formats.base import Format
from tokenloom.nodes.io.formats.separated_header import Preamble, as_needed, is_spaced, preamble_of, separator_in
from tokenloom.nodes.io.formats.separated_width import MOST_COLUMNS, RowWidth
from tokenloom.nodes.io.read.blocks import Blocks, Record, in_blocks
from tokenloom.nodes.io.read.faults import not_utf8, of_the_file
from tokenloom.nodes.io.read.numbered_lines import LONG_RECORD, NumberedLines
from tokenloom.nodes.io.read.text_start import head_of
from tokenloom.nodes.io.storage.reading import Reading
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords

_QUOTING = "Put a value that holds a separator, a quote or a line break in quotes, and double its own quotes."


class _Dialect(NamedTuple):
    separator: str
    spaced: bool


class Separated(Format):
    """The separator is the first of `separators` that the header holds."""

    def __init__(self, separators: str) -> None:
        self._separators = separators

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        file = split.file
        return Blocks(lambda cursor: in_blocks(file, self._records(file, reading, cursor), reading.block_bytes))

    def _records(self, file: DataFile, reading: Reading, cursor: list[int] | None) -> Iterator[Record]:
        options = reading.options
        # The module has one limit for the whole process, and by default it is shorter than a book.
        csv.field_size_limit(max(csv.field_size_limit(), options.max_record_bytes))
        separators = file.meta.get("separator", self._separators)
        preamble = preamble_of(head_of(file, options), separators, reading)
        if cursor is None:
            count("dropped/title_line", preamble.titles, f"It is above the header of {file.url}.")
        lines = NumberedLines(file, options)
        header = next(islice((line for line in lines if line.strip()), preamble.lines, None), None)
        if header is None:
            return
        dialect = _dialect(header.decode(errors="replace"), preamble, separators)
        names = as_needed(_names(file, lines, dialect, header), reading)
        lines = NumberedLines(file, options, cursor) if cursor else lines
        for row in _rows(file, lines, dialect):
            if dialect.separator == "\t" and isinstance(row, list) and _may_be_several(row):
                problem = "this is one row with a quoted value, or several rows whose quotes are plain text"
                raise FileError(problem, "Save the file as CSV or JSON Lines.", kind="broken_csv").at(
                    file, lines.first_line
                )
            if isinstance(row, RecordError) or any(map(str.strip, row)):
                yield _record(names, row), lines.first_line, lines.record_size, lines.cursor


def _dialect(header: str, preamble: Preamble, separators: str) -> _Dialect:
    separator = preamble.separator or separator_in(header, separators)
    return _Dialect(separator, is_spaced(header, separator))


def _names(file: DataFile, lines: NumberedLines, dialect: _Dialect, header: bytes) -> list[str]:
    row = next(_rows(file, lines, dialect, header))
    if isinstance(row, RecordError):
        raise of_the_file(row).at(file, lines.first_line)
    names = [name.strip() for name in row]
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        problem = f'the header names the column "{twice[0]:.80}" twice'
        raise FileError(problem, "Rename one.", kind="broken_csv").at(file, lines.first_line)
    return names


def _may_be_several(row: list[str]) -> bool:
    """Many TSV files quote nothing. Two stray quotes in one would join the rows between them."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 < len(row) and all(line.count("\t") == len(row) - 1 for line in lines)


def _record(names: list[str], row: list[str] | RecordError) -> dict[str, str] | RecordError:
    if isinstance(row, RecordError):
        return row
    if len(row) != len(names):
        remedy = (
            f"{_QUOTING} If the first line is a title and not the header, remove it." if len(names) == 1 else _QUOTING
        )
        return RecordError(f"the row has {len(row)} values for {len(names)} columns", remedy, kind="broken_csv")
    return dict(zip(names, row, strict=True))


def _quickly(lines: NumberedLines) -> Iterator[bytes]:
    """Within a long quoted value the lines come as one, and only once a quote follows that may end it."""
    for line in lines:
        # A record goes on to a second line only inside quotes.
        if lines.record_size > LONG_RECORD and lines.line - lines.first_line > 1:
            inside = bytearray()
            while _lone_quote_in(line) < 0:
                inside += line + lines.buffered(_lone_quote_in)
                if not (line := next(lines, b"")):
                    return
            line = bytes(inside) + line
        yield line


def _lone_quote_in(lines: bytes) -> int:
    return lines.replace(b'""', b"..").find(b'"')


def _rows(file: DataFile, lines: NumberedLines, dialect: _Dialect, *taken: bytes) -> Iterator[list[str] | RecordError]:
    """The rows of some lines already taken, and then of the rest."""
    faults: list[RecordError] = []
    width = RowWidth(*dialect)

    def decode(line: bytes) -> str:
        try:
            text = line.decode()
        except UnicodeDecodeError as error:
            faults.append(not_utf8(error))
            text = line.decode(errors="replace")
        if lines.record_size > LONG_RECORD:
            # Lines above a header count toward its size.
            goes_on = line is not taken[0] if taken else lines.line - lines.first_line > 1
            if width.is_too_wide(lines.first_line, text, goes_on):
                fault = RecordError(f"the row has more than {MOST_COLUMNS:,} values", _QUOTING, kind="broken_csv")
                if goes_on or text.count('"') % 2:  # Its end is not known.
                    raise of_the_file(fault).at(file, lines.first_line)
                faults.append(fault)
                return "\n"
        return text

    reader = csv.reader(
        map(decode, chain(taken, _quickly(lines))),
        delimiter=dialect.separator,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    while True:
        if not taken:
            lines.start_record()
        try:
            row = next(reader, None)
        except csv.Error as error:
            problem = f"the row's quotes or line ends are broken ({error})"
            if lines.line - lines.first_line > 1:  # An open quote has swallowed lines that may be rows.
                raise FileError(problem, _QUOTING, kind="broken_csv").at(file, lines.first_line) from None
            faults.append(RecordError(problem, _QUOTING, kind="broken_csv"))
            row = []
        if row is None:
            return
        yield faults[0] if faults else row
        faults.clear()
