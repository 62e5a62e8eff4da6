"""Many rows as a table. It holds no token, only where each row's lie, so to choose or join rows copies none."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import getitem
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
ORIGINS = " origins"
"""The name of the first column, which is no field."""


class Ragged(NamedTuple):
    """Row i has `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Integers


class Spans(NamedTuple):
    """Row i has `holder[starts[i]:stops[i]]`. Rows may overlap, and leave gaps."""

    holder: Any
    starts: Integers
    stops: Integers

    @staticmethod
    def of(holder: Any, offsets: Integers) -> "Spans":
        return Spans(holder, offsets[:-1], offsets[1:])


class Columns:
    """A line of `numbers` has the NUMBERS, and then a start and a stop for each of `names`.

    A line of `holders` has what each of those spans lies in, or None, and last a dict of other fields, or None.
    It never changes, so all that is worked out from it is kept.
    """

    __slots__ = ("_known", "holders", "names", "numbers")

    def __init__(self, names: tuple[str, ...], numbers: Integers, holders: NDArray[np.object_]) -> None:
        self.names, self.numbers, self.holders = names, numbers, holders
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
        line = np.empty(len(columns) + 1, object)
        for place, spans in enumerate(columns):
            at = len(NUMBERS) + 2 * place
            line[place], table[:, at], table[:, at + 1] = spans
        holders = line[None].repeat(count, axis=0)
        if others is not None:
            holders[:, -1] = np.fromiter(others, object, count)
        return Columns((ORIGINS, *fields), table, holders)

    @staticmethod
    def join(parts: Sequence["Columns"]) -> "Columns":
        names = tuple(dict.fromkeys(name for names in dict.fromkeys(part.names for part in parts) for name in names))
        parts = [part if part.names == names else part.with_names(names) for part in parts]
        numbers, holders = [part.numbers for part in parts], [part.holders for part in parts]
        return Columns(names, np.concatenate(numbers), np.concatenate(holders))

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, chosen: slice | NDArray[Any]) -> "Columns":
        return Columns(self.names, self.numbers[chosen], self.holders[chosen])

    def with_names(self, names: tuple[str, ...]) -> "Columns":
        """A copy with those columns. No row has a value in a new one."""
        numbers = np.zeros((len(self), len(NUMBERS) + 2 * len(names)), np.int64)
        other = Columns(names, numbers, np.empty((len(self), len(names) + 1), object))
        numbers[:, : len(NUMBERS)], other.holders[:, -1] = self.numbers[:, : len(NUMBERS)], self.holders[:, -1]
        for name in set(names) & set(self.names):
            for theirs, ours in zip(other.spans(name), self.spans(name), strict=True):
                theirs[:] = ours
        return other

    def with_column(self, name: str, spans: Spans) -> "Columns":
        other = self.with_names(tuple(dict.fromkeys((*self.names, name))))
        holders, starts, stops = other.spans(name)
        holders.fill(spans.holder)
        starts[:], stops[:] = spans.starts, spans.stops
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
        return name in self.names and type(None) not in set(map(type, self.spans(name).holder.tolist()))

    def views(self, name: str) -> list[Any]:
        """Each row's value of a field, or None."""
        return self.once(Columns._views, name)

    def _views(self, name: str) -> list[Any]:
        others = self.others()
        if name not in self.names:
            return [(fields or {}).get(name) for fields in others] if any(others) else [None] * len(others)
        holders, starts, stops = (column.tolist() for column in self.spans(name))
        spans = map(slice, starts, stops)
        if self.is_column(name):
            return list(map(getitem, holders, spans))
        rows = zip(holders, spans, others, strict=True)
        return [(fields or {}).get(name) if holder is None else holder[span] for holder, span, fields in rows]

    def has(self, name: str) -> bool:
        """Whether any row has that field."""
        if name in self.names:
            return bool(set(map(type, self.spans(name).holder.tolist())) - {type(None)}) or self._in_others(name)
        return self._in_others(name)

    def _in_others(self, name: str) -> bool:
        return any(name in fields for fields in filter(None, self.others()))

    def lengths(self, name: str) -> Integers:
        """Of a field that every row must have."""
        if self.is_column(name):
            _, starts, stops = self.spans(name)
            return stops - starts
        try:
            return np.fromiter(map(len, self.views(name)), np.int64, len(self))
        except TypeError:
            raise SchemaError(f'A row has no array "{name}".') from None

    def ragged(self, name: str, dtype: type | None = None) -> Ragged:
        offsets = offsets_of(self.lengths(name))
        return Ragged(joined(list(map(np.asarray, self.views(name))), dtype), offsets)

    def loss(self, ids: str = "input_ids", name: str = "loss") -> list[NDArray[np.bool_]]:
        """Each row's flags for those ids. They are all true in a row that has none."""
        return self.once(Columns._loss, ids, name)

    def _loss(self, ids: str, name: str) -> list[NDArray[np.bool_]]:
        lengths, flags = self.lengths(ids).tolist(), self.views(name)
        if not self.is_column(name):
            true = np.ones(max(lengths, default=0), np.bool_)
            flags = [true[:length] if own is None else own for own, length in zip(flags, lengths, strict=True)]
        if list(map(len, flags)) != lengths:
            found, length = next(pair for pair in zip(map(len, flags), lengths, strict=True) if pair[0] != pair[1])
            raise SchemaError(f"A row has {found} loss flags for {length} ids. A step must change both alike.")
        # A step of the user's may have written them as numbers.
        return list(map(np.asarray, flags, [np.bool_] * len(flags)))
