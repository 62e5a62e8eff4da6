"""Where a run stands between two steps. No part of a position is ever changed: the next step makes another."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import NonNegativeInt

from tokenloom.schemas.lazy import Lazy

Counts = Mapping[str, int]
Marks = tuple[dict[str, Any] | None, ...]
"""A chain's place: a small JSON object for each node that keeps one, from the last of them back to the first."""
CUT_AT = "cut_at"
"""In a mark, it gives the length of the rows that were served, where rows of another length are to follow."""


def summed(counts: Counts, more: Counts) -> Counts:
    return {**counts, **{name: counts.get(name, 0) + amount for name, amount in more.items()}}


def marks_of(state: dict[str, Any] | None) -> Marks:
    """From a node's state, which holds that of its source under "source"."""
    if state is None or not isinstance(state.get("source", 0), dict | None):
        return (state,)
    own = dict(state)
    return own, *marks_of(own.pop("source"))


def state_of(marks: Marks) -> dict[str, Any] | None:
    if len(marks) <= 1:
        return marks[0] if marks else None
    return {**(marks[0] or {}), "source": state_of(marks[1:])}


class CursorPosition(NamedTuple):
    """In one share of one source."""

    share: NonNegativeInt
    window: NonNegativeInt
    """The shuffle window that it began with, so that its order survives a change of the mix."""
    epoch: NonNegativeInt
    coming_epoch: NonNegativeInt
    """That of the next row if it has been looked at, else that of the last."""
    marks: Marks = ()
    """Empty before its first row and after its last."""
    ended: bool = False

    @property
    def epochs(self) -> float:
        """The whole ones are exact, and the part of one is an estimate."""
        done = next((mark["done"] for mark in self.marks if mark and "done" in mark), 0)
        return self.epoch + (1.0 if self.ended else min(1.0, max(0.0, float(done - self.epoch))))


class Given(NamedTuple):
    """What a source has given a lane, over all epochs."""

    rows: NonNegativeInt = 0
    tokens: NonNegativeInt = 0
    documents: NonNegativeInt = 0
    targets: NonNegativeInt | None = None
    """None if some rows' are unknown."""
    epochs: NonNegativeInt = 0
    counts: Counts = {}


class LanePosition(NamedTuple):
    cursors: Mapping[str, CursorPosition] = {}
    """By source, also for those that have left the mix."""
    row: NonNegativeInt = 0
    """How many rows its mix has drawn."""
    turns: Mapping[str, Any] = {}
    """What decides whose turn it is, where the sources take turns."""
    marks: Marks = ()
    """Of the steps that follow the mix."""
    tallies: Mapping[str, Given] = {}
    tokens: NonNegativeInt = 0
    """In the rows that it has given to steps."""
    counts: Counts = {}
    """Those that belong to no source."""

    @property
    def has_begun(self) -> bool:
        """If not, its sources are at their start."""
        return bool(self.row or self.cursors)

    def rewound(self) -> "LanePosition":
        return LanePosition(tallies=self.tallies, tokens=self.tokens, counts=self.counts)


class LazyLanes(Lazy[Mapping[int, LanePosition]], Mapping[int, LanePosition]):
    """Its keys are the lanes' numbers."""

    __slots__ = ()

    def __getitem__(self, number: int) -> LanePosition:
        return self.value[number]

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)


class Position(NamedTuple):
    """Of one rank, or of all that were merged."""

    lanes: Mapping[int, LanePosition] = {}
    epoch: int = 0
    step: int = 0
    """Steps consumed, over all epochs."""
    row: int = 0
    """The next global row, which starts again with the sources."""
    epoch_row: int = 0
    """Global rows consumed in this epoch."""
    tokens: int = 0
    """Consumed over all epochs and ranks, counted as rows times `seq_len`."""
    counts: Counts = {}
    """Those made after the batcher, and so of this rank's rows alone."""

    @staticmethod
    def start(lanes: Iterable[int]) -> "Position":
        return Position(dict.fromkeys(lanes, LanePosition()))

    def at_epoch(self, epoch: int, rewind: bool) -> "Position":
        """With `rewind` the sources start again. Without, an epoch is only a stretch of an endless stream."""
        if not rewind:
            return self._replace(epoch=epoch, epoch_row=0)
        lanes = {number: lane.rewound() for number, lane in self.lanes.items()}
        return self._replace(lanes=lanes, epoch=epoch, row=0, epoch_row=0)

    def with_marks(self, change: Callable[[Marks], Marks]) -> "Position":
        """Those of each cursor that has some."""
        lanes = {}
        for number, lane in self.lanes.items():
            cursors = {name: at._replace(marks=at.marks and change(at.marks)) for name, at in lane.cursors.items()}
            lanes[number] = lane._replace(cursors=cursors)
        return self._replace(lanes=lanes)

    def all_counts(self) -> Counter[str]:
        total = Counter(self.counts)
        for lane in self.lanes.values():
            for counts in (lane.counts, *(given.counts for given in lane.tallies.values())):
                total.update(counts)
        return total
