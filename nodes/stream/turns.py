"""Taking rows from several sources by turns."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tokenloom.nodes.core.node import State
from tokenloom.nodes.stream.cursor import Cursor, Tally
from tokenloom.schemas.rows import Row

Rule = Literal["tokens", "union", "in_order"]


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
        self._active = [cursor for cursor in cursors if weights[cursor.name]]
        self._weights = {cursor.name: weights[cursor.name] for cursor in self._active}

    def load(self, state: Mapping[str, Any]) -> None:
        same = state.get("weights") == self._weights
        # A new mix starts level: no source makes up for the past.
        self._served = dict(state["served"]) if same else dict.fromkeys(self._weights, 0)
        self._first_epochs = state["first_epochs"] if same else {cursor.name: cursor.epoch for cursor in self._active}
        self._round: State = state["round"] if same and "round" in state else {"epoch": 0, "weights": self._weights}

    def state(self) -> State:
        served = dict(self._served)
        return {"weights": self._weights, "served": served, "first_epochs": self._first_epochs, "round": self._round}

    def draw(self, tallies: Mapping[str, Tally]) -> Row:
        while running := [cursor for cursor in self._active if not cursor.ended]:
            cursor = min(running, key=self._turn)
            if self._looks_ahead and cursor.reaches_a_new_epoch():
                self._tell_of_a_long_wait(cursor, tallies[cursor.name])
                continue
            if self._looks_ahead and (epoch := self._turn(cursor)[0]) > self._round["epoch"]:
                self._round = {"epoch": epoch, "weights": {name: max(1, n) for name, n in self._served.items()}}
                self._served = dict.fromkeys(self._weights, 0)
                continue
            try:
                row = cursor.draw(tallies)
            except StopIteration:
                continue
            self._served[cursor.name] += row.tokens or 1
            return row
        raise StopIteration

    def _turn(self, cursor: Cursor) -> tuple[int, float]:
        name = cursor.name
        epoch = 0 if self._rule == "tokens" else cursor.coming_epoch - self._first_epochs[name]
        return epoch, 0 if self._rule == "in_order" else self._served[name] / self._round["weights"][name]

    def _tell_of_a_long_wait(self, cursor: Cursor, tally: Tally) -> None:
        if cursor.coming_epoch > cursor.epoch + (self._served[cursor.name] > 0):
            tally.policy.tell(
                f"wait of {cursor.name}",
                f"Source {cursor.name!r} does not fill a row in one epoch, so its row waits until the union is in "
                f"epoch {cursor.coming_epoch + 1}. List its files with another source's, or give it repeats.",
            )
