"""What a source has given a lane."""

from collections.abc import Callable

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.schemas.items import Row
from tokenloom.schemas.position import Given

TargetsIn = Callable[[Row], int | None]
"""How many targets the batch will have in a row, if that is known."""


class Tally(Ledger):
    """It runs over all epochs."""

    __slots__ = ("_targets_in", "documents", "epochs", "rows", "targets", "tokens")

    def __init__(self, policy: Policy, targets_in: TargetsIn | None = None) -> None:
        super().__init__(policy)
        self._targets_in = targets_in
        self.load(Given())

    def load(self, given: Given) -> None:
        self.rows, self.tokens, self.documents, targets, self.epochs, self.counts = given
        self.targets = targets if self.rows else 0

    def given(self) -> Given:
        return Given(self.rows, self.tokens, self.documents, self.targets, self.epochs, self.counts)

    def note(self, row: Row) -> None:
        self.rows += 1
        self.tokens += row.tokens
        self.documents += row.documents
        self.epochs = row.epoch
        if self.targets is not None:
            more = self._targets_in(row) if self._targets_in else None
            self.targets = None if more is None else self.targets + more
