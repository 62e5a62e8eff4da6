"""Counting what is dropped, cut, repaired or skipped.

Nodes call `count` and `reject` as they would a logger. The counts go to whichever ledger is open, so that work done
ahead, or done again after a resume, can be booked when it is consumed and only once.
"""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar, Token

from tokenloom.schemas.errors import DataError, RecordError

log = logging.getLogger("tokenloom")


class Policy:
    """What one loader does about faults and losses."""

    def __init__(self, on_error: str | Callable[[DataError], object] = "raise", max_errors: int = 0) -> None:
        self._on_error, self._max_errors = on_error, max_errors
        self._skipped: set[tuple[str | None, int | None]] = set()
        self._told: set[str] = set()

    def on_fault(self, error: DataError) -> None:
        """Return to pass over the fault, or raise."""
        if callable(self._on_error):
            self._on_error(error)
            return
        if self._on_error == "raise" or not isinstance(error, RecordError):
            raise error
        place = (error.file, error.position)
        if place in self._skipped:
            return
        if len(self._skipped) >= self._max_errors:
            error.remedy = f"{error.remedy} That is more bad records than max_errors={self._max_errors}.".lstrip()
            raise error
        self._skipped.add(place)
        log.warning("Skipped %s", error)

    def on_loss(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            log.warning("Some of the data is counted as %s. loader.stats() says how much.", reason)


class Unreported(Policy):
    """For a look ahead at the data: the run itself comes to the same records, and reports them."""

    def on_fault(self, error: DataError) -> None:
        if not isinstance(error, RecordError):
            raise error

    def on_loss(self, reason: str) -> None:
        pass


class Ledger:
    """Counts by name. `with ledger:` makes it the open one in this thread."""

    __slots__ = ("_token", "counts", "policy")
    _token: "Token[Ledger]"

    def __init__(self, policy: Policy | None = None) -> None:
        self.policy: Policy = policy or _open.get().policy
        # Replaced and never changed, so a state can hold it without a copy.
        self.counts: Mapping[str, int] = {}

    def add(self, counts: Mapping[str, int]) -> None:
        if counts:
            self.counts = {**self.counts, **{name: self.counts.get(name, 0) + n for name, n in counts.items()}}

    def __enter__(self) -> "Ledger":
        self._token = _open.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.reset(self._token)


_NO_LOADER = Ledger(Policy())
_open: ContextVar[Ledger] = ContextVar("ledger", default=_NO_LOADER)


def count(name: str, amount: int = 1) -> None:
    """Add to a counter. A name with a slash, such as "dropped/too_short", is a loss that the user is told of."""
    if amount:
        ledger = _open.get()
        ledger.add({name: int(amount)})
        if "/" in name:
            ledger.policy.on_loss(name)


def book(counts: Mapping[str, int]) -> None:
    """Move counts that were made ahead of time to the open ledger."""
    _open.get().add(counts)


def reject(error: DataError) -> None:
    """Raise a fault in the data or, if the loader skips those, count it and return."""
    ledger = _open.get()
    ledger.policy.on_fault(error)
    ledger.add({f"skipped/{error.kind}": 1})
