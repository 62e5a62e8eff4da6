"""What each source has given each lane, and where the feeds stand, after any row of a run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tokenloom.nodes.steps.batch.about import TargetsIn
from tokenloom.nodes.stream.layout import Layout
from tokenloom.schemas.columns import MALFORMED, NUMBERS, Columns, Integers
from tokenloom.schemas.position import Counts, CursorPosition, Given, LanePosition, summed

ROWS, TOKENS, DOCUMENTS, TARGETS, UNKNOWN, EPOCH, SOURCE = range(7)
"""The figures of a row. Those before EPOCH add up to a tally, in which UNKNOWN counts the rows without TARGETS."""
_COLUMNS = np.zeros(SOURCE + 1, np.intp)
_COLUMNS[[TOKENS, DOCUMENTS, EPOCH]] = list(map(NUMBERS.index, ("tokens", "documents", "epoch")))


def figures_of(rows: Columns, source: int, targets_in: TargetsIn | None) -> Integers:
    """A line for each row."""
    figures, targets = rows.numbers[:, _COLUMNS], None
    with suppress(*MALFORMED):
        targets = targets_in(rows) if targets_in and len(rows) else None
    figures[:, ROWS], figures[:, UNKNOWN], figures[:, SOURCE] = 1, targets is None, source
    figures[:, TARGETS] = 0 if targets is None else targets
    return figures


class Place(NamedTuple):
    """Of a feed."""

    cursors: Mapping[str, CursorPosition]
    turns: Mapping[str, Any]


class Note(NamedTuple):
    """What was counted while a row was made."""

    row: int
    source: int
    counts: Counts
    epochs: int | None = None
    """How many the source has had, if it has ended there."""


class Draw(NamedTuple):
    """Consecutive rows of one block of a feed."""

    feed: int
    global_rows: Integers
    place_after: Callable[[int], Place]
    before: int
    """How many rows of the block came before them."""


class Totals(NamedTuple):
    figures: Integers
    """Up to EPOCH, with a line for each source in each of the rank's lanes."""
    counts: Mapping[int, Counts]
    """By those lines."""
    places: Mapping[int, Callable[[], Place]]
    """By feed."""


@dataclass(frozen=True)
class Books:
    """What holds from the position that the lanes started at."""

    layout: Layout
    names: Sequence[str]
    feeds: Mapping[int, Sequence[int]]
    """Those that each of the rank's lanes draws on."""
    start: Mapping[int, LanePosition]

    def line(self, global_row: Any, source: Any) -> Any:
        return global_row % self.layout.lanes // self.layout.stride * len(self.names) + source

    def opening(self, places: Mapping[int, Callable[[], Place]]) -> Totals:
        given = [self.start[lane].tallies.get(name, Given()) for lane in self.feeds for name in self.names]
        figures = [
            (one.rows, one.tokens, one.documents, one.targets or 0, one.rows and one.targets is None, one.epochs)
            for one in given
        ]
        return Totals(np.array(figures, np.int64), {line: one.counts for line, one in enumerate(given)}, places)

    def lanes(self, totals: Totals, global_row: int) -> dict[int, LanePosition]:
        """Once the rows before that one are drawn."""
        given = (
            Given(rows, tokens, documents, None if unknown else targets, epochs, totals.counts[line])
            for line, (rows, tokens, documents, targets, unknown, epochs) in enumerate(totals.figures.tolist())
        )
        places, lanes = {feed: place() for feed, place in totals.places.items()}, {}
        for number, feeds in self.feeds.items():
            start, tallies = self.start[number], dict(zip(self.names, given, strict=False))
            cursors = dict(start.cursors)
            for feed in feeds:
                cursors.update(places[feed].cursors)
            tokens = start.tokens + sum(
                one.tokens - start.tallies.get(name, Given()).tokens for name, one in tallies.items()
            )
            row, tallies = -((number - global_row) // self.layout.lanes), {**start.tallies, **tallies}
            lanes[number] = LanePosition(cursors, row, places[feeds[0]].turns, (), tallies, tokens, start.counts)
        return lanes


@dataclass(frozen=True)
class Log:
    """Of the global rows from `first` to `stop`. A point past `stop` includes the attempt that ended the run there."""

    books: Books
    before: Totals
    first: int
    stop: int
    draws: Sequence[Draw] = ()
    global_rows: Integers | None = None
    """Those of the rank's lanes, in any order."""
    figures: Integers | None = None
    notes: Sequence[Note] = ()
    """By global row."""

    def lanes_at(self, global_row: int) -> dict[int, LanePosition]:
        return self.books.lanes(self.totals_at(global_row), min(global_row, self.stop))

    def counting_from(self, global_row: int, lanes: Mapping[int, LanePosition]) -> "Log":
        """With the tallies of `lanes` at that row, since what came before it was read again for a restore."""
        books = replace(self.books, start=lanes)
        return replace(self, books=books, before=books.opening(self.before.places), first=global_row)

    def totals_at(self, global_row: int) -> Totals:
        figures, counts, places = self.before.figures.copy(), dict(self.before.counts), dict(self.before.places)
        if self.global_rows is not None:
            keys, sums, epochs, starts, lows = self._sums
            highs = keys.searchsorted(starts + min(global_row, self.stop))
            highs = np.maximum(lows, highs)
            figures[:, :EPOCH] += sums[highs] - sums[lows]
            np.copyto(figures[:, EPOCH], epochs[highs], where=highs > lows)
        for row, source, more, ended in self.notes:
            if self.first <= row < global_row:
                line = self.books.line(row, source)
                counts[line] = summed(counts[line], more)
                if ended is not None:
                    figures[line, EPOCH] = ended
        for feed, rows, place_after, before in self.draws:
            if rows[0] < global_row:
                given = len(rows) if rows[-1] < global_row else int(rows.searchsorted(global_row))
                places[feed] = partial(place_after, before + given)
        return Totals(figures, counts, places)

    @cached_property
    def _sums(self) -> tuple[Integers, ...]:
        """The rows sorted by tally, so that any tally after any row is a difference of two running sums."""
        assert self.global_rows is not None and self.figures is not None
        width = self.stop + 1
        keys = self.books.line(self.global_rows, self.figures[:, SOURCE]) * width + self.global_rows
        order = keys.argsort()
        keys, figures = keys[order], np.zeros((len(order) + 1, SOURCE + 1), np.int64)
        figures[1:] = self.figures[order]
        starts = np.arange(len(self.before.figures)) * width
        lows = keys.searchsorted(starts + min(self.first, self.stop))
        return keys, figures[:, :EPOCH].cumsum(axis=0), figures[:, EPOCH], starts, lows
