"""CSV and TSV, with a header and the usual quoting. Every value is a string."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.formats.base import Format
from tokenloom.nodes.io.read.blocks import Record
from tokenloom.nodes.io.read.content import HEAD_BYTES
from tokenloom.nodes.io.read.faults import of_the_file
from tokenloom.nodes.io.read.lines import LONG_RECORD, NumberedLines
from tokenloom.nodes.io.read.text import TextFile, decode
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.reading import Reading

_QUOTING = "Put a value that holds a separator, a quote or a line break in quotes, and double its own quotes."

_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"\w])"?[,;\t]*', re.IGNORECASE)
_MOST_TITLE_LINES = 10
_USUAL_COLUMNS = ("text", "messages", "conversations", "prompt", "instruction", "question", "chosen")
"""They tell a header from a title where the graph does not say what it needs."""

_MOST_COLUMNS = 100_000


class _Dialect(NamedTuple):
    separator: str
    spaced: bool
    """Whether a space follows each separator."""


class _Header(NamedTuple):
    names: tuple[str, ...]
    dialect: _Dialect
    titles: int
    """How many lines above it hold a title."""
    end: tuple[int, ...]
    """The cursor after it."""


class Separated(Format):
    """The separator is the first of `separators` that the header holds."""

    def __init__(self, *suffixes: str, separators: str) -> None:
        super().__init__(*suffixes)
        self._separators = separators

    def records(self, file: DataFile, reading: Reading, cursor: list[int] | None) -> Iterator[Record]:
        # The module has one limit for the whole process, and by default it is shorter than a book.
        csv.field_size_limit(max(csv.field_size_limit(), reading.options.max_record_bytes))
        text = TextFile(file, reading)
        # The needed fields tell the header from a title.
        if (header := file.learn(self._header_of, text, reading.fields, reading.optional)) is None:
            return
        if cursor is None:
            count("dropped/title_line", header.titles, f"It is above the header of {file.url}.")
        names, dialect, lines = header.names, header.dialect, NumberedLines(text, cursor or header.end)
        for row in _rows(file, lines, dialect):
            if dialect.separator == "\t" and isinstance(row, list) and _may_be_several(row):
                problem = "this is one row with a quoted value, or several rows whose quotes are plain text"
                raise FileError(problem, "Save the file as CSV or JSON Lines.", kind="broken_csv").at(
                    file, lines.first_line
                )
            if isinstance(row, RecordError) or any(map(str.strip, row)):
                yield _record(names, row), lines.first_line, lines.record_size, lines.cursor

    def _header_of(self, file: DataFile, text: TextFile) -> _Header | None:
        """None for a file of blank lines."""
        separators = file.separator or self._separators
        above, titles, declared = _above_header(text.head, separators, text.reading)
        lines = NumberedLines(text, stop=HEAD_BYTES)
        if (first := next(islice((line for line in lines if line.strip()), above, None), None)) is None:
            return None
        shown = first.decode(errors="replace")
        separator = declared or _separator_in(shown, separators)
        dialect = _Dialect(separator, 0 < shown.count(separator) == shown.count(f"{separator} "))
        names = _as_needed(_names(file, lines, dialect, first), text.reading)
        return _Header(tuple(names), dialect, titles, tuple(lines.cursor))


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


def _record(names: tuple[str, ...], row: list[str] | RecordError) -> dict[str, str] | RecordError:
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
    width = _RowWidth(*dialect)

    def text_of(line: bytes) -> str:
        try:
            text = decode(line)
        except RecordError as error:
            faults.append(error)
            text = line.decode(errors="replace")  # Its quotes still tell where the row ends.
        if lines.record_size > LONG_RECORD:
            # Lines above a header count toward its size.
            goes_on = line is not taken[0] if taken else lines.line - lines.first_line > 1
            if width.is_too_wide(lines.first_line, text, goes_on):
                fault = RecordError(f"the row has more than {_MOST_COLUMNS:,} values", _QUOTING, kind="broken_csv")
                if goes_on or text.count('"') % 2:  # Its end is not known.
                    raise of_the_file(fault).at(file, lines.first_line)
                faults.append(fault)
                return "\n"
        return text

    reader = csv.reader(
        map(text_of, chain(taken, _quickly(lines))),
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


def _separator_in(line: str, separators: str) -> str:
    return next((mark for mark in separators if mark in line), separators[0])


def _above_header(head: bytes, separators: str, reading: Reading) -> tuple[int, int, str | None]:
    """How many lines that are not blank, how many of those are titles, and the separator that `sep=` declares."""
    lines = [line.decode(errors="replace") for line in head.splitlines() if line.strip()]
    declared = _DECLARED_SEPARATOR.fullmatch(lines[0]) if lines else None
    separator, first = (declared[1], 1) if declared else (None, 0)
    if lines and lines[0].startswith("```"):
        raise FileError("the table is in a Markdown fence", "Remove the lines with ```.", kind="broken_csv")
    needed = [name for name in reading.fields or () if name not in reading.optional]
    below = lines[first : first + _MOST_TITLE_LINES + 1]
    for number, line in enumerate(below):
        mark = separator or _separator_in(line, separators)
        names = _cells(line, mark)
        if found := [name for name in needed or _USUAL_COLUMNS if name.casefold() in names]:
            above = [_cells(title, mark) for title in below[:number]]
            # Otherwise the first line may be a header of other names, and this one a row that holds the word.
            if not any(any(cells[1:]) for cells in above) and (needed or names[1:]):
                return first + number, sum(map(any, above)), separator
            if needed:
                problem = f'the first line has no column "{found[0]}" (found: {below[0]:.200}), but a later one has'
                remedy = "If that is the header, remove the title above it. If not, name the column, as by text_field."
                raise FileError(problem, remedy, kind="broken_csv")
            break
    return first, 0, separator


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _as_needed(names: list[str], reading: Reading) -> list[str]:
    """Gives a needed field's name to the one column that differs from it only in letter case."""
    renamed = {}
    for field in set(reading.fields or ()).difference(names):
        alike = [name for name in names if name.casefold() == field.casefold()]
        if len(alike) == 1 and alike[0] not in (reading.fields or ()):
            renamed[alike[0]] = field
    return [renamed.get(name, name) for name in names]


class _RowWidth:
    """Finds a row of countless values before the csv module makes an object of each."""

    def __init__(self, separator: str, spaced: bool) -> None:
        self._separator, mark = separator, re.escape(separator)
        quoted = f'{" *+" if spaced else ""}"(?:[^"]++|"")*+"?+'
        self._value = re.compile(f"(?:{quoted})?+[^{mark}]*+(?:({mark})|\\Z)")
        self._row = self._separators = self._values = 0

    def is_too_wide(self, row: int, text: str, starts_in_quotes: bool) -> bool:
        """With this further text of that row. Quotes are followed only once there are enough separators."""
        if row != self._row:
            self._row, self._separators, self._values = row, 0, 0
        self._separators += text.count(self._separator)
        if self._separators >= _MOST_COLUMNS:
            values = self._value.finditer('"' + text if starts_in_quotes else text)
            self._values += sum(value[1] is not None for value in islice(values, _MOST_COLUMNS))
        return self._values >= _MOST_COLUMNS
