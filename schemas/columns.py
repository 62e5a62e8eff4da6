"""Many rows as a table. It holds no token, only where each row's lie, so to choose or join rows copies none."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from itertools import chain, repeat
from operator import attrgetter, getitem, is_not
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.schemas.arrays import joined
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.items import offsets_of

T = TypeVar("T")
Integers = NDArray[np.int64]

NUMBERS = ("tokens", "epoch", "offset", "filler", "documents")
"""As a Row has them."""
MALFORMED = SchemaError, TypeError, ValueError
"""What work on a table raises for a row that a step has made wrongly. Only the batch with that row may raise it."""
ORIGINS = " origins"
"""The name of the first column, which is no field."""


class Ragged(NamedTuple):
    """Row i has `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Integers


class Spans(NamedTuple):
    """Row i has `holder[starts[i]:stops[i]]`. Rows may overlap. An array of objects is a holder for each row."""

    holder: Any
    starts: Integers
    stops: Integers

    @staticmethod
    def of(holder: Any, offsets: Integers) -> "Spans":
        return Spans(holder, offsets[:-1], offsets[1:])


class Columns:
    """A line of `numbers` has the NUMBERS, and then a start and a stop for each of `names`.

    A line of `holders` has what each of those spans lies in, and last a dict of the row's other fields, or None. In the
    columns named in `gaps` a holder may be None. It never changes, so what is worked out from it is kept.
    """

    __slots__ = ("_known", "gaps", "holders", "names", "numbers")

    def __init__(
        self, names: tuple[str, ...], numbers: Integers, holders: NDArray[np.object_], gaps: Set[str] = frozenset()
    ) -> None:
        self.names, self.numbers, self.holders, self.gaps = names, numbers, holders, gaps
        self._known: dict[Hashable, Any] = {}

    @staticmethod
    def of(
        origins: Spans,
        fields: Mapping[str, Spans],
        others: Sequence[dict[str, Any]] | None = None,
        **numbers: Integers | int,
    ) -> "Columns":
        count, columns = len(origins.starts), [origins, *fields.values()]
        table = np.zeros((count, len(NUMBERS) + 2 * len(columns)), np.int64)
        for name, values in numbers.items():
            table[:, NUMBERS.index(name)] = values
        holders = np.empty((count, len(columns) + 1), object)
        for place, (holder, starts, stops) in enumerate(columns):
            at = len(NUMBERS) + 2 * place
            table[:, at], table[:, at + 1] = starts, stops
            if not isinstance(holder, np.ndarray):
                holders[:, place].fill(holder)
            elif holder.dtype == object:
                holders[:, place] = holder
            else:
                holders[:, place].fill(np.ascontiguousarray(holder))
        if others is not None:
            holders[:, -1] = np.fromiter(others, object, count)
        return Columns((ORIGINS, *fields), table, holders)

    @staticmethod
    def join(parts: Sequence["Columns"]) -> "Columns":
        if len(parts) == 1:
            return parts[0]
        names = tuple(dict.fromkeys(chain.from_iterable(dict.fromkeys(part.names for part in parts))))
        parts = [part if part.names == names else part.with_names(names) for part in parts]
        numbers, holders, gaps = zip(*map(attrgetter("numbers", "holders", "gaps"), parts), strict=True)
        return Columns(names, np.concatenate(numbers), np.concatenate(holders), frozenset().union(*gaps))

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, chosen: slice | NDArray[Any]) -> "Columns":
        return Columns(self.names, self.numbers[chosen], self.holders[chosen], self.gaps)

    def with_names(self, names: tuple[str, ...]) -> "Columns":
        """A copy with those columns, which include its own."""
        numbers = np.zeros((len(self), len(NUMBERS) + 2 * len(names)), np.int64)
        holders = np.empty((len(self), len(names) + 1), object)
        numbers[:, : len(NUMBERS)], holders[:, -1] = self.numbers[:, : len(NUMBERS)], self.holders[:, -1]
        other = Columns(names, numbers, holders, self.gaps | (set(names) - set(self.names)))
        for name in self.names:
            for theirs, ours in zip(other.spans(name), self.spans(name), strict=True):
                theirs[:] = ours
        return other

    def with_column(self, name: str, spans: Spans) -> "Columns":
        other = self.with_names(tuple(dict.fromkeys((*self.names, name))))
        holders, starts, stops = other.spans(name)
        holders.fill(spans.holder)
        starts[:], stops[:], other.gaps = spans.starts, spans.stops, other.gaps - {name}
        return other

    def once(self, work_out: Callable[..., T], *arguments: Hashable) -> T:
        """`work_out(self, *arguments)`. Steps that are cut from one table share the work in this way."""
        key = work_out, arguments
        if key not in self._known:
            self._known[key] = work_out(self, *arguments)
        result: T = self._known[key]
        return result

    def number(self, name: str) -> Integers:
        return self.numbers[:, NUMBERS.index(name)]

    def spans(self, name: str) -> Spans:
        """With a holder for each row."""
        place = self.names.index(name)
        at = len(NUMBERS) + 2 * place
        return Spans(self.holders[:, place], self.numbers[:, at], self.numbers[:, at + 1])

    def others(self) -> list[dict[str, Any] | None]:
        others: list[dict[str, Any] | None] = self.holders[:, -1].tolist()
        return others

    def is_column(self, name: str) -> bool:
        """Whether every row has that field as a span."""
        return name in self.names and name not in self.gaps

    def has(self, name: str) -> bool:
        """Whether any row has that field."""
        if self.is_column(name) or name in self.once(_other_names):
            return True
        return name in self.names and any(map(is_not, self.spans(name).holder, repeat(None)))

    def views(self, name: str) -> list[Any]:
        """Each row's value of a field, or None."""
        return self.once(_views, name)

    def lengths(self, name: str) -> Integers:
        """Of a field that every row must have."""
        if self.is_column(name):
            _, starts, stops = self.spans(name)
            return stops - starts
        try:
            return np.fromiter(map(len, self.views(name)), np.int64, len(self))
        except TypeError:
            fields = sorted({*self.names[1:], *self.once(_other_names)})
            raise SchemaError(f'A row has no array "{name}". The rows have the fields {fields}.') from None

    def ragged(self, name: str, dtype: type | None = None) -> Ragged:
        offsets, views = offsets_of(self.lengths(name)), self.views(name)
        values = joined(views if self.is_column(name) else list(map(np.asarray, views)), dtype)
        if len(values) != offsets[-1]:
            raise SchemaError(f'"{name}" is not flat, so it makes no column. Take each row\'s with views("{name}").')
        return Ragged(values, offsets)

    def loss(self, ids: str = "input_ids", name: str = "loss") -> list[NDArray[np.bool_]]:
        """Each row's flags for those ids. They are all true in a row that has none."""
        return self.once(_loss, ids, name)


def _other_names(columns: Columns) -> set[str]:
    return set().union(*filter(None, columns.others()))


def _views(columns: Columns, name: str) -> list[Any]:
    others: list[Any] = [None] * len(columns)
    if not columns.is_column(name) and name in columns.once(_other_names):
        others = [fields.get(name) if fields else None for fields in columns.others()]
    if name not in columns.names:
        return others
    holders, starts, stops = (column.tolist() for column in columns.spans(name))
    if columns.is_column(name):
        return list(map(getitem, holders, map(slice, starts, stops)))
    rows = zip(holders, map(slice, starts, stops), others, strict=True)
    return [other if holder is None else holder[span] for holder, span, other in rows]


def _loss(columns: Columns, ids: str, name: str) -> list[NDArray[np.bool_]]:
    lengths, flags = columns.lengths(ids).tolist(), columns.views(name)
    if not columns.is_column(name):
        true = np.ones(max(lengths, default=0), np.bool_)
        flags = [true[:length] if own is None else own for own, length in zip(flags, lengths, strict=True)]
    if list(map(len, flags)) != lengths:
        found, length = next(pair for pair in zip(map(len, flags), lengths, strict=True) if pair[0] != pair[1])
        raise SchemaError(f"A row has {found} loss flags for {length} ids. A step must change both alike.")
    flags = list(map(np.asarray, flags))
    if set(map(attrgetter("dtype"), flags)) <= {np.dtype(np.bool_)}:
        return flags
    # A step of the user's may have written them as numbers.
    if others := np.setdiff1d(np.concatenate(flags), (0, 1)).tolist():
        problem = f'A row has {others[0]} among its "{name}" flags, which should be true or false.'
        raise SchemaError(f"{problem} For labels, write `labels != -100`. Weights need a Collate of your own.")
    return list(map(np.asarray, flags, repeat(np.bool_)))
