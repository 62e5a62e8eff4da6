"""Records as they wait in a shuffle window."""

import marshal
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.arrays import joined
from tokenloom.schemas.items import RawRecords, offsets_of

_BYTES, _MARSHALLED, _AS_IT_IS = range(3)
_SMALL_RECORD = 128
"""Below so many bytes, a record's dict and strings take several times as much as the window allows for it."""
_SCALARS = {str, int, float, bool, type(None)}
Numbers = NDArray[np.integer[Any]]


class Waiting(NamedTuple):
    """They are arrays, which the garbage collector does not look inside, and the bytes of a block are one buffer.

    Many small buffers that are freed in shuffled order would slow every later allocation of the process.
    """

    holders: NDArray[np.object_]
    """For each record the buffer that it lies in, or else the record."""
    files: NDArray[np.object_]
    forms: Numbers
    starts: Numbers
    stops: Numbers
    positions: Numbers
    sizes: Numbers
    epoch: int

    @classmethod
    def of(cls, block: RawRecords) -> "Waiting":
        values, count = block.values, len(block.values)
        are_small = sum(block.sizes) < _SMALL_RECORD * count
        form = _form_for(values, are_small)
        if form == _AS_IT_IS:
            holders, edges = np.fromiter(values, object, count), np.zeros(count + 1, np.int64)
        else:
            values = values if form == _BYTES else list(map(marshal.dumps, values))
            holders, edges = np.empty(count, object), offsets_of(np.fromiter(map(len, values), np.int64, count))
            holders.fill(b"".join(values))
        files = np.fromiter(map(itemgetter(0), block.origins), object, count)
        positions = np.fromiter(map(itemgetter(1), block.origins), np.int64, count)
        sizes = np.fromiter(block.sizes, np.int64, count)
        if are_small:
            edges, positions, sizes = map(_narrow, (edges, positions, sizes))
        return cls(holders, files, np.full(count, form, np.int8), edges[:-1], edges[1:], positions, sizes, block.epoch)

    @classmethod
    def join(cls, parts: Sequence["Waiting"]) -> "Waiting":
        holders, files, *numbers, epochs = zip(*parts, strict=True)
        return cls._make([np.concatenate(holders), np.concatenate(files), *map(joined, numbers), epochs[0]])

    def block(self, chosen: NDArray[np.intp]) -> RawRecords:
        holders, files, forms, starts, stops, positions, sizes = (column[chosen].tolist() for column in self[:-1])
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
        return RawRecords(values, list(zip(files, positions, strict=True)), sizes, self.epoch)

    def free(self, chosen: NDArray[np.intp]) -> None:
        """Freeing a whole window's records at its end would hold up the other threads."""
        self.holders[chosen] = None


def _form_for(values: list[Any], are_small: bool) -> int:
    kinds = set(map(type, values))
    if kinds == {bytes}:
        return _BYTES
    if kinds != {dict} or not are_small:
        return _AS_IT_IS
    # marshal would take an array for its bytes.
    parts = chain.from_iterable(chain(values, map(dict.values, values)))
    return _MARSHALLED if _SCALARS.issuperset(map(type, parts)) else _AS_IT_IS


def _narrow(numbers: Numbers) -> Any:
    return numbers.astype(np.int32) if numbers.max() < 1 << 31 else numbers
