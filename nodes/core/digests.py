"""Short digests, by which a state knows what it cannot hold."""

import json
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.rows import Row


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def digest_of_files(files: Iterable[DataFile]) -> str:
    """By relative path and size, so that the data may move."""
    return digest(json.dumps([(file.name, file.size) for file in files]))


def checksum_of(array: NDArray[Any], start: int = 0) -> int:
    return crc32(np.ascontiguousarray(array).data, start)


def checksum_of_items(items: Sequence[Any]) -> int:
    """Of the arrays of documents and of rows, and of where rows and records lie in their files."""
    if items and isinstance(items[0], Row):
        start = crc32(repr([row.origins[0][1] for row in items if row.origins]).encode())
        arrays = [value for row in items for value in row.fields.values() if isinstance(value, np.ndarray)]
    else:
        start, arrays = 0, [array for item in items for array in _arrays_in(item)]
    for array in arrays:
        if not array.dtype.hasobject and array.dtype.kind not in "mM":  # Objects and dates have no buffer to read.
            start = checksum_of(array, start)
    return start


def _arrays_in(block: Any) -> list[NDArray[Any]]:
    if isinstance(block, Documents):
        return [block.ids] if block.loss is None else [block.ids, block.loss]
    return [block.origins.positions] if isinstance(block, Records) else []
