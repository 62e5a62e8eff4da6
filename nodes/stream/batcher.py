"""Interleaving the lanes into one stream, and keeping one rank's rows of each global batch."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.stream.cursor import Tally
from tokenloom.nodes.stream.lane import Feed, Lane
from tokenloom.nodes.stream.layout import Budget, Epochs, Layout
from tokenloom.nodes.stream.weights import Chooser
from tokenloom.schemas.position import LanePosition, Position
from tokenloom.schemas.rows import Row, Step

_ROWS_AT_ONCE = 4096
NO_STATE: State = {"state": "with the steps"}


class OtherLanes:
    """Global row g comes from feed `g % counts[s]` of its source s. `feeds` has this rank's, by those two numbers."""

    def __init__(
        self,
        feeds: Mapping[tuple[int, int], Feed],
        counts: Sequence[int],
        chooser: Chooser | None,
        layout: Layout,
        row: int,
        unused_tallies: Mapping[str, Tally],
    ) -> None:
        self._feeds, self._counts, self._chooser, self._layout = feeds, np.array(counts), chooser, layout
        self._tallies = unused_tallies
        self._planned_to = row
        self._due: deque[tuple[int, int, int]] = deque()

    def draw_up_to(self, row: int) -> None:
        """Passes over their rows before that one, so that a shared feed stands alike on all the ranks that run it."""
        while self._planned_to < row:
            self._plan()
        due = self._due
        while due and due[0][0] < row:
            self._feeds[due.popleft()[1:]].draw(self._tallies)

    def _plan(self) -> None:
        layout, rows = self._layout, np.arange(self._planned_to, self._planned_to + _ROWS_AT_ONCE)
        self._planned_to += _ROWS_AT_ONCE
        sources = self._chooser.sources_of(rows) if self._chooser else np.zeros_like(rows)
        counts, apart = self._counts[sources], rows - layout.rank
        due = (apart % np.gcd(counts, layout.world_size) == 0) & (apart % layout.stride != 0)
        self._due.extend(zip(rows[due].tolist(), sources[due].tolist(), (rows % counts)[due].tolist(), strict=True))


class Lanes(NamedTuple):
    own: dict[int, Lane]
    others: OtherLanes | None
    """None if no other rank's lane draws on the same feeds."""


class Batcher(Node[Step]):
    """Gives the rest of an epoch's steps. It looks one step ahead, so that the last leads to the next epoch's start.

    The position travels with each step, as its `after`, and by no other way. So the nodes that follow may run
    ahead, and must keep no state of their own.
    """

    gives = Step

    def __init__(self, make_lanes: Callable[[Position], Lanes], layout: Layout, epochs: Epochs) -> None:
        super().__init__()
        self.layout, self.epochs = layout, epochs
        self.start_at(make_lanes, Position.start(layout.own_lanes), Budget())

    def start_at(self, make_lanes: Callable[[Position], Lanes], position: Position, budget: Budget) -> None:
        """From its next `reset`."""
        self._make_lanes, self._start, self._budget = make_lanes, position, budget

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._read = self._start
        self._lanes, self._others = self._make_lanes(self._start)
        for number, lane in self._lanes.items():
            lane.go_to(self._start.lanes[number])
        self._coming: Ahead[Step] | None = None

    def get_state(self) -> State:
        return NO_STATE

    def next(self) -> Step:
        if self._coming is None and self._is_spent():
            raise StopIteration
        step = self._gather() if self._coming is None else self._coming.consume()
        self._coming = None
        if self.epochs.finite and not self._is_spent():
            self._coming = Ahead[Step]().attempt(self._gather)
            if isinstance(self._coming.error, StopIteration):
                step.after = self.after_epoch()
        return step

    def start_cursors(self) -> None:
        for lane in self._lanes.values():
            for cursor in lane.cursors:
                cursor.start()

    def after_epoch(self) -> Position:
        """The next epoch's start, with the counts of all that has been read."""
        read = self._read._replace(lanes=self._lane_positions()) if self.epochs.rewind else self._read
        return read.at_epoch(read.epoch + 1, self.epochs.rewind)

    def _is_spent(self) -> bool:
        return self._budget.is_spent(self._read.tokens, self.layout, self.epochs)

    def _lane_positions(self) -> dict[int, LanePosition]:
        return {number: lane.position() for number, lane in self._lanes.items()}

    def _gather(self) -> Step:
        layout, before = self.layout, self._read
        wanted = full = layout.global_batch // layout.together
        if self.epochs.size is not None:
            wanted = min(full, self.epochs.size // layout.together - before.epoch_row)
            if wanted < full and self.epochs.drop_last and not self.epochs.rewind:
                raise StopIteration
        wanted = int(min(wanted * layout.together, self._budget.rows_left(before.tokens, layout.together)))
        rows, numbers, found = self._take(before.row, wanted // layout.together)
        if found < full and self.epochs.drop_last:
            with self._lanes[0].ledger:
                count("dropped/last_step_rows", found * layout.together)
            self._lanes[0].tokens = before.lanes[0].tokens
            raise StopIteration
        if not found:
            raise StopIteration
        tokens = before.tokens + found * layout.together * self._budget.row_tokens
        self._read = Position(
            self._lane_positions(), before.epoch, before.step + 1, before.row + found, before.epoch_row + found, tokens
        )
        if not rows:
            rows, numbers = self._spare_rows(), [-1] * layout.together
        return Step(rows, numbers, before.step, before.epoch, self._read)

    def _take(self, first: int, wanted: int) -> tuple[list[Row], list[int], int]:
        """This rank's rows among the next `wanted`, their numbers, and how many the stream had."""
        layout, lanes, other_lanes, together = self.layout, self._lanes, self._others, self.layout.together
        rows: list[Row] = []
        numbers: list[int] = []
        others: list[Row] = []
        for g in range(first + (layout.rank - first) % layout.stride, first + wanted, layout.stride):
            lane, ours = lanes[g % layout.lanes], g % layout.world_size == layout.rank
            if other_lanes:
                other_lanes.draw_up_to(g)
            try:
                for number in range(g * together, (g + 1) * together):
                    row = next(lane)
                    if ours:
                        rows.append(row)
                        numbers.append(number)
                    elif len(others) < together:
                        others.append(row)
            except StopIteration:
                # Only a finite stream ends, and it has one lane, so every rank has seen the same rows.
                wanted = g - first
                break
        if other_lanes:
            other_lanes.draw_up_to(first + wanted)
        if not rows:
            return [row.as_filler() for row in others], [-1] * len(others), wanted
        return rows, numbers, wanted

    def _spare_rows(self) -> list[Row]:
        """Fillers for a last step so short that it holds no row of this rank's lanes: the first rows of the run."""
        lane = next(iter(self._make_lanes(Position.start(self._lanes)).own.values()))
        lane.go_to(LanePosition())
        return [next(lane).as_filler() for _ in range(self.layout.together)]


class BatchRows(Window[Row, Step]):
    """Takes `batch_size` rows for each step."""

    takes, gives = Row, Step
    stands_for_batcher = True

    def __init__(self, source: BaseNode[Row], batch_size: int) -> None:
        super().__init__(source, batch_size)

    def cut(self, items: list[Row], skip: int, last: bool) -> tuple[list[Step], int]:
        number, self.mark = self.mark, self.mark + 1
        first = number * self.wanted
        return [Step(items, list(range(first, first + len(items))), number, items[0].epoch, Position())], len(items)
