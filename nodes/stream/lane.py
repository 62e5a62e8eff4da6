"""A lane: its mix, the steps that follow the mix, and its counters."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import restore
from tokenloom.nodes.stream.mix import Mix
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.items import Row
from tokenloom.schemas.position import Given, LanePosition, marks_of, state_of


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
