"""How records wait in a shuffle window: as few objects as may be, since the garbage collector walks those."""

import marshal
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from operator import attrgetter, getitem
from typing import Any

import numpy as np
from isal.isal_zlib import crc32
from msgspec import Struct
from numpy.typing import NDArray

from tokenloom.nodes.core.digests import checksum_of
from tokenloom.nodes.core.keys import key_of
from tokenloom.schemas.items import Packed, RawRecords, offsets_of
from tokenloom.schemas.origins import Origins

_DTYPES = [None, *(np.dtype(f"{order}{kind}{width}") for order in "<>" for kind in "ui" for width in (1, 2, 4, 8))]
_FORM_OF = {dtype: form for form, dtype in enumerate(_DTYPES)}
"""The forms of records that may be `Packed`."""
_BYTES, _MARSHALLED, _AS_IT_IS = _FORM_OF[None], -1, -2
_SMALL_RECORD = 128
"""Below so many bytes, a record's dict and strings take several times as much as the window allows for it."""
_SMALL_BLOCK, _LONG_RECORD = 16 << 10, 2 << 10
_SCALARS = {str, int, float, bool, type(None)}
_BLOCKS_AT_ONCE = 8
"""In a checksum, which copies their places."""


class Waiting(Struct, gc=False):
    """One block. It takes no call to numpy, since a block may be a file's only record.

    Its bytes are one buffer: many small ones that are freed in shuffled order would slow every later allocation.
    """

    holder: Any
    """The buffer in which the records lie end to end, or else the records."""
    form: int
    lengths: bytes
    """In the buffer. They and the sizes are int64."""
    sizes: bytes
    total_size: int
    content: int
    """A checksum of the records that are bytes."""
    origins: Origins
    epoch: int

    @property
    def count(self) -> int:
        return len(self.sizes) // 8

    @classmethod
    def of(cls, block: RawRecords) -> "Waiting":
        values, total_size = block.values, sum(block.sizes)
        sizes = array("q", block.sizes).tobytes()
        holder: Any
        if isinstance(values, Packed):
            holder, form, lengths = values.data, _FORM_OF[values.dtype], values.lengths.tobytes()
        elif (form := _form_for(values, total_size < _SMALL_RECORD * len(values))) == _AS_IT_IS:
            holder, lengths = values, sizes
        else:
            parts = values if form == _BYTES else list(map(marshal.dumps, values))
            holder, lengths = b"".join(parts), array("q", list(map(len, parts))).tobytes()
        content = crc32(holder) if form == _BYTES else 0
        if form == _AS_IT_IS and bytes in set(map(type, values)):
            content = crc32(b"".join(one for one in values if type(one) is bytes))
        lengths = sizes if lengths == sizes else lengths
        return cls(holder, form, lengths, sizes, total_size, content, block.origins, block.epoch)


def _form_for(values: list[Any], are_small: bool) -> int:
    kinds = set(map(type, values))
    if kinds == {bytes}:
        return _BYTES
    if kinds != {dict} or not are_small:
        return _AS_IT_IS
    # marshal would take an array for its bytes.
    parts = chain.from_iterable(chain(values, map(dict.values, values)))
    return _MARSHALLED if _SCALARS.issuperset(map(type, parts)) else _AS_IT_IS


class Gathered:
    """A window's blocks, with an entry for each record in each array."""

    def __init__(self, blocks: Sequence[Waiting]) -> None:
        forms, lengths, sizes = ([*map(attrgetter(name), blocks)] for name in ("form", "lengths", "sizes"))
        counts = np.array([block.count for block in blocks])
        firsts = offsets_of(counts)
        self._origins, self._epoch = Origins.join(block.origins for block in blocks), blocks[0].epoch
        self.sizes = _numbers(sizes)
        self._lengths = self.sizes if lengths == sizes else _numbers(lengths)
        ends = offsets_of(self._lengths)
        ends[:-1] -= np.repeat(ends[firsts[:-1]], counts)
        self._starts = _narrow(ends[:-1])
        del ends
        self._forms = np.repeat(np.array(forms, np.int8), counts)
        self._holders = np.repeat(np.fromiter(map(_to_slice, blocks), object, len(blocks)), counts)
        """For each record the buffer that it lies in, or else the record."""
        if _AS_IT_IS in forms:
            whole = chain.from_iterable(block.holder for block in blocks if block.form == _AS_IT_IS)
            self._holders[self._forms == _AS_IT_IS] = np.fromiter(whole, object)
        self.checksum = self._checksum(firsts, np.array([block.content for block in blocks], np.int64))

    def _checksum(self, firsts: NDArray[np.int64], contents: NDArray[np.int64]) -> int:
        """Of each record's file, position and size, and of the content of those that are bytes."""
        names = np.array([key_of(file.name) for file in self._origins.files], np.uint64)
        numbers, positions, digest = self._origins.numbers, self._origins.positions, 0
        for group, (start, stop) in enumerate(pairwise([*firsts[:-1:_BLOCKS_AT_ONCE].tolist(), firsts[-1]])):
            own = contents[group * _BLOCKS_AT_ONCE : (group + 1) * _BLOCKS_AT_ONCE]
            sizes = self.sizes[start:stop].astype(np.int64)
            for column in names[numbers[start:stop]], positions[start:stop], own, sizes:
                digest = checksum_of(column, digest)
        return digest

    def block(self, chosen: NDArray[np.intp]) -> RawRecords:
        holders, forms = self._holders[chosen].tolist(), self._forms[chosen]
        starts, lengths = self._starts[chosen], self._lengths[chosen]
        spans = map(slice, starts.tolist(), np.add(starts, lengths, dtype=np.int64).tolist())
        form = int(forms[0])
        pieces: Iterator[Any] = map(getitem, holders, spans)
        values: Sequence[Any]
        if (forms != form).any():
            values = list(map(_value, holders, spans, forms.tolist()))
        elif form == _AS_IT_IS:
            values = holders
        elif form == _MARSHALLED:
            values = list(map(marshal.loads, pieces))
        else:
            # In one call the copies wait for memory side by side.
            values = Packed(b"".join(pieces), lengths.astype(np.int64), _DTYPES[form])
        return RawRecords(values, self._origins.take(chosen), self.sizes[chosen].tolist(), self._epoch)

    def free(self, chosen: NDArray[np.intp]) -> None:
        """Freeing a whole window's records at its end would hold up the other threads."""
        self._holders[chosen] = None


def _to_slice(block: Waiting) -> Any:
    """A view spares a copy, but so many views of short records would set off full garbage collections."""
    has_long_records = block.form != _AS_IT_IS and len(block.holder) > max(_SMALL_BLOCK, _LONG_RECORD * block.count)
    return memoryview(block.holder) if has_long_records else block.holder


def _value(holder: Any, span: slice, form: int) -> Any:
    if form == _AS_IT_IS:
        return holder
    if form == _BYTES:
        return bytes(holder[span])
    if form == _MARSHALLED:
        return marshal.loads(holder[span])
    return {"input_ids": np.frombuffer(bytes(holder[span]), _DTYPES[form])}


def _numbers(parts: Sequence[bytes]) -> NDArray[np.integer[Any]]:
    return _narrow(np.frombuffer(b"".join(parts), np.int64))


def _narrow(numbers: NDArray[np.int64]) -> NDArray[np.integer[Any]]:
    return numbers.astype(np.int32) if numbers.max(initial=0) < 1 << 31 else numbers
