"""A place in one share of one source, from which rows come in blocks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.node import Node, State, restore
from tokenloom.nodes.core.row_blocks import Taken, blocks_of, failure
from tokenloom.nodes.steps.batch.about import TargetsIn
from tokenloom.nodes.stream.limit import EpochLimit
from tokenloom.nodes.stream.lots import Lots
from tokenloom.nodes.stream.tallies import EPOCH, Note, Place, figures_of
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.lazy import always
from tokenloom.schemas.position import CursorPosition, LanePosition, marks_of, state_of
from tokenloom.schemas.rows import Row


class Block(NamedTuple):
    """What a feed gives."""

    rows: Columns
    figures: Integers
    """A line for each row, as `figures_of` gives it."""
    notes: Sequence[Note]
    place_after: Callable[[int], Place]
    """Where the feed stands after one or more of the rows, or after the error. It keeps no row in memory."""
    error: BaseException | None = None
    """What comes in place of the next row: StopIteration at the end. There are no rows then, and no further block."""


class Cursor:
    """Runs a source's chain for the lanes that draw on it. It reads nothing until a row is wanted, even to restore."""

    def __init__(
        self,
        name: str,
        number: int,
        fresh: CursorPosition,
        make_chain: Callable[[int], BaseNode[Row]],
        limit: EpochLimit,
        targets_in: TargetsIn | None = None,
    ) -> None:
        """`number` is its source's in the mix."""
        self.name, self.number, self._fresh, self._make_chain = name, number, fresh, make_chain
        self._limit, self._targets_in, self.began_at = limit, targets_in, fresh

    @property
    def cursors(self) -> list["Cursor"]:
        return [self]

    @cached_property
    def source(self) -> BaseNode[Row]:
        return self._make_chain(self.began_at.window)

    def go_to(self, lane: LanePosition) -> Place:
        self.began_at = lane.cursors.get(self.name) or self._fresh
        self._epoch = self.began_at.epoch
        self._blocks: Iterator[Taken] | None = None
        self._failure: Taken | None = None
        vars(self).pop("source", None)
        return Place({self.name: self.began_at}, {})

    def start(self) -> None:
        if self._blocks is None:
            try:
                restore(self.source, state_of(self.began_at.marks))
            except StateError as error:
                raise StateError(f"Source {self.name!r}: {error}") from None
            self._blocks = self.source.blocks() if isinstance(self.source, Lots) else blocks_of(self.source)

    def pass_over(self, most: int) -> int:
        """As many of its next rows as need not be made, up to `most`. The next block starts after those."""
        if self._blocks is None or self._failure or not isinstance(self.source, Node):
            return 0
        if rows := self.source.can_pass(most):
            self.source.pass_over(rows)
        return rows

    def next_block(self) -> Block:
        taken = self._take()
        figures = figures_of(taken.rows, self.number, self._targets_in)
        epochs = figures[:, EPOCH]
        allowed, error = self._limit.allowed(epochs, taken.state_after)
        if error:
            self._failure = failure(error)
            if not allowed:
                return self.next_block()
            taken, figures, epochs = (
                taken._replace(rows=taken.rows.take(slice(allowed))),
                figures[:allowed],
                epochs[:allowed],
            )
        notes = [Note(row, self.number, counts) for row, counts in taken.counts.items() if row < max(1, allowed)]
        if taken.error is None:
            self._epoch = int(epochs[-1])
            place = partial(_place_in_block, self.name, self.began_at, epochs, taken.state_after)
            return Block(taken.rows, figures, notes, place)
        end = Place({self.name: CursorPosition(*self.began_at[:2], self._epoch, self._epoch, (), True)}, {})
        notes.append(Note(0, self.number, {}, self._epoch + 1))
        return Block(taken.rows, figures, notes, partial(always, end), taken.error)

    def _take(self) -> Taken:
        if self._blocks is None and not self._failure:
            error = StopIteration() if self.began_at.ended else Ahead[None]().attempt(self.start).error
            self._failure = None if error is None else failure(error)
        return self._failure or next(self._blocks or iter(()))


def _place_in_block(
    name: str, start: CursorPosition, epochs: Integers, state_after: Callable[[int], State], rows: int
) -> Place:
    epoch = int(epochs[rows - 1])
    return Place({name: CursorPosition(start.share, start.window, epoch, epoch, marks_of(state_after(rows)))}, {})
