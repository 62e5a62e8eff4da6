"""The rows of a source that has gained files during its run.

The files that joined at one time are a *lot*. Each keeps an order of its own, so none is disturbed by a later one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.row_blocks import Taken, blocks_of, failure
from tokenloom.nodes.core.window import epochs_done
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.position import CUT_AT, Counts, CursorPosition, marks_of, state_of, summed
from tokenloom.schemas.rows import Row


class _Place(NamedTuple):
    """Of one lot, in the epoch under way."""

    weight: float
    """An estimate of the tokens that it had left when `served` was 0."""
    joined: int = 0
    """The epoch from which it counts its own. Lanes may stand in different ones, and must still divide it alike."""
    served: int = 0
    ended: bool = False
    state: State | None = None

    def part_done(self, epoch: int) -> float:
        return 1 if self.ended else min(1, max(0, (epochs_done(self.state) or 0) - (epoch - self.joined)))


def _written(epoch: int, places: Sequence[_Place], sizes: Sequence[float]) -> State:
    """The first lot's state is where a source without lots has its own."""
    done = sum(size * place.part_done(epoch) for place, size in zip(places, sizes, strict=True)) / sum(sizes)
    lots = [list(places[0]._replace(state=None)), *map(list, places[1:])]
    return {"epoch": epoch, "lots": lots, "done": round(epoch + done, 9), "source": places[0].state}


def _places_in(state: State) -> list[_Place]:
    first, *later = (_Place(*one) for one in state["lots"])
    places = [first._replace(state=state["source"]), *later]
    cut_at = {CUT_AT: state[CUT_AT]} if CUT_AT in state else {}
    return [place._replace(state=place.state and cut_at | place.state) for place in places]


def joined_by_a_lot(cursor: CursorPosition, sizes: Sequence[float]) -> CursorPosition:
    """`sizes` has the tokens of each lot, with the new one last."""
    epoch, state = cursor.epoch, state_of(cursor.marks)
    if state is None and not cursor.ended:
        return cursor
    if state is None:
        places = [_Place(1, ended=True)] * (len(sizes) - 1)
    elif len(sizes) == 2:
        places = [_Place(1, state=state)]
    else:
        epoch, places = state["epoch"], _places_in(state)
    places = [
        place._replace(weight=max(1, size * (1 - place.part_done(epoch))), served=0)
        for place, size in zip([*places, _Place(1, epoch)], sizes, strict=True)
    ]
    return cursor._replace(marks=marks_of(_written(epoch, places, sizes)), coming_epoch=cursor.epoch, ended=False)


@dataclass
class _Hand:
    """A lot, with the block that its next rows are in."""

    place: _Place
    blocks: Iterator[Taken]
    block: Taken | None = None
    used: int = 0

    def tokens_at_hand(self, epoch: int) -> Integers:
        """Of the rows up to its next epoch."""
        if self.block is None or self.place.ended:
            return np.empty(0, np.int64)
        rows = self.block.rows
        later = np.flatnonzero(rows.number("epoch")[self.used :] > epoch)
        return np.maximum(1, rows.number("tokens")[self.used :][: later[0] if len(later) else None])


class _Move(NamedTuple):
    """One lot's part of a merged block."""

    slots: Integers
    tokens: Integers
    """A running sum over those rows."""
    state_after: Callable[[int], State]
    before: int


