"""Short digests, by which a state knows what it cannot hold."""

import json
from collections.abc import Iterable, Sequence
from functools import reduce
from hashlib import sha256
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from tokenloom.schemas.columns import ORIGINS, Columns
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.rows import Row, Rows


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def digest_of_files(files: Iterable[DataFile]) -> str:
    """By relative path and size, so that the data may move."""
    return digest_of_listing([(file.name, file.size) for file in files])


def digest_of_listing(names_and_sizes: list[tuple[str, int]]) -> str:
    return digest(json.dumps(names_and_sizes))


def checksum_of(array: NDArray[Any], start: int = 0) -> int:
    return crc32(np.ascontiguousarray(array).data, start)


def checksum_of_items(items: Sequence[Any]) -> int:
    """Of the arrays of documents and of rows, and of where rows and records lie in their files."""
    if isinstance(items, Rows) or (items and isinstance(items[0], Row)):
        columns = Rows.of(items).columns
        start, arrays = crc32(repr(_first_positions(columns)).encode()), _arrays_by_row(columns)
    else:
        start, arrays = 0, [array for item in items for array in _arrays_in(item)]
    # Objects and dates have no buffer to read.
    if unread := {kind for kind in set(map(attrgetter("dtype"), arrays)) if kind.hasobject or kind.kind in "mM"}:
        arrays = [array for array in arrays if array.dtype not in unread]
    return reduce(lambda before, array: crc32(array, before), map(np.ascontiguousarray, arrays), start)


def _first_positions(columns: Columns) -> list[int]:
    holders, starts, stops = columns.spans(ORIGINS)
    starts, holders = starts[starts < stops], holders[starts < stops].tolist()
    if len(set(map(id, holders))) == 1:
        positions: list[int] = holders[0].positions[starts].tolist()
        return positions
    return [origins[start][1] for origins, start in zip(holders, starts.tolist(), strict=True)]


def _arrays_by_row(columns: Columns) -> list[NDArray[Any]]:
    """In the order of each row's fields."""
    names = [name for name in columns.names[1:] if name != "pieces"]
    parts: list[Iterable[Any]] = [zip(*map(columns.views, names), strict=True)] if names else []
    if any(others := columns.others()):
        parts.insert(0, (fields.values() if fields else () for fields in others))
    values = list(chain.from_iterable(chain.from_iterable(zip(*parts, strict=True))))
    return list(compress(values, map(isinstance, values, repeat(np.ndarray))))


def _arrays_in(block: Any) -> list[NDArray[Any]]:
    if isinstance(block, Documents):
        return [block.ids] if block.loss is None else [block.ids, block.loss]
    return [block.origins.positions] if isinstance(block, Records) else []
