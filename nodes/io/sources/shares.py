"""Dividing an epoch's splits among the lanes, by their sizes."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.files import Split
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.options.common import Options


class LaneId(NamedTuple):
    number: int = 0
    of: int = 1


class Share(Struct, frozen=True, gc=False):
    """The records of a split whose hash, as a number in [0, 1), is at least `low` and below `high`."""

    split: Split
    whole: int
    """The size of the split, in the source's unit."""
    low: float
    high: float

    @property
    def size(self) -> float:
        return self.whole * (self.high - self.low)


def shares_of(source: Source[Options], epoch: int, lane: LaneId) -> list[Share]:
    """The lane's part of an epoch. Dealing whole files would let lanes with small ones run epochs ahead."""
    key = key_of(source.options.seed, "splits", source.name, epoch)
    order = permutation(key, len(source.splits)) if source.options.shuffle else np.arange(len(source.splits))
    offsets = offsets_of(source.split_sizes[order])
    low, high = (int(offsets[-1]) * number / lane.of for number in (lane.number, lane.number + 1))
    first, last = np.searchsorted(offsets, low, "right") - 1, np.searchsorted(offsets, high, "left")
    starts, sizes = offsets[first:last], np.diff(offsets[first : last + 1])
    lows, highs = np.maximum(0, (low - starts) / sizes), np.minimum(1, (high - starts) / sizes)
    splits = map(source.splits.__getitem__, order[first:last].tolist())
    return list(map(Share, splits, sizes.tolist(), lows.tolist(), highs.tolist()))