class Lots(Node[Row]):
    """Each epoch holds every lot once. They take turns by their tokens, so that they end together.

    `source` gives the first lot's rows, of one epoch or of all. `later(number, epoch, order)` gives one epoch of
    another, in the order of its own epoch of that number. Rows are taken with `blocks`.
    """

    gives = Row

    def __init__(
        self,
        source: BaseNode[Row],
        later: Callable[[int, int, int], BaseNode[Row]],
        sizes: Callable[[], Sequence[float]],
        epoch: int,
        in_turns: bool,
    ) -> None:
        super().__init__()
        self.source, self._later, self._find_sizes, self._first_epoch = source, later, sizes, epoch
        self._in_turns = in_turns

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._sizes = self._find_sizes()
        self._epoch: int = initial_state["epoch"] if initial_state else self._first_epoch
        places = _places_in(initial_state) if initial_state else list(map(_Place, self._sizes))
        self._hands = [self._opened(number, place) for number, place in enumerate(places)]

    def blocks(self) -> Iterator[Taken]:
        counts: Counts = {}
        while True:
            for hand in self._hands:
                if hand.place.ended or (hand.block and hand.used < len(hand.block.rows)):
                    continue
                hand.block = None  # Its memory is freed before the next is made.
                hand.block, hand.used = next(hand.blocks), 0
                if error := hand.block.error:
                    counts = summed(counts, hand.block.counts.get(0, {}))
                    if not isinstance(error, StopIteration):
                        yield failure(error, counts)
                        return
                    hand.place = hand.place._replace(ended=True, state=None)
            if merged := self._merged(counts):
                yield merged
                counts, merged = {}, None
            elif self._hands[0].place.ended:
                yield failure(StopIteration(), counts)
                return
            else:
                self._begin_next_epoch()

    def _opened(self, number: int, place: _Place) -> _Hand:
        if place.ended:
            return _Hand(place, iter(()))
        chain = self._later(number, self._epoch, self._epoch - place.joined) if number else self.source
        chain.reset(place.state)
        return _Hand(place, blocks_of(chain))

    def _begin_next_epoch(self) -> None:
        self._epoch += 1
        first = self._hands[0]
        first.place = first.place._replace(weight=self._sizes[0], served=0)
        for number, hand in enumerate(self._hands[1:], 1):
            self._hands[number] = self._opened(number, _Place(self._sizes[number], hand.place.joined))

    def _merged(self, counts: Counts) -> Taken | None:
        """The rows in the order of their turns, until a lot has none at hand. `counts` go with the first."""
        tokens = {number: hand.tokens_at_hand(self._epoch) for number, hand in enumerate(self._hands)}
        sums = {number: offsets_of(own) for number, own in tokens.items() if len(own)}
        if not sums:
            return None
        places = [hand.place for hand in self._hands]
        turns = [(places[n].served + (own[:-1] + own[1:]) / 2) / places[n].weight for n, own in sums.items()]
        starts = offsets_of(list(map(len, turns)))
        slots = (np.concatenate(turns) * self._in_turns).argsort(kind="stable").argsort()
        size, moves, parts, noted = slots[starts[1:] - 1].min() + 1, dict[int, _Move](), [], {0: counts}
        for number, own in zip(sums, np.split(slots, starts[1:-1]), strict=True):
            hand, own = self._hands[number], own[own < size]
            if len(own) and (block := hand.block):
                moves[number] = move = _Move(own, sums[number], block.state_after, hand.used)
                parts.append(block.rows.take(slice(hand.used, hand.used + len(own))))
                for row, more in block.counts.items():
                    if 0 <= row - hand.used < len(own):
                        slot = own.item(row - hand.used)
                        noted[slot] = summed(noted.get(slot, {}), more)
                hand.place, hand.used = _after(hand.place, move, size), hand.used + len(own)
        rows = Columns.join(parts).take(np.concatenate([move.slots for move in moves.values()]).argsort())
        state_after = partial(_state_after, self._epoch, places, self._sizes, moves)
        return Taken(rows, state_after, {row: own for row, own in noted.items() if own})


def _after(place: _Place, move: _Move | None, rows: Any) -> _Place:
    if move is None or not (own := int(move.slots.searchsorted(rows))):
        return place
    return place._replace(served=place.served + move.tokens.item(own), state=move.state_after(move.before + own))


def _state_after(epoch: int, places: list[_Place], sizes: Sequence[float], moves: dict[int, _Move], rows: int) -> State:
    return _written(epoch, [_after(place, moves.get(number), rows) for number, place in enumerate(places)], sizes)
