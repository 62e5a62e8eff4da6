"""Records as they wait in a shuffle window."""

import marshal
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from tokenloom.nodes.core.arrays import joined
from tokenloom.schemas.items import RawRecords, offsets_of
from tokenloom.schemas.origins import Origins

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
