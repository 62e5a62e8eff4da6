"""Taking rows from several sources by turns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tokenloom.nodes.core.ledger import tell
from tokenloom.nodes.core.node import State
from tokenloom.nodes.stream.cursor import Block, Cursor
from tokenloom.nodes.stream.tallies import EPOCH, SOURCE, TOKENS, Note, Place
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.lazy import always
from tokenloom.schemas.position import LanePosition
from tokenloom.schemas.rows import Rows

Rule = Literal["tokens", "union", "in_order"]
GROWN = "grown"
"""Among a lane's turns, it says that a source has gained files since they were saved."""


class _Mark(NamedTuple):
    """Where a cursor stands: after so many rows of a block."""

    place_after: Callable[[int], Place]
    rows: int
    coming_epoch: int


class _Hand:
    """A cursor, with the block that its next rows are in."""

    def __init__(self, cursor: Cursor, place: Place) -> None:
        self.cursor, self.name, at = cursor, cursor.name, cursor.began_at
        self.epoch, self.ended = at.epoch, at.ended
        self.mark = _Mark(partial(always, place), 0, at.coming_epoch)
        self.block: Block | None = None
        self.used = 0

    def filled(self) -> Block:
        if self.block is None or (self.used == len(self.block.figures) and self.block.error is None):
            self.block, self.used = self.cursor.next_block(), 0
        return self.block

    def tokens_at_hand(self, least: int) -> Integers:
        """Of the rows up to its next epoch, which may change its turn."""
        if self.block is None:
            return np.empty(0, np.int64)
        figures = self.block.figures[self.used :]
        later = np.flatnonzero(figures[:, EPOCH] != self.mark.coming_epoch)
        return np.maximum(1, figures[: max(least, later[0]) if len(later) else None, TOKENS])


