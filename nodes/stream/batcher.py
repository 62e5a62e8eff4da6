"""Interleaving the lanes into one stream, and keeping one rank's rows of each global batch."""

from collections.abc import Callable

from tokenloom.nodes.core.ahead import Ahead
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.stream.lane import LaneRows
from tokenloom.nodes.stream.layout import Epochs, Layout
from tokenloom.nodes.stream.position import Position, as_position, first_position, start_of_epoch
from tokenloom.schemas.items import Row, Step


class Batcher(Node[Step]):
    """Gives one epoch's steps. It looks one step ahead, so the state after the last is the next epoch's start."""

    gives = Step

    def __init__(self, make_lane: Callable[[int, int], LaneRows], layout: Layout, epochs: Epochs) -> None:
        super().__init__()
        self.make_lane, self.layout, self.epochs = make_lane, layout, epochs
        self.start = first_position(layout.own_lanes)
        """Where a reset without a state begins."""

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._position = self._read = as_position(initial_state) if initial_state else self.start
        epoch = self._position["epoch"] if self.epochs.rewind else 0
        self._lanes = {number: self.make_lane(number, epoch) for number in self.layout.own_lanes}
        for number, lane in self._lanes.items():
            lane.reset(self._position["lanes"][str(number)])
        self._coming: Ahead[Step] | None = None

    def get_state(self) -> State:
        return dict(self._position)

    def next(self) -> Step:
        step = self._gather() if self._coming is None else self._coming.consume()
        if self.epochs.finite:
            self._coming = Ahead()
            self._coming.attempt(self._gather)
            if isinstance(self._coming.error, StopIteration):
                self.start = self.after_epoch()
                step.after = dict(self.start)
        self._position = as_position(step.after)
        return step

    def start_cursors(self) -> None:
        for lane in self._lanes.values():
            for cursor in lane.cursors:
                cursor.start()

    def after_epoch(self) -> Position:
        """The next epoch's start, with the counts of all that has been read."""
        position: Position = {**self._read, "lanes": self._lane_states()}
        return start_of_epoch(position, position["epoch"] + 1, self.epochs.rewind)

    def _lane_states(self) -> dict[str, State]:
        return {str(number): lane.get_state() for number, lane in self._lanes.items()}

    def _gather(self) -> Step:
        layout, before = self.layout, self._read
        wanted = full = layout.global_batch // layout.together
        if self.epochs.size is not None:
            wanted = min(full, self.epochs.size // layout.together - before["epoch_row"])
            if wanted < full and self.epochs.drop_last and not self.epochs.rewind:
                raise StopIteration
        rows, numbers, found = self._take(before["row"], wanted)
        if found < full and self.epochs.drop_last:
            with self._lanes[0].ledger:
                count("dropped/last_step_rows", found * layout.together)
            raise StopIteration
        if not found:
            raise StopIteration
        self._read = {
            "epoch": before["epoch"],
            "step": before["step"] + 1,
            "row": before["row"] + found,
            "epoch_row": before["epoch_row"] + found,
            "lanes": self._lane_states(),
        }
        return Step(rows, numbers, before["step"], before["epoch"], dict(self._read))

    def _take(self, first: int, wanted: int) -> tuple[list[Row], list[int], int]:
        """This rank's rows among the next `wanted`, their numbers, and how many the stream had."""
        layout, lanes, together = self.layout, self._lanes, self.layout.together
        rows: list[Row] = []
        numbers: list[int] = []
        others: list[Row] = []
        for g in range(first + (layout.rank - first) % layout.stride, first + wanted, layout.stride):
            lane, ours = lanes[g % layout.lanes], g % layout.world_size == layout.rank
            try:
                for number in range(g * together, (g + 1) * together):
                    row = lane.next()
                    if ours:
                        rows.append(row)
                        numbers.append(number)
                    elif len(others) < together:
                        others.append(row)
            except StopIteration:
                # Only a finite stream ends, and it has one lane, so every rank has seen the same rows.
                wanted = g - first
                break
        if not rows:
            return [row.as_filler() for row in others], [-1] * len(others), wanted
        return rows, numbers, wanted
