"""Cutting the stream into steps, each with one rank's rows of a global batch."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import Ledger, count
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.stream.lane import Lanes
from tokenloom.nodes.stream.layout import Budget, Epochs, Layout
from tokenloom.nodes.stream.mix import Mix, Run
from tokenloom.schemas.lazy import always
from tokenloom.schemas.position import LanePosition, LazyLanes, Position
from tokenloom.schemas.rows import Row, Rows, Step

NO_STATE: State = {"state": "with the steps"}
MakeStream = Callable[[Position, Layout], Mix | Lanes]


class Batcher(Node[Step]):
    """Gives the rest of an epoch's steps. It looks one step ahead, so that the last leads to the next epoch's start.

    The position travels with each step, as its `after`, and by no other way. So the nodes that follow may run
    ahead, and must keep no state of their own.
    """

    gives = Step

    def __init__(self, make_stream: MakeStream, layout: Layout, epochs: Epochs) -> None:
        super().__init__()
        self.layout, self.epochs = layout, epochs
        self.start_at(make_stream, Position.start(layout.own_lanes), Budget())

    def start_at(self, make_stream: MakeStream, position: Position, budget: Budget) -> None:
        """From its next `reset`."""
        self._make_stream, self._start, self._budget = make_stream, position, budget

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        start, layout = self._start, self.layout
        self._read, self._drawn = start, start.lanes
        self._stream = self._make_stream(start, layout)
        self._stream.go_to(start.lanes, start.row)
        self._run, self._served = Run(Rows(), [], Rows(), start.row, partial(always, start.lanes)), 0
        self._coming: Ahead[Step] | None = None
        self._own_lanes = layout.own_lanes
        self._is_finite, self._row_tokens = self.epochs.finite, layout.together * self._budget.row_tokens
        self._take_size()

    def _take_size(self) -> None:
        """Sets up the steps from here to the next change of their size, where a run must end."""
        at, epochs = self._read, self.epochs
        layout = self.layout.at(at.tokens)
        self._batch_size, self._full = layout.batch_size, layout.global_batch // layout.together
        alike = layout.global_sizes.steps_to_change(at.tokens, self._full * self._row_tokens)
        self._resized_at = at.row + alike * self._full
        affordable = self._budget.rows_left(at.tokens, layout.together) / layout.together
        self._spent_at = at.row + affordable - (self._full - 1) * epochs.drop_last
        in_epoch = math.inf if epochs.size is None else max(0, epochs.size // layout.together - at.epoch_row)
        if epochs.size is not None and epochs.drop_last and not epochs.rewind:
            in_epoch -= in_epoch % self._full
        self._limit = min(at.row + min(in_epoch, affordable), self._resized_at)

    def let_go(self) -> None:
        """Frees the windows. Only `reset` may follow."""
        for name in "_stream", "_run", "_coming":
            vars(self).pop(name, None)

    def get_state(self) -> State:
        return NO_STATE

    def next(self) -> Step:
        if self._coming is None and self._read.row >= self._spent_at:
            raise StopIteration
        step = self._gather() if self._coming is None else self._coming.consume()
        self._coming = None
        # Only a run's last step can be the epoch's.
        if self._is_finite and self._read.row + self._full > self._run.stop and self._read.row < self._spent_at:
            self._coming = Ahead[Step]().attempt(self._gather)
            if isinstance(self._coming.error, StopIteration):
                step.after = self.after_epoch()
        return step

    def start_cursors(self) -> None:
        for cursor in self._stream.cursors:
            cursor.start()

    def after_epoch(self) -> Position:
        """The next epoch's start, with the counts of all that has been read."""
        read = self._read._replace(lanes=self._drawn) if self.epochs.rewind else self._read
        return read.at_epoch(read.epoch + 1, self.epochs.rewind)

    def _gather(self) -> Step:
        before, run, full = self._read, self._run, self._full
        if before.row == run.stop < self._limit and not run.error:
            self._run = Run(Rows(), [], Rows(), run.stop, run.lanes_at)  # Its rows are freed before the next are read.
            run = self._run = self._stream.run(full, self._limit)
            self._served = 0
        found = min(full, run.stop - before.row)
        if found < full and run.error and not isinstance(run.error, StopIteration):
            raise run.error
        point = before.row + found + (found < full)
        lanes = self._drawn = LazyLanes(run.lanes_at, point, self._own_lanes)
        if found < full and self.epochs.drop_last:
            self._drawn = self._without_last_step(lanes, found)
            raise StopIteration
        if not found:
            raise StopIteration
        tokens = before.tokens + found * self._row_tokens
        self._read = Position(
            lanes, before.epoch, before.step + 1, before.row + found, before.epoch_row + found, tokens
        )
        first = self._served
        self._served += len(numbers := run.numbers[first : first + self._batch_size])
        if self._read.row == self._resized_at:
            self._take_size()
        if numbers:
            return Step(run.rows.part(first, self._served), numbers, before.step, before.epoch, self._read)
        fillers = [row.as_filler() for row in run.spare or self._first_rows()]
        return Step(fillers, [-1] * len(fillers), before.step, before.epoch, self._read)

    def _without_last_step(self, lanes: Mapping[int, LanePosition], found: int) -> Mapping[int, LanePosition]:
        """Only a stream with one lane can end within a step."""
        if not found:
            return lanes
        with Ledger() as ledger:
            ledger.counts = lanes[0].counts
            count("dropped/last_step_rows", found * self.layout.together)
        return {0: lanes[0]._replace(counts=ledger.counts, tokens=self._read.lanes[0].tokens)}

    def _first_rows(self) -> Rows:
        """For a last step so short that it holds no row of this rank's lanes: the start of its first lane."""
        layout = self.layout
        alone = Layout(layout.together, self._own_lanes[0], layout.lanes, layout.lanes, layout.together)
        stream = self._make_stream(start := Position.start(alone.own_lanes), alone)
        stream.go_to(start.lanes, alone.rank)
        run = stream.run(layout.lanes, alone.rank + 1)
        if run.error:
            raise run.error
        return run.rows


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
