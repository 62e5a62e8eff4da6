"""Shuffling raw records, before the costly steps, so that a resume repeats none of those."""

from itertools import chain, pairwise

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.storage.reading import BLOCK_BYTES
from tokenloom.schemas.items import RawRecords, offsets_of

# Python's own bytes for each record held, which would outweigh tiny records.
_OVERHEAD = 64


class Shuffle(Window[RawRecords, RawRecords]):
    """Permutes each window of about `window_bytes`, and serves it in blocks."""

    takes = gives = RawRecords
    within_epoch = True

    def __init__(self, source: BaseNode[RawRecords], window_bytes: int, key: int = 0) -> None:
        super().__init__(source, window_bytes)
        self._key = key

    def size(self, item: RawRecords) -> int:
        return sum(item.sizes) + _OVERHEAD * len(item.sizes)

    def cut(self, items: list[RawRecords], skip: int, last: bool) -> tuple[list[RawRecords], int]:
        window = RawRecords(
            list(chain.from_iterable(item.values for item in items)),
            list(chain.from_iterable(item.origins for item in items)),
            list(chain.from_iterable(item.sizes for item in items)),
            items[0].epoch,
        )
        order = permutation(key_of(self._key, window.epoch, self.mark), len(window.values))
        self.mark += 1
        starts = offsets_of(np.array(window.sizes, np.int64)[order] + _OVERHEAD)
        edges = np.unique(np.searchsorted(starts, [*range(0, starts[-1], BLOCK_BYTES), starts[-1]]))
        return [window.take(order[a:b].tolist()) for a, b in pairwise(edges)], int(starts[-1])
