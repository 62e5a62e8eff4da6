"""The faults that a look at a source meets ahead of the run."""

from dataclasses import dataclass, field

from tokenloom.nodes.core.ledger import Policy
from tokenloom.schemas.errors import DataError, RecordError

_MOST_KEPT = 1000
MOST_WHILE_READING = 10_000
"""A reader gives nothing until it finds a good record, so without a limit it would go through a whole bad file."""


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


@dataclass
class FaultsMet:
    """By a source's sample."""

    first: list[DataError] = field(default_factory=list)
    count: int = 0
    in_source: float = 0
    """An estimate of the bad records in all of it."""
