"""A lane's chain, with the counters that go with it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import Stage, State
from tokenloom.nodes.stream.cursor import Cursor
from tokenloom.schemas.items import Row

FRESH_LANE: State = {"chain": None, "tallies": {}, "counts": {}}


class LaneRows(Stage[Row, Row]):
    """The counters stand beside the chain's state, so that they outlast an epoch and read the same for any chain."""

    takes = gives = Row

    def __init__(self, source: BaseNode[Row], cursors: Sequence[Cursor], policy: Policy) -> None:
        super().__init__(source)
        self.cursors, self.ledger = cursors, Ledger(policy)

    def reset(self, initial_state: State | None = None) -> None:
        state = initial_state or FRESH_LANE
        with self.ledger:
            super().reset(state["chain"])
        # Set last, since restoring a window reads and counts again.
        self.ledger.counts, self._saved_tallies = state["counts"], state["tallies"]
        for cursor in self.cursors:
            cursor.tally.load(self._saved_tallies.get(cursor.name, {}))

    def get_state(self) -> State:
        tallies = {**self._saved_tallies, **{cursor.name: cursor.tally.state() for cursor in self.cursors}}
        return {"chain": self.source.state_dict(), "tallies": tallies, "counts": self.ledger.counts}

    def next(self) -> Row:
        with self.ledger:
            return self.pull()


def total_counts(lanes: Iterable[State]) -> Counter[str]:
    """All the counters of some lanes' states, their sources' included."""
    total: Counter[str] = Counter()
    for lane in lanes:
        for holder in (lane, *lane["tallies"].values()):
            total.update(holder["counts"])
    return total
