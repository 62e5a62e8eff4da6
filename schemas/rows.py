"""A row, a block of rows, and one rank's rows of a step."""

from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import GetCoreSchemaHandler, InstanceOf, NonNegativeInt
from pydantic_core import core_schema

from tokenloom.schemas.arrays import joined
from tokenloom.schemas.columns import NUMBERS, ORIGINS, Columns, Integers, Ragged, Spans
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Item
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.position import Position


@dataclass(slots=True, init=False)
class Row(Item):
    """What will be one row of a batch. Its arrays may be views of a block, so they must not be changed."""

    fields: InstanceOf[dict[str, Any]]
    """Unpadded arrays and other values by name. "id", if present, goes to `batch.info.ids`."""
    origins: InstanceOf[Origins]
    tokens: NonNegativeInt = 0
    """How many tokens it adds to its source's count."""
    epoch: NonNegativeInt = 0
    offset: NonNegativeInt = 0
    """Where it starts in its first record, which tells apart the rows of one record."""
    filler: bool = False
    """Whether it only keeps the ranks in step, and so has no loss."""
    documents: NonNegativeInt = 0
    """How many documents the packer took for it, where a graph reports that."""

    def __init__(
        self,
        fields: dict[str, Any],
        origins: Sequence[Place],
        tokens: int = 0,
        epoch: int = 0,
        offset: int = 0,
        filler: bool = False,
        documents: int = 0,
    ) -> None:
        # The test spares every row a call.
        self.origins = origins if type(origins) is Origins else Origins.from_pairs(origins)
        self.fields, self.tokens, self.epoch = fields, tokens, epoch
        self.offset, self.filler, self.documents = offset, filler, documents

    def with_fields(self, fields: dict[str, Any]) -> "Row":
        return Row(fields, self.origins, self.tokens, self.epoch, self.offset, self.filler, self.documents)

    def as_filler(self) -> "Row":
        return replace(self, filler=True)


class Rows(UserList[Row]):
    """A block of rows, held as columns. It is also a list of Row, which is how a step that takes Row gets them.

    Once a Row has been taken from it, it stays a list of those objects, since the taker may change them.
    """

    def __init__(self, rows: "Iterable[Row] | Columns" = ()) -> None:
        self._held: Columns | list[Row] = rows if isinstance(rows, Columns) else list(rows)
        self._span: slice | None = None
        """Which lines of the columns it is, if not all."""

    @staticmethod
    def of(rows: Iterable[Row]) -> "Rows":
        """A Rows is returned as it is."""
        return rows if type(rows) is Rows else Rows(rows)

    def take(self, chosen: Sequence[int] | NDArray[Any]) -> "Rows":
        """Those with these numbers, or for which these flags are true."""
        chosen = np.asarray(chosen)
        if chosen.dtype == np.bool_ and chosen.shape != (len(self),):
            raise SchemaError(f"take needs a flag for each of the {len(self)} rows, but got the shape {chosen.shape}.")
        if chosen.dtype != np.bool_ and len(chosen) == len(self) > 2 and np.isin(chosen, (0, 1)).all():
            raise SchemaError("take got a 0 or 1 for each row. Pass flags as bool, or pick rows as [rows[i], ...].")
        numbers = np.arange(len(self))[chosen] if len(chosen) else np.empty(0, np.intp)
        if isinstance(self._held, list):
            return Rows(map(self._held.__getitem__, numbers.tolist()))
        return Rows(self.columns.take(numbers))

    def views(self, name: str) -> list[Any]:
        """Each row's value of a field, or None."""
        if isinstance(self._held, list):
            return [row.fields.get(name) for row in self._held]
        return self._held.views(name)[self._span or slice(None)]

    def column(self, name: str) -> Ragged:
        """All the rows' values of a field in one new array, and the offset at which each row's start."""
        return self.columns.ragged(name)

    def loss(self) -> NDArray[np.bool_]:
        """A flag for each value of `column("input_ids")`, which says whether it is a target."""
        return joined(self.columns.loss(), np.bool_)

    def with_column(self, name: str, values: NDArray[Any], offsets: Integers) -> "Rows":
        """These rows with that field added or replaced."""
        values, offsets = np.ascontiguousarray(values), np.asarray(offsets, np.int64)
        if values.ndim != 1:
            raise SchemaError(f"with_column needs all the values in one flat array, but got the shape {values.shape}.")
        falls = (np.diff(offsets.ravel()) < 0).any()
        if offsets.shape != (len(self) + 1,) or offsets[0] or offsets[-1] != len(values) or falls:
            wanted = f"{len(self) + 1} offsets that rise from 0 to {len(values)}, the number of values"
            raise SchemaError(f"with_column needs {wanted}, but got {offsets.size}: {offsets.ravel()[-3:]} at the end.")
        if name == "input_ids" and len(values) and values.dtype.kind not in "iu":
            raise SchemaError(f'"input_ids" should be whole numbers, but with_column got {values.dtype}.')
        return Rows(self.columns.with_column(name, Spans.of(values, offsets)))

    @property
    def columns(self) -> Columns:
        whole, span = self.within()
        return whole if self._span is None else whole.take(span)

    def within(self) -> tuple[Columns, slice]:
        """The table that these rows were cut from, and where they lie in it."""
        whole = _columns_of(self._held) if isinstance(self._held, list) else self._held
        return whole, self._span or slice(0, len(whole))

    @property
    def is_list(self) -> bool:
        return isinstance(self._held, list)

    @property
    def follows_others(self) -> bool:
        """In the table that it was cut from."""
        return bool(self._span and self._span.start)

    @property
    def data(self) -> list[Row]:
        if not isinstance(self._held, list):
            self.data = self._held.once(_rows_of)[self._span or slice(None)]
        return self._held  # type: ignore[return-value]

    @data.setter
    def data(self, rows: list[Row]) -> None:
        self._held, self._span = rows, None

    def __len__(self) -> int:
        return len(self._held) if self._span is None else int(self._span.stop - self._span.start)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.data)

    @overload  # type: ignore[override]
    def __getitem__(self, key: int) -> Row: ...
    @overload
    def __getitem__(self, key: slice) -> "Rows": ...
    def __getitem__(self, key: int | slice) -> "Row | Rows":
        return Rows(self.data[key]) if isinstance(key, slice) else self.data[key]

    def part(self, start: int, stop: int) -> "Rows":
        """A slice that makes no Row, for whoever is done with the whole. Its ends must lie within it."""
        part, first = object.__new__(Rows), self._span.start if self._span else 0
        if isinstance(self._held, list):
            part._held, part._span = self._held[start:stop], None
        else:
            part._held, part._span = self._held, slice(first + start, first + stop)
        return part

    def __copy__(self) -> "Rows":
        return self[:]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls._check, core_schema.is_instance_schema(cls))

    def _check(self) -> "Rows":
        if isinstance(self._held, list):
            if others := set(map(type, self._held)) - {Row}:
                raise ValueError(f"holds a {others.pop().__name__}, which is no Row")
        elif self.columns.numbers.min(initial=0) < 0:
            raise ValueError("has a negative count, offset or span")
        return self


