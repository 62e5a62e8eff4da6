"""Keyed randomness. It depends on no generator's state and on no library's version, so streams never drift."""

from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.schemas.columns import ORIGINS
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Row, Rows

Integers = NDArray[np.integer[Any]]


def key_of(*parts: int | str) -> int:
    return int.from_bytes(blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=8).digest())


def random_for(item: Row | Rows | Records | Documents, seed: int, purpose: str, size: int = 1) -> NDArray[np.float64]:
    """Random numbers in [0, 1): `size` for a row, or [n, size] for a block of n records, documents or rows.

    They depend on the seed, the purpose, the source, the epoch and the place in the data alone. So they are new in each
    epoch, and the same on any rank and after any resume. Give each use of them a `purpose` of its own.
    """
    if isinstance(item, Row):
        return uniform(_key_of_row(seed, purpose, item.origins, item.epoch, item.offset), np.arange(size))
    if isinstance(item, Rows):
        rows = item.columns
        about = rows.views(ORIGINS), rows.number("epoch").tolist(), rows.number("offset").tolist()
        keys = np.fromiter(map(partial(_key_of_row, seed, purpose), *about), np.uint64, len(rows))
        return uniform(keys[:, None], np.arange(size))
    of_records = hashes(*keyed(item.origins, lambda file: key_of(seed, purpose, file.source, item.epoch, file.name)))
    return uniform(of_records[:, None], np.arange(size))


def _key_of_row(seed: int, purpose: str, origins: Origins, epoch: int, offset: int) -> int:
    if not origins:  # A filler may come from nowhere.
        return key_of(seed, purpose, offset)
    file, position = origins[0]
    return key_of(seed, purpose, file.source, epoch, file.name, position, offset)


def keyed(origins: Origins, key_for: Callable[[DataFile], int]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Each record's key, made once for its file, and its position: the arguments of `hashes` or `uniform`."""
    origins = origins.compact()
    return np.array(list(map(key_for, origins.files)), np.uint64)[origins.numbers], origins.positions


def hashes(key: int | NDArray[np.uint64], values: Integers) -> NDArray[np.uint64]:
    """SplitMix64 (Steele, Lea and Flood, 2014) of each value. Distinct values give distinct hashes."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: NDArray[np.uint64] = mixed ^ (mixed >> np.uint64(31))
    return result


def uniform(key: int | NDArray[np.uint64], values: Integers) -> NDArray[np.float64]:
    """A number in [0, 1) for each value."""
    return (hashes(key, values) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permutation(key: int, size: int) -> NDArray[np.intp]:
    return np.argsort(hashes(key, np.arange(size)))


def permuted(key: int, size: int, indices: Integers, largest_sorted: int) -> NDArray[np.int64]:
    """Some entries of a permutation of range(size), which may be too large to hold."""
    if size <= largest_sorted:
        return permutation(key, size)[indices].astype(np.int64)
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = hashes(key, np.arange(4)).tolist()
    values = indices.astype(np.uint64)
    outside = np.arange(len(values))
    # A Feistel network permutes a power of four. Walking on from results past `size` keeps it a permutation.
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (hashes(round_key, right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
