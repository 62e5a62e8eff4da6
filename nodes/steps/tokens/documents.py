"""Building blocks of documents from their ids, with BOS and EOS put around all at once."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Documents, offsets_of

IdArray = NDArray[np.integer[Any]]
Frame = tuple[list[int], list[int]]
"""The ids that go before a document, and those that go after it."""
Flags = NDArray[np.bool_]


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


class _Side(NamedTuple):
    ids: list[int]
    at_end: bool
    documents: Flags
    """Those that get it."""


def framed(block: Documents, frames: Sequence[tuple[Frame, Flags]]) -> Documents:
    """Each frame comes with the documents that it is for, which may be empty still.

    An empty one gets no frame, and none gets a BOS or EOS that it has already. An added EOS has loss if
    the token before it has.
    """
    sides = [
        _side(block, ids, at_end, documents)
        for frame, documents in frames
        for at_end, ids in zip((False, True), frame, strict=True)
        if ids and documents.any()
    ]
    if not sides:
        return block
    offsets = offsets_of(np.diff(block.offsets) + sum(len(side.ids) * side.documents for side in sides))
    ids, is_own = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], np.bool_)
    for side in sides:
        firsts = offsets[1:] - len(side.ids) if side.at_end else offsets[:-1]
        places = firsts[side.documents, None] + np.arange(len(side.ids))
        ids[places], is_own[places] = side.ids, False
    ids[is_own] = block.ids
    loss = None if block.loss is None else _loss_of(block.loss, is_own, offsets)
    return Documents(ids, offsets, block.origins, block.epoch, loss)


def _side(block: Documents, ids: list[int], at_end: bool, documents: Flags) -> _Side:
    needless = block.offsets[1:] == block.offsets[:-1]
    if len(ids) == 1 and len(block.ids):
        needless |= block.ids.take(block.offsets[1:] - 1 if at_end else block.offsets[:-1], mode="clip") == ids[0]
    return _Side(ids, at_end, documents & ~needless)


def _loss_of(own: Flags, is_own: Flags, offsets: NDArray[np.int64]) -> Flags:
    """An added token takes the flag of its document's nearest own one."""
    before: NDArray[np.int64] = np.cumsum(is_own) - is_own
    firsts: NDArray[np.int64] = np.repeat(before.take(offsets[:-1], mode="clip"), np.diff(offsets))
    loss: Flags = own[np.where(is_own, before, np.maximum(before - 1, firsts))]
    return loss


def frame_of_text(
    encoder: Encoder, frame: str, add_bos: bool | None, add_eos: bool | None, eos_id: int | None
) -> Frame:
    if frame == "tokenizer":
        start, end = document_frame(encoder, bool(add_bos), bool(add_eos), eos_id)
        return encoder.prefix if add_bos is None else start, encoder.suffix if add_eos is None else end
    if frame == "bos_eos" and add_bos is None:
        add_bos = encoder.bos_id is not None
    return document_frame(encoder, add_bos, add_eos is not False, eos_id)


def document_frame(encoder: Encoder | None, add_bos: bool | None, add_eos: bool, eos_id: int | None = None) -> Frame:
    """BOS, for None if the tokenizer adds one itself, and EOS."""
    own_eos = [eos_id] if add_eos and eos_id is not None else []
    if encoder is None:
        if add_bos or (add_eos and not own_eos):
            raise OptionError("add_bos and add_eos need a tokenizer, to know those ids.")
        return [], own_eos
    if add_bos is None:
        add_bos = encoder.bos_id in encoder.prefix
    return (
        [encoder.need("bos", ", or add_bos=False")] if add_bos else [],
        own_eos or ([encoder.need("eos", ", or add_eos=False")] if add_eos else []),
    )
