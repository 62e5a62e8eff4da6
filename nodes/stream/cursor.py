"""One lane's place in one source."""

from collections.abc import Callable
from functools import cached_property

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import Node, State
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.items import Row


class Tally(Ledger):
    """What a source has given a lane, over all epochs."""

    __slots__ = ("epochs", "rows", "tokens")

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.load({})

    def load(self, state: State) -> None:
        self.rows: int = state.get("rows", 0)
        self.tokens: int = state.get("tokens", 0)
        self.epochs: int = state.get("epochs", 0)
        self.counts = state.get("counts", {})

    def state(self) -> State:
        return {"rows": self.rows, "tokens": self.tokens, "epochs": self.epochs, "counts": self.counts}


class Cursor(Node[Row]):
    """Runs a source's chain and tallies its rows. It reads nothing until a row is wanted, even to restore.

    It keeps the shuffle window that it began with, so that its order survives a change in the number of sources.
    """

    gives = Row

    def __init__(
        self, name: str, make_chain: Callable[[int], BaseNode[Row]], window: int, epoch: int, policy: Policy
    ) -> None:
        super().__init__()
        self.name, self.tally = name, Tally(policy)
        self._make_chain = make_chain
        self._window = window
        self._fresh: State = {"chain": None, "window": window, "epoch": epoch, "ended": False}

    @cached_property
    def source(self) -> BaseNode[Row]:
        return self._make_chain(self._window)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        state = initial_state or self._fresh
        self._saved, self._window, self.epoch, self.ended = (state[k] for k in ("chain", "window", "epoch", "ended"))
        self._running = False
        vars(self).pop("source", None)

    def get_state(self) -> State:
        chain = self.source.state_dict() if self._running else self._saved
        return {"chain": chain, "window": self._window, "epoch": self.epoch, "ended": self.ended}

    def next(self) -> Row:
        if self.ended:
            raise StopIteration
        if not self._running:
            self.start()
        tally = self.tally
        try:
            with tally:
                row: Row = next(self.source)
        except StopIteration:
            self._saved, self._running, self.ended = None, False, True
            tally.epochs = self.epoch + 1
            raise
        tally.rows += 1
        tally.tokens += row.tokens
        self.epoch = tally.epochs = row.epoch
        return row

    def start(self) -> None:
        if self._running:
            return
        # What a restore reads again was counted the first time.
        with Ledger(self.tally.policy):
            try:
                self.source.reset(self._saved)
            except StateError as error:
                raise StateError(f"Source {self.name!r}: {error}") from None
        self._running = True