def _columns_of(rows: list[Row]) -> Columns:
    numbers, holders = np.zeros((len(rows), len(NUMBERS) + 2), np.int64), np.empty((len(rows), 2), object)
    if rows:
        origins = list(map(attrgetter("origins"), rows))
        numbers[:, : len(NUMBERS)], numbers[:, -1] = list(map(attrgetter(*NUMBERS), rows)), list(map(len, origins))
        holders[:, 0], holders[:, 1] = np.fromiter(origins, object), list(map(attrgetter("fields"), rows))
    return Columns((ORIGINS,), numbers, holders)


def _rows_of(columns: Columns) -> list[Row]:
    fields = [dict(others) if others else {} for others in columns.others()]
    for name in columns.names[1:]:
        for own, view in zip(fields, columns.views(name), strict=True):
            if view is not None:
                own[name] = view.tolist() if name == "pieces" and isinstance(view, np.ndarray) else view
    tokens, epochs, offsets, fillers, documents = columns.numbers[:, : len(NUMBERS)].T.tolist()
    return list(map(Row, fields, columns.views(ORIGINS), tokens, epochs, offsets, map(bool, fillers), documents))


@dataclass(slots=True)
class RowBlock(Item):
    """A block of rows, from a node that makes rows of records without packing them."""

    rows: list[Row]
    epoch: NonNegativeInt = 0


@dataclass(slots=True, init=False)
class Step(Item):
    """One rank's rows of one global batch."""

    rows: InstanceOf[Rows]
    global_rows: InstanceOf[list[int]]
    """Each row's number in the stream, or -1 for a filler that has none."""
    number: NonNegativeInt
    epoch: NonNegativeInt
    after: InstanceOf[Position]
    """Where the stream stands once this step is consumed."""

    def __init__(self, rows: Sequence[Row], global_rows: list[int], number: int, epoch: int, after: Position) -> None:
        self.rows = rows if type(rows) is Rows else Rows(rows)
        self.global_rows, self.number, self.epoch, self.after = global_rows, number, epoch, after

    def with_rows(self, rows: Sequence[Row]) -> "Step":
        return Step(rows, self.global_rows, self.number, self.epoch, self.after)
