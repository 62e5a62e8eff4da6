"""Shuffling raw records, before the costly steps, so that a resume repeats none of those."""

import marshal
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from operator import getitem
from typing import Any, NamedTuple, cast

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.digests import checksum_of
from tokenloom.nodes.core.keys import key_of, keyed, permutation
from tokenloom.nodes.core.node import State
from tokenloom.nodes.core.window import Window, changed_data
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import RawRecords, offsets_of
from tokenloom.schemas.origins import Origins

_BYTES, _MARSHALLED, _AS_IT_IS = range(3)
_SMALL_RECORD = 128
"""Below so many bytes, a record's dict and strings take several times as much as the window allows for it."""
_SCALARS = {str, int, float, bool, type(None)}
Numbers = NDArray[np.integer[Any]]
_BLOCKS_AT_ONCE = 8
"""In a checksum, which copies their places."""


class Waiting(NamedTuple):
    """They are arrays, which the garbage collector does not look inside, and the bytes of a block are one buffer.

    Many small buffers that are freed in shuffled order would slow every later allocation of the process.
    """

    holders: NDArray[np.object_]
    """For each record the buffer that it lies in, or else the record."""
    forms: Numbers
    starts: Numbers
    stops: Numbers
    sizes: Numbers
    origins: Origins
    epoch: int
    content: int = 0
    """A checksum of one block's records that are bytes."""

    @classmethod
    def of(cls, block: RawRecords) -> "Waiting":
        values, count = block.values, len(block.values)
        are_small = sum(block.sizes) < _SMALL_RECORD * count
        kinds = set(map(type, values))
        form = _form_for(values, kinds, are_small)
        if form == _AS_IT_IS:
            holders, edges = np.fromiter(values, object, count), np.zeros(count + 1, np.int64)
        else:
            values = values if form == _BYTES else list(map(marshal.dumps, values))
            holders, edges = np.empty(count, object), offsets_of(np.fromiter(map(len, values), np.int64, count))
            holders.fill(b"".join(values))
        sizes = np.fromiter(block.sizes, np.int64, count)
        if are_small:
            edges, sizes = _narrow(edges), _narrow(sizes)
        content = 0
        if bytes in kinds:
            content = crc32(holders[0] if form == _BYTES else b"".join(one for one in values if type(one) is bytes))
        forms, origins = np.full(count, form, np.int8), block.origins
        return cls(holders, forms, edges[:-1], edges[1:], sizes, origins, block.epoch, content)

    @classmethod
    def join(cls, parts: Sequence["Waiting"]) -> "Waiting":
        holders, *numbers, origins, epochs, _ = zip(*parts, strict=True)
        forms, starts, stops, sizes = map(joined, numbers)
        return cls(np.concatenate(holders), forms, starts, stops, sizes, Origins.join(origins), epochs[0])

    def block(self, chosen: NDArray[np.intp]) -> RawRecords:
        columns = self.holders, self.forms, self.starts, self.stops, self.sizes
        holders, forms, starts, stops, sizes = (column[chosen].tolist() for column in columns)
        spans, found = map(slice, starts, stops), set(forms)
        pieces: Iterator[Any] = map(getitem, holders, spans)
        if found == {_AS_IT_IS}:
            values = holders
        elif found == {_BYTES}:
            values = list(pieces)
        elif found == {_MARSHALLED}:
            values = list(map(marshal.loads, pieces))
        else:
            values = [
                one if form == _AS_IT_IS else one[span] if form == _BYTES else marshal.loads(one[span])
                for one, span, form in zip(holders, spans, forms, strict=True)
            ]
        return RawRecords(values, self.origins.take(chosen), sizes, self.epoch)

    def free(self, chosen: NDArray[np.intp]) -> None:
        """Freeing a whole window's records at its end would hold up the other threads."""
        self.holders[chosen] = None


def _form_for(values: list[Any], kinds: set[type], are_small: bool) -> int:
    if kinds == {bytes}:
        return _BYTES
    if kinds != {dict} or not are_small:
        return _AS_IT_IS
    # marshal would take an array for its bytes.
    parts = chain.from_iterable(chain(values, map(dict.values, values)))
    return _MARSHALLED if _SCALARS.issuperset(map(type, parts)) else _AS_IT_IS


def _narrow(numbers: Numbers) -> Any:
    return numbers.astype(np.int32) if numbers.max() < 1 << 31 else numbers


class _Blocks(Sequence[RawRecords]):
    """A window's outputs, each made when it is wanted."""

    def __init__(self, window: Waiting, parts: list[NDArray[np.intp]]) -> None:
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
        return int(item.sizes.sum()) + self._overhead * len(item.sizes)

    def checksum(self, items: list[Waiting]) -> int:
        """Of each record's file, position and size, and of the content of those that are bytes."""
        digest = 0
        for at in range(0, len(items), _BLOCKS_AT_ONCE):
            some = items[at : at + _BLOCKS_AT_ONCE]
            names, positions = keyed(Origins.join(item.origins for item in some), lambda file: key_of(file.name))
            contents = np.array([item.content for item in some], np.int64)
            columns = [names.view(np.int64), positions, contents, *(item.sizes for item in some)]
            digest = checksum_of(joined(columns, np.int64), digest)
        return digest

    def part_in(self, outputs: int) -> float:
        return self._parts[outputs]

    def cut(self, items: list[Waiting], skip: int, last: bool) -> tuple[_Blocks, int]:
        order = permutation(key_of(self._key, items[0].epoch, self.mark), sum(len(item.sizes) for item in items))
        self.mark += 1
        starts = offsets_of(joined([item.sizes for item in items], np.int64)[order] + self._overhead)
        edges = np.unique(np.searchsorted(starts, [*range(0, starts[-1], self.block_bytes), starts[-1]]))
        self._parts: list[float] = (starts[edges] / max(1, starts[-1])).tolist()
        used = int(starts[-1])
        del starts  # The records are held twice while they are joined.
        return _Blocks(Waiting.join(items), [order[a:b] for a, b in pairwise(edges)]), used
