"""The header of a CSV or TSV file as people save it: below a title or a `sep=` line, in capitals, with spaces."""

import csv
import re
from typing import NamedTuple

from tokenloom.nodes.io.read.content import BOM
from tokenloom.nodes.io.storage.reading import Reading
from tokenloom.schemas.errors import FileError

_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"\w])"?[,;\t]*', re.IGNORECASE)
_MOST_TITLE_LINES = 10
_USUAL_COLUMNS = ("text", "messages", "conversations", "prompt", "instruction", "question", "chosen")
"""They tell a header from a title where the graph does not say what it needs."""


class Preamble(NamedTuple):
    """What comes before the header. Blank lines are not counted."""

    lines: int
    titles: int
    separator: str | None


def separator_in(line: str, separators: str) -> str:
    return next((mark for mark in separators if mark in line), separators[0])


def preamble_of(head: bytes, separators: str, reading: Reading) -> Preamble:
    lines = [line.decode(errors="replace") for line in head.removeprefix(BOM).splitlines() if line.strip()]
    declared = _DECLARED_SEPARATOR.fullmatch(lines[0]) if lines else None
    separator, first = (declared[1], 1) if declared else (None, 0)
    if lines and lines[0].startswith("```"):
        raise FileError("the table is in a Markdown fence", "Remove the lines with ```.", kind="broken_csv")
    needed = [name for name in reading.fields or () if name not in reading.optional]
    below = lines[first : first + _MOST_TITLE_LINES + 1]
    for number, line in enumerate(below):
        mark = separator or separator_in(line, separators)
        names = _cells(line, mark)
        if found := [name for name in needed or _USUAL_COLUMNS if name.casefold() in names]:
            above = [_cells(title, mark) for title in below[:number]]
            # Otherwise the first line may be a header of other names, and this one a row that holds the word.
            if not any(any(cells[1:]) for cells in above) and (needed or names[1:]):
                return Preamble(first + number, sum(map(any, above)), separator)
            if needed:
                problem = f'the first line has no column "{found[0]}" (found: {below[0]:.200}), but a later one has'
                remedy = "If that is the header, remove the title above it. If not, name the column, as by text_field."
                raise FileError(problem, remedy, kind="broken_csv")
            break
    return Preamble(first, 0, separator)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def is_spaced(header: str, separator: str) -> bool:
    """Whether a space follows each separator, as it then does in the rows."""
    return 0 < header.count(separator) == header.count(f"{separator} ")


def as_needed(names: list[str], reading: Reading) -> list[str]:
    """Gives a needed field's name to the one column that differs from it only in letter case."""
    renamed = {}
    for field in set(reading.fields or ()).difference(names):
        alike = [name for name in names if name.casefold() == field.casefold()]
        if len(alike) == 1 and alike[0] not in (reading.fields or ()):
            renamed[alike[0]] = field
    return [renamed.get(name, name) for name in names]
