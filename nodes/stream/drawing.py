"""Taking the rows of one run from the feeds' blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

import numpy as np

from tokenloom.nodes.stream.cursor import Block, Cursor
from tokenloom.nodes.stream.layout import Layout
from tokenloom.nodes.stream.tallies import SOURCE, Draw, Log, Note
from tokenloom.nodes.stream.turns import Turns
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.rows import Rows

Feed = Cursor | Turns
"""What lanes draw rows from. Several lanes may share one, and then draw in the order of the global rows."""

_STEPS_READ = 16
"""A run ends at its next read once it has read so many steps' rows, so that no batch waits for much."""


@dataclass(slots=True)
class Hand:
    """A feed, with the block that its next rows are in."""

    feed: Feed
    block: Block | None = None
    used: int = 0

    @property
    def left(self) -> int:
        return len(self.block.figures) - self.used if self.block else 0


class Drawing:
    """One run. Blocks are read in the order of the rows that need them, so an error comes at its own row."""

    def __init__(self, hands: Sequence[Hand], layout: Layout, steps: range, rows: Integers, edges: list[int]) -> None:
        """`steps` has the first global row of each. Feed f gives the global `rows` from `edges[f]` to the next edge."""
        self._hands, self._layout = hands, layout
        self._first, self._stop, self._step_rows = steps.start, steps.stop, steps.step
        self._rows, self._next, self._ends = rows, edges[:-1], edges[1:]
        self._in_lanes = (rows - layout.rank) % layout.stride == 0
        starts_step = (rows - steps.start) % steps.step < layout.stride
        is_kept = (rows % layout.world_size == layout.rank) | (self._in_lanes & starts_step)
        self._wanted = None if is_kept.all() else np.flatnonzero(is_kept)
        self._figures = np.zeros((len(rows), SOURCE + 1), np.int64)
        self._draws: list[Draw] = []
        self._notes: list[Note] = []
        self._parts: list[Columns] = []
        self._numbers: list[Integers] = []

    def draw(self, is_shared: bool) -> BaseException | None:
        """Returns what ended the run early."""
        needed = self._needed() if is_shared else None
        reads = [read for feed in range(len(self._hands)) for read in self._next_read(feed)]
        heapify(reads)
        error, rows_read, last_step = None, 0, 0
        while reads and not error:
            row, feed = heappop(reads)
            step, hand = (row - self._first) // self._step_rows, self._hands[feed]
            if step > last_step and rows_read >= _STEPS_READ * self._layout.batch_size:
                self._stop = self._first + step * self._step_rows
                break
            self._take(feed, hand.left)
            at = self._next[feed]
            if needed is not None and (unneeded := int(needed[needed.searchsorted(at)]) - at):
                self._next[feed] += hand.feed.pass_over(unneeded)
            hand.block = None  # Its memory is freed before the next is made.
            hand.block, hand.used = hand.feed.next_block(), 0
            rows_read, last_step = rows_read + hand.left, step
            if error := hand.block.error:
                self._stop = row
                self._notes += [note._replace(row=row) for note in hand.block.notes if self._in_lanes[at]]
                self._draws.append(Draw(feed, self._rows[at : at + 1], hand.block.place_after, 0))
            for read in self._next_read(feed):
                heappush(reads, read)
        for feed, (at, end) in enumerate(zip(self._next, self._ends, strict=True)):
            if at < end:
                self._take(feed, int(self._rows[at:end].searchsorted(self._stop)))
        return error

    def _next_read(self, feed: int) -> list[tuple[int, int]]:
        """The first global row for which that feed must read, if there is one."""
        at = self._next[feed] + self._hands[feed].left
        return [(self._rows.item(at), feed)] if at < self._ends[feed] else []

    def _needed(self) -> Integers:
        """The places of the rows that must be made: those of the rank's lanes, and each feed's last in each step."""
        steps, needed = (self._rows - self._first) // self._step_rows, self._in_lanes.copy()
        needed[:-1] |= steps[1:] != steps[:-1]
        needed[[end - 1 for end in self._ends if end]] = True
        return np.flatnonzero(needed)

    def _take(self, feed: int, count: int) -> None:
        hand, at = self._hands[feed], self._next[feed]
        if not (count and (block := hand.block)) or block.error:
            return
        used, rows = hand.used, self._rows[at : at + count]
        hand.used, self._next[feed] = used + count, at + count
        self._figures[at : at + count] = block.figures[used : used + count]
        self._draws.append(Draw(feed, rows, block.place_after, used))
        for note in block.notes:
            if 0 <= note.row - used < count and self._in_lanes[at + note.row - used]:
                self._notes.append(note._replace(row=rows.item(note.row - used)))
        if self._wanted is None:
            self._parts.append(block.rows.take(slice(used, used + count)))
            self._numbers.append(rows)
        elif len(kept := self._wanted[slice(*self._wanted.searchsorted((at, at + count)))]):
            self._parts.append(block.rows.take(kept + (used - at)))
            self._numbers.append(self._rows[kept])

    def log(self, last: Log) -> Log:
        drawn = self._in_lanes & (self._rows < self._stop)
        before, rows, figures = last.totals_at(last.stop), self._rows[drawn], self._figures[drawn]
        return Log(last.books, before, self._first, self._stop, self._draws, rows, figures, self._notes)

    def kept(self) -> tuple[Rows, list[int], Rows]:
        """As a Run has them: the rank's rows, their numbers, and the spare row."""
        if not self._parts:
            return Rows(), [], Rows()
        kept, numbers = Columns.join(self._parts), np.concatenate(self._numbers)
        order = numbers.argsort()
        if self._wanted is None and self._layout.stride == self._layout.world_size:
            return Rows(kept.take(order)), numbers[order].tolist(), Rows()
        last_step = self._stop - 1 - (self._stop - 1 - self._first) % self._step_rows
        spare = order[numbers[order] >= last_step][:1]
        order = order[numbers[order] % self._layout.world_size == self._layout.rank]
        return Rows(kept.take(order)), numbers[order].tolist(), Rows(kept.take(spare))
