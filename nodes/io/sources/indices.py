"""Choosing a lane's rows of an indexed source, and then reading them."""

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, permutation, permuted
from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.node import Map, Node, State
from tokenloom.nodes.core.window import changed_data
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Places, Records, offsets_of
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.origins import Origins

_SHARDS_AHEAD = 2


def shards_per_group(source: Source[Options]) -> int:
    """How many shards are shuffled together: all, unless they have to be downloaded or decompressed."""
    index, options, geometry = source.index, source.options, source.geometry
    if index.direct or not options.shuffle or not index.rows:
        return len(index.files)
    group_bytes = geometry.windows_per_group * options.shuffle_window // geometry.dividing_the_window(source.lanes)
    fitting = group_bytes // max(1, int(index.sizes.mean()))
    return min(len(index.files), max(geometry.fewest_shards_in_group, fitting))


class Indices(Node[Places]):
    """One epoch: the shards are permuted, the rows of each group of them too, and each lane takes an equal run."""

    gives = Places

    def __init__(self, source: Source[Options], epoch: int = 0, lane: LaneId | None = None) -> None:
        super().__init__()
        self._data, self._epoch, self._lane = source, epoch, lane or LaneId()
        self._geometry = source.geometry

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        index, options, lane = self._data.index, self._data.options, self._lane
        self._key = key_of(options.seed, "rows", self._data.name, self._epoch)
        shards = len(index.files)
        self._order = permutation(self._key, shards) if options.shuffle else np.arange(shards)
        self._starts = offsets_of(index.counts[self._order])
        self._groups = np.append(self._starts[: -1 : shards_per_group(self._data) or 1], index.rows)
        fitting = self._geometry.block_bytes * index.rows // max(1, int(index.sizes.sum()))
        self._block_rows = min(self._geometry.indices_at_once, max(1, fitting))
        self._first, self._stop = (index.rows * number // lane.of for number in (lane.number, lane.number + 1))
        self._next: int = initial_state["row"] if initial_state else self._first
        self._drawn = Origins.from_pairs([])
        if initial_state and initial_state.get("of", index.rows) != index.rows:
            raise changed_data()

    def get_state(self) -> State:
        done = self._epoch + (self._next - self._first) / max(1, self._stop - self._first)
        return {"row": self._next, "of": self._data.index.rows, "done": done}

    def next(self) -> Places:
        if self._next >= self._stop:
            raise StopIteration
        drawn = self._drawn or self._draw()
        block = Places(drawn[: self._block_rows], self._epoch)
        self._drawn = drawn[self._block_rows :]
        self._next += len(block.origins)
        return self.checked(block)

    def _draw(self) -> Origins:
        """The next few whole blocks, since permuting costs little more for many rows than for one."""
        group = int(np.searchsorted(self._groups, self._next, "right")) - 1
        low, high = self._groups[group : group + 2].tolist()
        stop = min(high, self._stop, self._next + self._geometry.indices_at_once // self._block_rows * self._block_rows)
        rows = np.arange(self._next, stop)
        if self._data.options.shuffle:
            rows = low + permuted(
                key_of(self._key, group), high - low, rows - low, self._geometry.largest_sorted_permutation
            )
        slots = np.searchsorted(self._starts, rows, "right") - 1
        index, shards = self._data.index, self._order[slots]
        if index.is_remote:
            index.expect(self._lane, self._order[self._soon_wanted(group, slots, stop)].tolist())
        return index.origins(shards, rows - self._starts[slots])

    def _soon_wanted(self, group: int, slots: NDArray[np.intp], drawn_to: int) -> slice:
        """The shards of this group and, from its middle on, of the next. In file order, those drawn and a few more."""
        if not self._data.options.shuffle:
            return slice(slots[0], min(slots[-1] + 1 + _SHARDS_AHEAD, np.searchsorted(self._starts, self._stop)))
        low, high = self._groups[group : group + 2]
        if 2 * drawn_to > low + high and high < self._stop:
            high = self._groups[group + 2]
        return slice(*np.searchsorted(self._starts, [low, high]))


class Fetch(Map[Places, Records]):
    takes, gives = Places, Records

    def __init__(self, source: BaseNode[Places], data: Source[Options]) -> None:
        super().__init__(source)
        self._data = data

    def apply(self, item: Places) -> Records:
        records, kept = self._data.index.fetch(item.origins), []
        for number, record in enumerate(records):
            if isinstance(record, RecordError):
                reject(record)
            else:
                kept.append(number)
        if len(kept) == len(records):
            return Records(records, item.origins, item.epoch)
        return Records([records[number] for number in kept], item.origins.take(kept), item.epoch)
