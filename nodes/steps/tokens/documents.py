"""Building blocks of documents from their ids."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.ledger import count
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Documents, offsets_of

IdArray = NDArray[np.integer[Any]]


def documents_of(
    parts: Sequence[Sequence[IdArray]],
    origins: Sequence[Place],
    epoch: int,
    *,
    min_length: int = 0,
    losses: Sequence[Sequence[NDArray[np.bool_]]] | None = None,
    extras: list[dict[str, Any]] | None = None,
) -> Documents:
    """Joins each document's parts, and drops and counts the documents that are empty or below `min_length`."""

    def flat(columns: Sequence[Sequence[NDArray[Any]]], dtype: type) -> NDArray[Any]:
        return joined([array for document in columns for array in document if len(array)], dtype)

    offsets = offsets_of([sum(map(len, document)) for document in parts])
    loss = None if losses is None else flat(losses, np.bool_)
    return long_enough(Documents(flat(parts, np.int32), offsets, origins, epoch, loss, extras), min_length)


def long_enough(block: Documents, min_length: int) -> Documents:
    """Drops and counts the documents that are empty or below `min_length`."""
    lengths = np.diff(block.offsets)
    kept = lengths >= max(1, min_length)
    if kept.all():
        return block
    count("dropped/empty", int(np.count_nonzero(lengths == 0)))
    count("dropped/too_short", int(np.count_nonzero(lengths[~kept])))
    tokens = np.repeat(kept, lengths)
    return Documents(
        block.ids[tokens],
        offsets_of(lengths[kept]),
        block.origins.take(np.flatnonzero(kept)),
        block.epoch,
        None if block.loss is None else block.loss[tokens],
        None if block.extras is None else list(compress(block.extras, kept)),
    )
