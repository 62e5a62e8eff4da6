"""Shuffling raw records, before the costly steps, so that a resume repeats none of those."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.node import State
from tokenloom.nodes.core.window import Window, changed_data
from tokenloom.nodes.io.records.waiting import Gathered, Waiting
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import RawRecords, offsets_of


class _Blocks(Sequence[RawRecords]):
    """A window's outputs, each made when it is wanted."""

    def __init__(self, window: Gathered, parts: list[NDArray[np.intp]]) -> None:
        self.window, self.parts = window, parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, number: Any) -> Any:
        return self.window.block(self.parts[number])


class Shuffle(Window[Any, RawRecords]):
    """Permutes each window of about `window_bytes`, and serves it in blocks."""

    takes = gives = RawRecords
    within_epoch = True

    def __init__(
        self,
        source: BaseNode[RawRecords],
        window_bytes: int,
        key: int = 0,
        *,
        block_bytes: int | None = None,
        geometry: Geometry = GEOMETRY,
    ) -> None:
        super().__init__(source, window_bytes)
        self._key, self._overhead = key, geometry.record_overhead
        self.block_bytes = block_bytes or geometry.block_bytes

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if self._served > len(self._outputs):  # Its records were served in other blocks.
            raise changed_data()

    def pull(self) -> Waiting:
        return Waiting.of(super().pull())

    def next(self) -> RawRecords:
        block = super().next()
        blocks = cast(_Blocks, self._outputs)
        blocks.window.free(blocks.parts[self._served - 1])
        return block

    def size(self, item: Waiting) -> int:
        return item.total_size + self._overhead * item.count

    def checksum(self, items: list[Waiting]) -> int:
        return self._checksum

    def part_in(self, outputs: int) -> float:
        return self._parts[outputs]

    def cut(self, items: list[Waiting], skip: int, last: bool) -> tuple[_Blocks, int]:
        window = Gathered(items)
        order = permutation(key_of(self._key, items[0].epoch, self.mark), len(window.sizes))
        self.mark += 1
        starts = offsets_of(np.add(window.sizes[order], self._overhead, dtype=np.int64))
        edges = np.unique(np.searchsorted(starts, [*range(0, starts[-1], self.block_bytes), starts[-1]]))
        self._parts: list[float] = (starts[edges] / max(1, starts[-1])).tolist()
        self._checksum = window.checksum
        return _Blocks(window, [order[a:b] for a, b in pairwise(edges)]), int(starts[-1])
