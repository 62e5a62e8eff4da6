"""Planning a run of steps: which feed each of its rows comes from, as index arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import NamedTuple

import numpy as np

from tokenloom.nodes.stream.drawing import Drawing, Feed, Hand
from tokenloom.nodes.stream.layout import Layout
from tokenloom.nodes.stream.tallies import Books, Log
from tokenloom.nodes.stream.weights import Chooser
from tokenloom.schemas.columns import Integers
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.lazy import always
from tokenloom.schemas.position import LanePosition
from tokenloom.schemas.rows import Rows

_MOST_STEPS, _MOST_PLANNED = 64, 1 << 16


class Run(NamedTuple):
    """Some whole steps, or as much as there was of the last."""

    rows: Rows
    """This rank's."""
    numbers: list[int]
    spare: Rows
    """For a last step with none of those: the first row that the rank's lanes have in it, if any."""
    stop: int
    """The global row after it."""
    lanes_at: Callable[[int], Mapping[int, LanePosition]]
    """At the start of a step, or after `stop` for what the attempt at that row has changed."""
    error: BaseException | None = None
    """What came in place of that row: StopIteration at the stream's end."""


class Mix:
    """Global row g comes from feed `g % counts[s]` of the source s that `chooser` names for it, or of the only one.

    `feeds` has those of this rank's lanes, by those two numbers. Where other ranks' lanes share one, it passes over
    their rows, so that the feed stands alike on all the ranks that run it.
    """

    def __init__(
        self,
        feeds: Mapping[tuple[int, int], Feed],
        counts: Sequence[int],
        chooser: Chooser | None,
        layout: Layout,
        names: Sequence[str],
    ) -> None:
        self._counts, self._chooser, self._layout, self._names = np.array(counts), chooser, layout, names
        keys = {lane: [(slot, lane % count) for slot, count in enumerate(counts)] for lane in layout.own_lanes}
        numbers = {key: number for number, key in enumerate(sorted(set().union(*keys.values())))}
        self._feeds = [feeds[key] for key in numbers]
        self._feeds_of = {lane: [numbers[key] for key in own] for lane, own in keys.items()}
        self._firsts = offsets_of(counts)
        self._feed_at = np.full(self._firsts[-1], -1, np.int32)
        self._feed_at[[self._firsts[slot] + number for slot, number in numbers]] = range(len(numbers))
        self._is_shared = any(gcd(count, layout.world_size) != layout.stride for count in counts)
        self.cursors = [cursor for feed in self._feeds for cursor in feed.cursors]

    def go_to(self, lanes: Mapping[int, LanePosition], row: int) -> None:
        lane_of = {feed: lanes[lane] for lane, feeds in self._feeds_of.items() for feed in feeds}
        places = {number: partial(always, self._feeds[number].go_to(lane)) for number, lane in lane_of.items()}
        books = Books(self._layout, self._names, self._feeds_of, lanes)
        self.log = Log(books, books.opening(places), row, row)
        """Of the last run."""
        self._hands, self._steps = list(map(Hand, self._feeds)), 1

    def run(self, step_rows: int, limit: float) -> Run:
        """From where the last one stopped, in steps of so many global rows, and not past `limit`."""
        first, layout = self.log.stop, self._layout
        planned = step_rows // (1 if self._is_shared else layout.stride)
        steps, self._steps = self._steps, max(1, min(2 * self._steps, _MOST_STEPS, _MOST_PLANNED // planned))
        stop = int(min(first + steps * step_rows, limit))
        drawing = Drawing(self._hands, layout, range(first, stop, step_rows), *self._plan(first, stop))
        error = drawing.draw(self._is_shared)
        self.log = drawing.log(self.log)
        return Run(*drawing.kept(), self.log.stop, self.log.lanes_at, error)

    def _plan(self, first: int, stop: int) -> tuple[Integers, list[int]]:
        """The global rows that come from this rank's feeds, feed by feed, and where each feed's start."""
        every = 1 if self._is_shared else self._layout.stride
        rows = np.arange(first + (self._layout.rank - first) % every, stop, every)
        if len(self._feed_at) == 1:
            return rows, [0, len(rows)]
        sources = self._chooser.sources_of(rows) if self._chooser else 0
        feeds = self._feed_at[self._firsts[sources] + rows % self._counts[sources]]
        if self._is_shared:
            rows, feeds = rows[feeds >= 0], feeds[feeds >= 0]
        order = feeds.argsort(kind="stable")
        return rows[order], feeds[order].searchsorted(np.arange(len(self._feeds) + 1)).tolist()
