"""Lanes that go row by row, because steps follow their mix or because some rows must stay together."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import Node, State, restore
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.stream.layout import Layout
from tokenloom.nodes.stream.mix import Mix, Run
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.position import Counts, LanePosition, LazyLanes, Marks, marks_of, state_of
from tokenloom.schemas.rows import Row, Rows

ROWS_AT_ONCE = 8
"""What stands for a step where a mix serves one lane."""


class MixedRows(Node[Row]):
    """Serves the rows of a mix that has one lane. Its state is that lane's position, by its number."""

    gives = Row

    def __init__(self, mix: Mix, lane: LaneId) -> None:
        super().__init__()
        self.mix, self.lane = mix, lane

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        number, lanes = self.lane
        at: LanePosition = initial_state["mix"][number] if initial_state else LanePosition()
        self._point = at.row * lanes
        self.mix.go_to({number: at}, self._point)
        self._rows: list[Row] = []
        self._error: BaseException | None = None
        self._state: State | None = None

    def count_from(self, at: LanePosition) -> None:
        """What it has given since its reset was counted the first time."""
        self.mix.log, self._state = self.mix.log.counting_from(self._point, {self.lane.number: at}), None

    def get_state(self) -> State:
        if self._state is None:
            self._state = {"mix": LazyLanes(self.mix.log.lanes_at, self._point, self.lane[:1])}
        return self._state

    def next(self) -> Row:
        self._state = None
        if not self._rows and not self._error:
            run = self.mix.run(ROWS_AT_ONCE * self.lane.of, float("inf"))
            self._rows, self._error = run.rows.data[::-1], run.error
        if self._error and not self._rows:
            if not isinstance(self._error, StopIteration):
                raise self._error
            self._point = self.mix.log.stop + 1
            raise StopIteration
        self._point += self.lane.of
        return self._rows.pop()


class _Moment(NamedTuple):
    marks: Marks
    behind: Mapping[int, LanePosition]
    """Where the mix stood before the rows that the steps hold."""
    now: Mapping[int, LanePosition]
    tokens: int
    counts: Counts


class Lane:
    """`last` is the last of its steps, or else `rows`. The counters outlast an epoch."""

    def __init__(self, last: BaseNode[Row], rows: MixedRows, policy: Policy) -> None:
        self.last, self.cursors, self._rows, self._ledger = last, rows.mix.cursors, rows, Ledger(policy)

    def go_to(self, at: LanePosition) -> None:
        restore(self.last, state_of((*at.marks, {"mix": {self._rows.lane.number: at}})) if at.has_begun else None)
        self._rows.count_from(at)
        self._ledger.counts, self._tokens = at.counts, at.tokens

    def moment(self) -> _Moment:
        *marks, first = marks_of(self.last.state_dict())
        if not first or "mix" not in first:
            raise SchemaError('A step after the mix must keep the state of its source under the key "source".')
        return _Moment(tuple(marks), first["mix"], self._rows.get_state()["mix"], self._tokens, self._ledger.counts)

    def __next__(self) -> Row:
        with self._ledger:
            row: Row = next(self.last)
        self._tokens += row.tokens
        return row


class Lanes:
    """A rank's. It stands in for a Mix, and its runs have one step."""

    def __init__(self, lanes: Mapping[int, Lane], layout: Layout) -> None:
        self._lanes, self._layout = lanes, layout
        self.cursors = [cursor for lane in lanes.values() for cursor in lane.cursors]

    def go_to(self, lanes: Mapping[int, LanePosition], row: int) -> None:
        self._row = row
        for number, lane in self._lanes.items():
            lane.go_to(lanes[number])

    def run(self, step_rows: int, limit: float) -> Run:
        rows, numbers, others = list[Row](), list[int](), list[Row]()
        error = Ahead[None]().attempt(self._fill, int(min(self._row + step_rows, limit)), rows, numbers, others).error
        if error and not isinstance(error, StopIteration):
            raise error
        moments = {number: lane.moment() for number, lane in self._lanes.items()}
        return Run(Rows(rows), numbers, Rows(others), self._row, partial(_lanes_at, moments), error)

    def _fill(self, stop: int, rows: list[Row], numbers: list[int], others: list[Row]) -> None:
        layout, together = self._layout, self._layout.together
        for g in range(self._row + (layout.rank - self._row) % layout.stride, stop, layout.stride):
            self._row, lane, ours = g, self._lanes[g % layout.lanes], g % layout.world_size == layout.rank
            for number in range(g * together, (g + 1) * together):
                row = next(lane)
                if ours:
                    rows.append(row)
                    numbers.append(number)
                elif len(others) < together:
                    others.append(row)
        self._row = stop


def _lanes_at(moments: Mapping[int, _Moment], _: int) -> dict[int, LanePosition]:
    return {
        number: LanePosition(*behind[number][:3], marks, now[number].tallies, tokens, counts)
        for number, (marks, behind, now, tokens, counts) in moments.items()
    }
