"""Choosing which source gives a lane's next row."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal

from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.sources.shares import Lane
from tokenloom.nodes.stream.cursor import Cursor
from tokenloom.schemas.items import Row

Rule = Literal["rows", "tokens", "union", "in_order"]
_GOLDEN = 0x9E3779B97F4A7C15


class Mix(Node[Row]):
    """Mixes by one of four rules.

    "rows": weights are shares of rows. Multiples of the golden ratio spread each source evenly over the global rows.
    "tokens": the source furthest behind its share of tokens goes next.
    "union": the same, but a source that has finished an epoch waits for the others. Its weights are mere estimates.
    "in_order": each source's epoch in turn.

    The state keeps the cursors of sources that have left the mix, in case they return.
    """

    gives = Row

    def __init__(self, cursors: Sequence[Cursor], weights: Mapping[str, float], rule: Rule, lane: Lane) -> None:
        super().__init__()
        self.cursors, self._rule, self._lane = cursors, rule, lane
        self._active = [cursor for cursor in cursors if weights[cursor.name]]
        self._weights = {cursor.name: weights[cursor.name] for cursor in self._active}
        total = sum(self._weights.values())
        self._edges = [int(edge / total * 2**64) for edge in accumulate(self._weights.values())][:-1]

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        state = initial_state or {}
        self._saved: State = state.get("cursors", {})
        for cursor in self.cursors:
            cursor.reset(self._saved.get(cursor.name))
        self._row: int = state.get("row", 0)
        same = state.get("weights") == self._weights
        # A new mix starts level: no source makes up for the past.
        self._served = dict(state["served"]) if same else dict.fromkeys(self._weights, 0)
        self._first_epochs = state["first_epochs"] if same else {cursor.name: cursor.epoch for cursor in self._active}

    def get_state(self) -> State:
        return {
            "cursors": {**self._saved, **{cursor.name: cursor.get_state() for cursor in self.cursors}},
            "row": self._row,
            "weights": self._weights,
            "served": dict(self._served),
            "first_epochs": self._first_epochs,
        }

    def next(self) -> Row:
        if not self._edges:
            row = self._active[0].next()
        elif self._rule == "rows":
            global_row = self._row * self._lane.of + self._lane.number
            row = self._active[bisect_right(self._edges, (global_row + 1) * _GOLDEN % 2**64)].next()
        else:
            row = self._from_neediest()
        self._row += 1
        return row

    def _from_neediest(self) -> Row:
        while running := [cursor for cursor in self._active if not cursor.ended]:
            cursor = min(running, key=self._turn)
            try:
                row = cursor.next()
            except StopIteration:
                continue
            self._served[cursor.name] += row.tokens or 1
            return row
        raise StopIteration

    def _turn(self, cursor: Cursor) -> tuple[int, float]:
        name = cursor.name
        epoch = 0 if self._rule == "tokens" else cursor.epoch - self._first_epochs[name]
        return epoch, 0 if self._rule == "in_order" else self._served[name] / self._weights[name]
