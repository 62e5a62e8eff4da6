"""What one cursor holds: its shuffle window, its open splits and its blocks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tokenloom.graphs.fit import Fit
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.options.common import Options


class Buffers(NamedTuple):
    window: int
    open_splits: int
    turn_bytes: int
    block_bytes: int
    held_bytes: int
    """A source of one share and at most this size is kept in memory after its first epoch."""


def windows_of(options: Options, geometry: Geometry, weights: Mapping[str, float], fit: Fit) -> dict[str, int]:
    """For each cursor of each source."""
    whole, by_weight, total = options.shuffle_window, geometry.window_by_weight, sum(weights.values())
    windows = {}
    for name, weight in weights.items():
        feeds = fit.feeds_of(name)
        part = by_weight * (weight / total) + (1 - by_weight) / len(weights)
        windows[name] = max(1, int(whole * part * feeds / fit.shares[name] / geometry.dividing_the_window(feeds)))
    return windows


def buffers_of(options: Options, geometry: Geometry, window: int, shares: int) -> Buffers:
    """They follow from what a cursor's state holds, so a change of the mix leaves them alone."""
    affordable = max(1, round(geometry.most_open_splits * window / options.shuffle_window))
    width = min(affordable, math.ceil(geometry.open_splits / geometry.dividing_the_window(shares)))
    block = min(geometry.block_bytes, max(geometry.least_block_bytes, window // geometry.blocks_per_window))
    least_turn = max(geometry.least_turn_bytes, int(geometry.least_turn_part * options.shuffle_window))
    turn = min(geometry.block_bytes, max(least_turn, window // (geometry.turns_per_split * width)))
    held = min(geometry.most_held_bytes, max(geometry.least_held_bytes, window)) if shares == 1 else 0
    return Buffers(window, width, turn if options.shuffle else block, block, held)
