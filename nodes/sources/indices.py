"""Choosing a lane's rows of an indexed source, without reading them."""

import numpy as np

from tokenloom.nodes.core.keys import key_of, permutation, permuted
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.sources.shares import Lane
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.reading import BLOCK_BYTES
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Places, offsets_of
from tokenloom.schemas.options.common import Options

_FEWEST_IN_A_GROUP = 4
_DRAWN_AT_ONCE = 4096


def shards_per_group(source: Source[Options]) -> int:
    """How many shards are shuffled together: all, unless they have to be downloaded or decompressed."""
    index, options = source.index, source.options
    if index.direct or not options.shuffle or not index.rows:
        return len(index.files)
    # Groups wait on disk, so they can be larger than the window in memory.
    group_bytes = 4 * options.shuffle_window // options.lane_count
    return min(len(index.files), max(_FEWEST_IN_A_GROUP, group_bytes // max(1, int(index.sizes.mean()))))


class Indices(Node[Places]):
    """One epoch: the shards are permuted, the rows of each group of them too, and each lane takes an equal run."""

    gives = Places

    def __init__(self, source: Source[Options], epoch: int = 0, lane: Lane | None = None) -> None:
        super().__init__()
        self._data, self._epoch, self._lane = source, epoch, lane or Lane()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        index, options, lane = self._data.index, self._data.options, self._lane
        self._key = key_of(options.seed, "rows", self._data.name, self._epoch)
        shards = len(index.files)
        self._order = permutation(self._key, shards) if options.shuffle else np.arange(shards)
        self._starts = offsets_of(index.counts[self._order])
        self._groups = np.append(self._starts[: -1 : shards_per_group(self._data) or 1], index.rows)
        self._block_rows = min(_DRAWN_AT_ONCE, max(1, BLOCK_BYTES * index.rows // max(1, int(index.sizes.sum()))))
        self._next: int = initial_state["row"] if initial_state else index.rows * lane.number // lane.of
        self._stop = index.rows * (lane.number + 1) // lane.of
        self._drawn: list[Place] = []

    def get_state(self) -> State:
        return {"row": self._next}

    def next(self) -> Places:
        if self._next >= self._stop:
            raise StopIteration
        drawn = self._drawn or self._draw()
        block = Places(drawn[: self._block_rows], self._epoch)
        self._drawn = drawn[self._block_rows :]
        self._next += len(block.origins)
        return self.checked(block)

    def _draw(self) -> list[Place]:
        """The next few whole blocks, since permuting costs little more for many rows than for one."""
        group = int(np.searchsorted(self._groups, self._next, "right")) - 1
        low, high = self._groups[group : group + 2].tolist()
        stop = min(high, self._stop, self._next + _DRAWN_AT_ONCE // self._block_rows * self._block_rows)
        rows = np.arange(self._next, stop)
        if self._data.options.shuffle:
            rows = low + permuted(key_of(self._key, group), high - low, rows - low)
        slots = np.searchsorted(self._starts, rows, "right") - 1
        index, shards = self._data.index, self._order[slots]
        positions = rows - self._starts[slots] + index.firsts[shards]
        return list(zip([index.files[shard] for shard in shards.tolist()], positions.tolist(), strict=True))
