"""A place in one share of one source, and the tally of what it has given a lane."""

from collections.abc import Callable, Mapping
from functools import cached_property

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import restore
from tokenloom.nodes.stream.limit import EpochLimit
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.position import CursorPosition, Given, marks_of, state_of
from tokenloom.schemas.rows import Row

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


class Cursor:
    """Runs a source's chain for the lanes that draw on it. It reads nothing until a row is wanted, even to restore."""

    def __init__(
        self,
        name: str,
        share: int,
        make_chain: Callable[[int], BaseNode[Row]],
        window: int,
        epoch: int,
        limit: EpochLimit,
    ) -> None:
        self.name, self._share, self._make_chain, self._limit = name, share, make_chain, limit
        self._window = window
        self._fresh = CursorPosition(share, window, epoch, epoch)

    @property
    def cursors(self) -> list["Cursor"]:
        return [self]

    @cached_property
    def source(self) -> BaseNode[Row]:
        return self._make_chain(self._window)

    def go_to(self, at: CursorPosition | None) -> None:
        at = at or self._fresh
        self._saved, self._window, self.ended = at.marks, at.window, at.ended
        self.epoch, self.coming_epoch = at.epoch, at.coming_epoch
        self._running = False
        self._coming: Ahead[Row] | None = None
        self._position: CursorPosition | None = None
        vars(self).pop("source", None)

    def position(self) -> CursorPosition:
        if self._position is None:
            marks = marks_of(self.source.state_dict()) if self._running and self._coming is None else self._saved
            self._position = CursorPosition(self._share, self._window, self.epoch, self.coming_epoch, marks, self.ended)
        return self._position

    def _next(self) -> Row:
        if self.ended:
            raise StopIteration
        if not self._running:
            self.start()
        coming, self._coming, self._position = self._coming, None, None
        try:
            row: Row = next(self.source) if coming is None else coming.consume()
        except StopIteration:
            self._saved, self._running, self.ended = (), False, True
            raise
        self.epoch = self.coming_epoch = row.epoch
        return row

    def draw(self, tallies: Mapping[str, Tally]) -> Row:
        """The next row, booked to a lane."""
        tally = tallies[self.name]
        try:
            with tally:
                row = self._next()
        except StopIteration:
            tally.epochs = self.epoch + 1
            raise
        tally.note(row)
        if row.epoch >= self._limit.watched_from:
            self._limit.check(row.epoch, self.source)
        return row

    def reaches_a_new_epoch(self) -> bool:
        """Looks at the next row, which stays to be drawn."""
        if self._coming is not None:
            return False
        self.start()
        self._saved, self._position = marks_of(self.source.state_dict()), None
        self._coming = Ahead[Row]().attempt(next, self.source)
        if self._coming.error is not None or self._coming.item.epoch <= self.coming_epoch:
            return False
        self.coming_epoch = self._coming.item.epoch
        return True

    def start(self) -> None:
        if self._running:
            return
        try:
            restore(self.source, state_of(self._saved))
        except StateError as error:
            raise StateError(f"Source {self.name!r}: {error}") from None
        self._running = True
