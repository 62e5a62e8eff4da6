"""Taking rows from a chain a block at a time, whether its last node makes them so or one by one."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.core.node import State, inherits
from tokenloom.nodes.core.window import Window
from tokenloom.schemas.columns import Columns
from tokenloom.schemas.lazy import always
from tokenloom.schemas.position import Counts
from tokenloom.schemas.rows import Row, Rows

_MOST_SINGLE_ROWS, _MOST_TOKENS = 32, 1 << 16


class Taken(NamedTuple):
    rows: Columns
    state_after: Callable[[int], State]
    """The chain's, after one or more of them. It keeps no row in memory."""
    counts: Mapping[int, Counts]
    """By the row whose making caused them."""
    error: BaseException | None = None
    """What comes in place of the next row: StopIteration at the end. There are no rows then."""


def blocks_of(chain: BaseNode[Row]) -> Iterator[Taken]:
    """The last has an error. The chain must have been reset."""
    if isinstance(chain, Window) and inherits(chain, Window, "next", "get_state", "part_in"):
        return _whole_windows(chain)
    return _one_by_one(chain)


def _whole_windows(chain: Window[object, Row]) -> Iterator[Taken]:
    while (ahead := Ahead[Any]().attempt(chain.rest)).error is None:
        rows, state_after = ahead.item
        yield Taken(Rows.of(rows).columns, state_after, {0: ahead.ledger.counts} if ahead.ledger.counts else {})
    yield failure(ahead.error, ahead.ledger.counts)


def _one_by_one(chain: BaseNode[Row]) -> Iterator[Taken]:
    """The adapter for every node that gives single rows."""

    def fill(ledger: Ledger, rows: list[Row], states: list[State], counts: dict[int, Counts]) -> None:
        tokens = 0
        while len(rows) < _MOST_SINGLE_ROWS and tokens < _MOST_TOKENS:
            row = next(chain)
            states.append(chain.state_dict())
            if ledger.counts:
                counts[len(rows)], ledger.counts = ledger.counts, {}
            rows.append(row)
            tokens += row.tokens

    while True:
        ahead, rows, states, counts = Ahead[None](), list[Row](), list[State]([{}]), dict[int, Counts]()
        ahead.attempt(fill, ahead.ledger, rows, states, counts)
        if rows:
            yield Taken(Rows(rows).columns, states.__getitem__, counts)
        if ahead.error is not None:
            yield failure(ahead.error, ahead.ledger.counts)
            return


def failure(error: BaseException, counts: Counts | None = None) -> Taken:
    return Taken(Rows().columns, partial(always, {}), {0: counts} if counts else {}, error)
