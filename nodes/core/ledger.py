"""Counting what is dropped, cut, repaired or skipped.

Nodes call `count` and `reject` as they would a logger. The counts go to whichever ledger is open, so that work done
ahead, or done again after a resume, can be booked when it is consumed and only once.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, Token

from tokenloom.nodes.core.causes import CAUSES
from tokenloom.schemas.errors import DataError, RecordError, printable
from tokenloom.schemas.position import summed

log = logging.getLogger("tokenloom")
_MOST_KEPT = 1000
MOST_WHILE_READING = 10_000
"""A reader gives nothing until it finds a good record, so without a limit it would go through a whole bad file."""
_MAY_PASS = {"raise": (), "skip": (RecordError,)}
Verdicts = dict[tuple[object, ...], Exception | None]
"""For each fault, what was raised for it."""


def key_of_fault(error: DataError) -> tuple[object, ...]:
    return error.file, error.position, error.kind


class Policy:
    """What one loader does about faults and losses."""

    def __init__(self, on_error: str | Callable[[DataError], object] = "raise", max_errors: int = 0) -> None:
        self._on_error, self._max_errors = on_error, max_errors
        self._skipped: set[tuple[str | None, int | None]] = set()
        self._told: set[str] = set()
        self.may_pass: tuple[type[DataError], ...] = (DataError,) if callable(on_error) else _MAY_PASS[on_error]
        self.verdicts: Verdicts = {}
        """On faults that are about to be met again, so that the user's function hears of each once."""

    def afresh(self) -> "Policy":
        """One that has skipped nothing yet, and does not tell again what this one has told."""
        other = Policy(self._on_error, self._max_errors)
        other._told = self._told
        return other

    def on_fault(self, error: DataError) -> None:
        """Return to pass over the fault, or raise."""
        if not isinstance(error, self.may_pass):
            raise error
        if (key := key_of_fault(error)) in self.verdicts:
            if (verdict := self.verdicts[key]) is not None:
                raise verdict
            return
        if callable(self._on_error):
            self._on_error(error)
            return
        place = (error.file, error.position)
        if place in self._skipped:
            return
        if len(self._skipped) >= self._max_errors:
            error.remedy = f"{error.remedy} That is more bad records than max_errors={self._max_errors}.".lstrip()
            raise error
        self._skipped.add(place)
        log.warning("Skipped %s", error)

    def tell(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning("%s", printable(message.rstrip()))


class NoteFaults(Policy):
    """Passes over up to `most` bad records without a word, since the run comes to them itself."""

    def __init__(self, most: int | None = None) -> None:
        super().__init__()
        self.first: list[DataError] = []
        self.count, self._most = 0, most

    def on_fault(self, error: DataError) -> None:
        if not isinstance(error, RecordError) or self.count == self._most:
            raise error
        self.count += 1
        if self.count <= _MOST_KEPT:
            error.__context__ = None  # A traceback would keep its block in memory.
            self.first.append(error.with_traceback(None))

    def tell(self, topic: str, message: str) -> None:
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
            self.counts = summed(self.counts, counts)

    def __enter__(self) -> "Ledger":
        self._token = _open.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.reset(self._token)


class _Block(Ledger):
    """While a block of records is worked on, what is dropped is not told at once."""

    __slots__ = ("advice",)

    def __init__(self) -> None:
        super().__init__()
        self.advice: dict[str, str] = {}


_open: ContextVar[Ledger] = ContextVar("ledger", default=Ledger(Policy()))  # noqa: B039


def count(name: str, amount: int = 1, advice: str = "") -> None:
    """Add to a counter. A name with a slash, such as "dropped/too_short", is a loss that the user is told of, once."""
    if amount:
        ledger = _open.get()
        ledger.add({name: int(amount)})
        if isinstance(ledger, _Block) and name.startswith("dropped/"):
            ledger.advice[name] = advice
        elif "/" in name:
            _tell("Some of the data is", name, advice)


def _tell(subject: str, name: str, advice: str) -> None:
    advice = advice or CAUSES.get(name, "")
    tell(name, f"{subject} counted as {name}. loader.stats() keeps the count. {advice}")


@contextmanager
def among(records: int) -> Iterator[None]:
    """A warning of the records that are dropped inside waits for the end, to give their share of so many."""
    block = _Block()
    try:
        with block:
            yield
    finally:
        book(block.counts)
    for name, advice in block.advice.items():
        amount = block.counts[name]
        _tell(f"So far {amount:,} of {records:,} records ({100 * amount / max(1, records):.3g}%) are", name, advice)


def tell(topic: str, message: str) -> None:
    """Warns, once for each topic and loader."""
    _open.get().policy.tell(topic, message)


def uncounted(*, silent: bool = False) -> Ledger:
    """`with uncounted():` is for work on records that the run counts elsewhere: a restore, or a look ahead.

    With `silent`, bad records are passed over without a word, since the run comes to them itself.
    """
    return Ledger(NoteFaults() if silent else None)


def book(counts: Mapping[str, int]) -> None:
    """Move counts that were made ahead of time to the open ledger."""
    _open.get().add(counts)


def reject(error: DataError) -> None:
    """Raise a fault in the data or, if the loader skips those, count it and return."""
    ledger = _open.get()
    ledger.policy.on_fault(error)
    ledger.add({f"skipped/{error.kind}": 1})
