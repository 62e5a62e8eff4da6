"""CSV and TSV, with a header and the usual quoting. Every value is a string."""

import csv
from collections.abc import Iterator
from itertools import chain

from torchdata.nodes import BaseNode

from tokenloom.nodes.formats.base import Format
from tokenloom.nodes.read.blocks import Blocks, Record, in_blocks
from tokenloom.nodes.read.faults import not_utf8, of_the_file
from tokenloom.nodes.read.numbered_lines import NumberedLines
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import ReadOptions

_QUOTING = "Put a value that holds a separator, a quote or a line break in quotes, and double its own quotes."


class Separated(Format):
    """The separator is the first of `separators` that the header holds."""

    def __init__(self, separators: str) -> None:
        self._separators = separators

    def stream(self, split: Split, reading: Reading) -> BaseNode[RawRecords]:
        file = split.file
        return Blocks(lambda cursor: in_blocks(file, self._records(file, reading.options, cursor), reading.block_bytes))

    def _records(self, file: DataFile, options: ReadOptions, cursor: list[int] | None) -> Iterator[Record]:
        # The module has one limit for the whole process, and by default it is shorter than a book.
        csv.field_size_limit(max(csv.field_size_limit(), options.max_record_bytes))
        lines = NumberedLines(file, options)
        header = next((line for line in lines if line.strip()), None)
        if header is None:
            return
        separator = next((mark for mark in self._separators if mark.encode() in header), self._separators[0])
        names = next(_rows(file, lines, separator, header))
        if isinstance(names, RecordError):
            raise of_the_file(names).at(file, lines.first_line)
        names = [name.strip() for name in names]
        if twice := [name for name in names if name and names.count(name) > 1]:
            problem = f'the header names the column "{twice[0]:.80}" twice'
            raise FileError(problem, "Rename one.", kind="broken_csv").at(file, lines.first_line)
        lines = NumberedLines(file, options, cursor) if cursor else lines
        for row in _rows(file, lines, separator):
            if separator == "\t" and isinstance(row, list) and _may_be_several(row):
                problem = "this is one row with a quoted value, or several rows whose quotes are plain text"
                raise FileError(problem, "Save the file as CSV or JSON Lines.", kind="broken_csv").at(
                    file, lines.first_line
                )
            if isinstance(row, RecordError) or any(map(str.strip, row)):
                yield _record(names, row), lines.first_line, lines.record_size, lines.cursor


def _may_be_several(row: list[str]) -> bool:
    """Many TSV files quote nothing. Two stray quotes in one would join the rows between them."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 < len(row) and all(line.count("\t") == len(row) - 1 for line in lines)


def _record(names: list[str], row: list[str] | RecordError) -> dict[str, str] | RecordError:
    if isinstance(row, RecordError):
        return row
    if len(row) != len(names):
        return RecordError(f"the row has {len(row)} values for {len(names)} columns", _QUOTING, kind="broken_csv")
    return dict(zip(names, row, strict=True))


def _rows(file: DataFile, lines: NumberedLines, separator: str, *taken: bytes) -> Iterator[list[str] | RecordError]:
    """The rows of some lines already taken, and then of the rest."""
    faults: list[RecordError] = []

    def decode(line: bytes) -> str:
        try:
            return line.decode()
        except UnicodeDecodeError as error:
            faults.append(not_utf8(error))
            return line.decode(errors="replace")

    reader = csv.reader(map(decode, chain(taken, lines)), delimiter=separator, strict=True)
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