class Turns:
    """By one of three rules.

    "tokens": the source furthest behind its share of tokens goes next.
    "union": the same, but a source that has finished an epoch waits for the others. Its weights are mere estimates.
    "in_order": each source's epoch in turn.

    With `looks_ahead`, the first row that reaches into a source's next epoch waits too. Each epoch then starts level,
    with what the sources gave in the one before as their weights.
    """

    def __init__(self, cursors: Sequence[Cursor], weights: Mapping[str, float], rule: Rule, looks_ahead: bool) -> None:
        self.cursors, self._rule, self._looks_ahead = cursors, rule, looks_ahead
        self._weights = {cursor.name: weights[cursor.name] for cursor in cursors if weights[cursor.name]}

    def go_to(self, lane: LanePosition) -> Place:
        self._hands, state = [_Hand(cursor, cursor.go_to(lane)) for cursor in self.cursors], lane.turns
        same = state.get("weights") == self._weights
        # A new mix starts level: no source makes up for the past.
        self._served = dict(state["served"]) if same else dict.fromkeys(self._weights, 0)
        epochs = {hand.name: hand.epoch for hand in self._hands if hand.name in self._weights}
        self._first_epochs = state["first_epochs"] if same else epochs
        self._round: State = state["round"] if same and "round" in state else {"epoch": 0, "weights": self._weights}
        if state.get(GROWN) and self._rule == "union":
            self._first_epochs = epochs | state.get("first_epochs", {})
            self._share_out_the_rest(state.get("round", self._round)["epoch"])
        return self._places({})(0)

    def _share_out_the_rest(self, epoch: int) -> None:
        """What is left of each source decides their turns up to the end of this epoch."""
        left = {}
        for cursor in (cursor for cursor in self.cursors if cursor.name in self._weights):
            done = cursor.began_at.epochs - self._first_epochs[cursor.name] - epoch
            left[cursor.name] = max(1, self._weights[cursor.name] * min(1, 1 - done))
        self._served, self._round = dict.fromkeys(self._weights, 0), {"epoch": epoch, "weights": left, "partial": True}

    def pass_over(self, most: int) -> int:
        """Whose turn it is depends on every row."""
        return 0

    def next_block(self) -> Block:
        notes: list[Note] = []
        while running := [hand for hand in self._hands if hand.name in self._weights and not hand.ended]:
            hand = min(running, key=self._turn)
            block, epoch = hand.filled(), self._turn(hand)[0]
            coming = 0 if block.error else int(block.figures[hand.used, EPOCH])
            if self._looks_ahead and coming > hand.mark.coming_epoch:
                hand.mark = hand.mark._replace(coming_epoch=coming)
                self._tell_of_a_long_wait(hand)
            elif self._looks_ahead and epoch > self._round["epoch"]:
                measured = {name: max(1, tokens) for name, tokens in self._served.items()}
                self._round = {"epoch": epoch, "weights": self._weights if "partial" in self._round else measured}
                self._served = dict.fromkeys(self._weights, 0)
            elif block.error is None:
                level = [hand] if coming != hand.mark.coming_epoch else running
                return self._merged([one for one in level if self._turn(one)[0] == epoch], hand, notes)
            elif isinstance(block.error, StopIteration):
                notes += block.notes
                hand.ended, hand.mark = True, _Mark(block.place_after, 0, hand.mark.coming_epoch)
            else:
                return block
        return Block(Rows().columns, np.empty((0, SOURCE + 1), np.int64), notes, self._places({}), StopIteration())

    def _merged(self, hands: list[_Hand], first: _Hand, notes: list[Note]) -> Block:
        """The rows in the order of their turns, up to the first turn for which no row is at hand."""
        sums = [offsets_of(hand.tokens_at_hand(hand is first)) for hand in hands]
        if first.block and first.block.figures[first.used, EPOCH] != first.mark.coming_epoch:
            sums = [sums[0][:2]]
        turns = [
            (self._served[hand.name] + own) / self._round["weights"][hand.name] * (self._rule != "in_order")
            for hand, own in zip(hands, sums, strict=True)
        ]
        starts = offsets_of(list(map(len, turns)))
        slots = np.empty(starts[-1], np.int64)
        slots[np.concatenate(turns).argsort(kind="stable")] = np.arange(len(slots))
        size = slots[starts[1:] - 1].min()
        moves, parts, figures = dict[str, _Move](), [], []
        for number in np.flatnonzero(slots[starts[:-1]] < size).tolist():
            hand, own = hands[number], slots[starts[number] : starts[number + 1]]
            own, block, used = own[own < size], hand.filled(), hand.used
            parts.append(block.rows.take(slice(used, used + len(own))))
            figures.append(block.figures[used : used + len(own)])
            notes += [
                note._replace(row=int(own[note.row - used])) for note in block.notes if 0 <= note.row - used < len(own)
            ]
            moves[hand.name] = _Move(own, sums[number], block.place_after, used, int(figures[-1][0, EPOCH]))
        places = self._places(moves)
        for hand in (hand for hand in hands if hand.name in moves):
            move = moves[hand.name]
            hand.used, hand.epoch = hand.used + len(move.slots), move.epoch
            hand.mark = _Mark(move.place_after, hand.used, move.epoch)
            self._served[hand.name] += int(move.tokens[len(move.slots)])
        order = np.concatenate([move.slots for move in moves.values()]).argsort()
        return Block(Columns.join(parts).take(order), np.concatenate(figures)[order], notes, places)

    def _places(self, moves: Mapping[str, "_Move"]) -> Callable[[int], Place]:
        state = {"weights": self._weights, "served": dict(self._served), "first_epochs": self._first_epochs}
        marks = {hand.name: hand.mark for hand in self._hands}
        return partial(_place_after, state | {"round": self._round}, marks, moves)

    def _turn(self, hand: _Hand) -> tuple[int, float]:
        name = hand.name
        epoch = 0 if self._rule == "tokens" else hand.mark.coming_epoch - self._first_epochs[name]
        return epoch, 0 if self._rule == "in_order" else self._served[name] / self._round["weights"][name]

    def _tell_of_a_long_wait(self, hand: _Hand) -> None:
        if hand.mark.coming_epoch > hand.epoch + (self._served[hand.name] > 0):
            tell(
                f"wait of {hand.name}",
                f"Source {hand.name!r} does not fill a row in one epoch, so its row waits until the union is in "
                f"epoch {hand.mark.coming_epoch + 1}. List its files with another source's, or give it repeats.",
            )


class _Move(NamedTuple):
    """One source's part of a merged block."""

    slots: Integers
    """Where its rows are in that block."""
    tokens: Integers
    """A running sum over them."""
    place_after: Callable[[int], Place]
    before: int
    """How many rows of its own block came before them."""
    epoch: int


def _place_after(state: State, marks: Mapping[str, _Mark], moves: Mapping[str, _Move], rows: int) -> Place:
    served, marks = dict(state["served"]), dict(marks)
    for name, move in moves.items():
        if own := int(move.slots.searchsorted(rows)):
            served[name] += int(move.tokens[own])
            marks[name] = _Mark(move.place_after, move.before + own, move.epoch)
    cursors = {
        name: place_after(own).cursors[name]._replace(coming_epoch=coming)
        for name, (place_after, own, coming) in marks.items()
    }
    return Place(cursors, state | {"served": served})
