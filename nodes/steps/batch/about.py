"""What a batch's `info` says of its rows. It is worked out for a whole run, and each step takes its part."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

from tokenloom.schemas.columns import MALFORMED, ORIGINS, Columns, Integers
from tokenloom.schemas.lazy import Lazy
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Row, Rows

TargetsIn = Callable[[Columns], Integers | None]
"""How many targets the batch will have in each row, if that is known."""


class About(NamedTuple):
    """The lists have an entry for each row. A filler has no tokens and no targets."""

    fillers: list[bool]
    tokens: list[int]
    targets: list[int] | None
    ids: list[Any]
    places: Callable[[slice], list[Origins]]
    fields: Callable[[int], Set[str]]
    """The names of a row's."""


def about_rows(rows: Rows, targets_in: TargetsIn | None) -> tuple[About, slice]:
    if rows.is_list:
        return _of_list(rows.data), slice(0, len(rows))
    whole, span = rows.within()
    return whole.once(_of_columns, targets_in), span


def _of_list(rows: list[Row]) -> About:
    tokens, origins = [0 if row.filler else row.tokens for row in rows], [row.origins for row in rows]
    ids = [_id_of(row.fields.get("id"), row.fields.get("extras")) for row in rows]
    return About([row.filler for row in rows], tokens, None, ids, origins.__getitem__, lambda n: rows[n].fields.keys())


def _of_columns(rows: Columns, targets_in: TargetsIn | None) -> About:
    is_real, targets, ids = rows.number("filler") == 0, None, rows.views("id")
    with suppress(*MALFORMED):
        if targets_in and (known := targets_in(rows)) is not None:
            targets = (known * is_real).tolist()
    if rows.has("extras"):
        ids = list(map(_id_of, ids, rows.views("extras")))
    holders, starts, stops = (column.tolist() for column in rows.spans(ORIGINS))
    others, names = rows.others(), frozenset(rows.names[1:])
    return About(
        (~is_real).tolist(),
        (rows.number("tokens") * is_real).tolist(),
        targets,
        ids,
        partial(_origins_in, holders, starts, stops),
        lambda n: names.union(others[n]) if others[n] else names,  # type: ignore[arg-type]
    )


def _id_of(own: Any, extras: list[dict[str, Any]] | None) -> Any:
    """A packed row gives the list of its documents' ids."""
    return own if extras is None else [document.get("id") for document in extras]


def _origins_in(holders: list[Origins], starts: list[int], stops: list[int], span: slice) -> list[Origins]:
    return list(map(getitem, holders[span], map(slice, starts[span], stops[span])))  # type: ignore[arg-type]


class RowOrigins(Lazy[list[Origins]], Sequence[Origins]):
    """Those of each of a step's rows. It keeps none of their tokens in memory."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Origins]:
        return iter(self.value)

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __eq__(self, other: object) -> bool:
        return self.value == list(other) if isinstance(other, RowOrigins | list) else NotImplemented
