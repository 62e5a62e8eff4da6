"""Building blocks of documents from their ids."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.ledger import count
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Documents, offsets_of

IdArray = NDArray[np.integer[Any]]


def unjoin(ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> list[NDArray[np.int32]]:
    """A view of each text's ids."""
    edges = offsets.tolist()
    return [ids[start:stop] for start, stop in pairwise(edges)]


def documents_of(
    parts: Sequence[Sequence[IdArray]],
    origins: list[Place],
    epoch: int,
    *,
    min_length: int = 0,
    losses: Sequence[Sequence[NDArray[np.bool_]]] | None = None,
    extras: list[dict[str, Any]] | None = None,
) -> Documents:
    """Joins each document's parts, and drops and counts the documents that are empty or below `min_length`."""
    lengths = [sum(map(len, document)) for document in parts]
    kept = [i for i, length in enumerate(lengths) if length and length >= min_length]
    count("dropped/empty", lengths.count(0))
    count("dropped/too_short", len(lengths) - len(kept) - lengths.count(0))

    def flat(columns: Sequence[Sequence[NDArray[Any]]], dtype: type) -> NDArray[Any]:
        return joined([array for i in kept for array in columns[i] if len(array)], dtype)

    return Documents(
        flat(parts, np.int32),
        offsets_of([lengths[i] for i in kept]),
        [origins[i] for i in kept],
        epoch,
        None if losses is None else flat(losses, np.bool_),
        None if extras is None else [extras[i] for i in kept],
    )
