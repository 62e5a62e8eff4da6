"""Refusing a row of countless values before the csv module makes an object of each."""

import re
from itertools import islice

MOST_COLUMNS = 100_000


class RowWidth:
    """Follows the lines of long rows."""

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
        if self._separators >= MOST_COLUMNS:
            values = self._value.finditer('"' + text if starts_in_quotes else text)
            self._values += sum(value[1] is not None for value in islice(values, MOST_COLUMNS))
        return self._values >= MOST_COLUMNS
