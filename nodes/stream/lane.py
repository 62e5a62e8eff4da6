"""A lane: the choice of the source for each row, the steps that follow that mix, and the counters."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import Node, State, restore
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.stream.cursor import Cursor, Tally
from tokenloom.nodes.stream.turns import Turns
from tokenloom.nodes.stream.weights import Chooser
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.position import Given, LanePosition, marks_of, state_of
from tokenloom.schemas.rows import Row

Feed = Cursor | Turns
"""What a lane draws rows from. Several lanes may share one, and then draw in the order of the global rows."""
_CHOSEN_AT_ONCE = 256


class Mix(Node[Row]):
    """Draws each row from the feed that `chooser` names for it, or from the only one, and books it in `tallies`.

    The state keeps the cursors of sources that have left the mix, in case they return.
    """

    gives = Row

    def __init__(
        self, feeds: Sequence[Feed], chooser: Chooser | None, lane: LaneId, tallies: Mapping[str, Tally]
    ) -> None:
        super().__init__()
        self._feeds, self._chooser, self._lane, self.tallies = feeds, chooser, lane, tallies
        self.cursors = [cursor for feed in feeds for cursor in feed.cursors]
        self._turns = feeds[0] if isinstance(feeds[0], Turns) else None

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        at: LanePosition = initial_state["mix"] if initial_state else LanePosition()
        self._saved, self._row = at.cursors, at.row
        for cursor in self.cursors:
            cursor.go_to(at.cursors.get(cursor.name))
        self._chosen: deque[int] = deque()
        if self._turns:
            self._turns.load(at.turns)

    def get_state(self) -> State:
        cursors = {**self._saved, **{cursor.name: cursor.position() for cursor in self.cursors}}
        return {"mix": LanePosition(cursors, self._row, self._turns.state() if self._turns else {})}

    def next(self) -> Row:
        if self._chooser and not self._chosen:
            rows = np.arange(self._row, self._row + _CHOSEN_AT_ONCE) * self._lane.of + self._lane.number
            self._chosen.extend(self._chooser.sources_of(rows).tolist())
        row = self._feeds[self._chosen.popleft() if self._chooser else 0].draw(self.tallies)
        self._row += 1
        return row


class Lane:
    """`last` is the last of the steps, or else the mix. The counters outlast an epoch."""

    def __init__(self, last: BaseNode[Row], mix: Mix, policy: Policy) -> None:
        self.last, self.cursors, self._tallies, self.ledger = last, mix.cursors, mix.tallies, Ledger(policy)

    def go_to(self, at: LanePosition) -> None:
        restore(self.last, state_of((*at.marks, {"mix": at})) if at.has_begun else None)
        self.ledger.counts, self.tokens, self._saved_tallies = at.counts, at.tokens, at.tallies
        for name, tally in self._tallies.items():
            tally.load(at.tallies.get(name, Given()))

    def position(self) -> LanePosition:
        *marks, first = marks_of(self.last.state_dict())
        if not first or "mix" not in first:
            raise SchemaError('A step after the mix must keep the state of its source under the key "source".')
        mix: LanePosition = first["mix"]
        tallies = {**self._saved_tallies, **{name: tally.given() for name, tally in self._tallies.items()}}
        return LanePosition(mix.cursors, mix.row, mix.turns, tuple(marks), tallies, self.tokens, self.ledger.counts)

    def __iter__(self) -> "Lane":
        return self

    def __next__(self) -> Row:
        with self.ledger:
            row: Row = next(self.last)
        self.tokens += row.tokens
        return row
