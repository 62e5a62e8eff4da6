"""Where the stream stands between two steps."""

from collections.abc import Iterable
from typing import TypedDict, cast

from tokenloom.nodes.core.node import State
from tokenloom.nodes.stream.lane import FRESH_LANE


class Position(TypedDict):
    epoch: int
    step: int
    """Steps consumed, over all epochs."""
    row: int
    """The next global row, which starts again with the sources."""
    epoch_row: int
    """Global rows consumed in this epoch."""
    lanes: dict[str, State]


def first_position(lanes: Iterable[int]) -> Position:
    return {"epoch": 0, "step": 0, "row": 0, "epoch_row": 0, "lanes": {str(lane): FRESH_LANE for lane in lanes}}


def start_of_epoch(position: Position, epoch: int, rewind: bool) -> Position:
    """With `rewind` the sources start again. Without, an epoch is only a stretch of an endless stream."""
    if not rewind:
        return {**position, "epoch": epoch, "epoch_row": 0}
    lanes = {number: {**lane, "chain": None} for number, lane in position["lanes"].items()}
    return {**position, "epoch": epoch, "row": 0, "epoch_row": 0, "lanes": lanes}


def as_position(state: State) -> Position:
    return cast(Position, state)
