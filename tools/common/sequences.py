"""Any graph's batch in one form: sequences of ids, with their loss, padding and documents."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.schemas.batch import IGNORE_INDEX, Batch
from tokenloom.schemas.errors import OptionError

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

Mask = NDArray[np.bool_]


@dataclass
class Sequences:
    """Arrays are [N, L]. A row of the batch is one sequence, or two for a pair, or one for each context in RePlug."""

    ids: NDArray[Any]
    real: Mask
    """False on padding."""
    loss: Mask
    """The tokens that the model learns to predict from this sequence."""
    starts: Mask
    """Where a document, or a piece of one, begins."""
    rows: NDArray[np.intp]
    """The row that each sequence belongs to."""

    def lengths(self) -> NDArray[np.intp]:
        """The tokens in each document or piece."""
        return np.diff(np.flatnonzero(self.starts[self.real]), append=np.count_nonzero(self.real))


def sequences_of(batch: Batch, loader: "Loader") -> Sequences:
    """A filler counts as all padding. Of an encoder-decoder batch, these are the decoder's."""
    size = len(batch.info.filler)
    needed = {"input_ids"} if loader.assembly.form.rows_are == "prompts" else {"input_ids", "labels"}
    if not (batch.keys() >= needed or "input_tokens" in batch):
        raise OptionError(f"This command reads input_ids and labels, but the batch has {', '.join(batch)}.")
    if batch.info.objective == "encoder_decoder":
        labels = np.asarray(batch["labels"])
        real = labels != IGNORE_INDEX
        return Sequences(labels, real, real, real & (real.cumsum(axis=1) == 1), np.arange(size))
    ids = np.asarray(batch["input_tokens" if "input_tokens" in batch else "input_ids"])
    rows = np.repeat(np.arange(size), ids.shape[1]) if ids.ndim == 3 else np.arange(len(ids)) % size
    ids = ids.reshape(len(rows), -1)
    loss = _loss(batch, loader).reshape(ids.shape)
    if "attention_mask" in batch:
        real = np.asarray(batch["attention_mask"]).reshape(ids.shape) != 0
    else:
        real = _before_padding(ids, loss, _pad_id(loader))
    real[np.array(batch.info.filler)[rows]] = False
    starts = _later_starts(batch, ids, loader)
    starts[np.arange(len(ids)), real.argmax(axis=1)] = True
    return Sequences(ids, real, loss & real, starts & real, rows)


def encoder_side(batch: Batch) -> tuple[NDArray[Any], Mask] | None:
    """What goes to an encoder, as [rows, contexts, length], and which of it is no padding."""
    if batch.info.objective == "encoder_decoder":
        ids = np.asarray(batch["input_ids"])[:, None]
        return ids, np.asarray(batch["attention_mask"])[:, None] != 0 if "attention_mask" in batch else np.ones(
            ids.shape, np.bool_
        )
    if "encoder_input_ids" in batch:
        return np.asarray(batch["encoder_input_ids"]), np.asarray(batch["encoder_attention_mask"]) != 0
    return None


def _loss(batch: Batch, loader: "Loader") -> Mask:
    if "loss_masks" in batch:
        loss = np.roll(np.asarray(batch["loss_masks"]) != 0, 1, axis=-1)
    elif "labels" not in batch:
        loss = np.zeros(batch["input_ids"].shape, np.bool_)
    else:
        loss = np.asarray(batch["labels"]) != loader.assembly.form.ignore_index
    if batch.info.objective == "causal":
        loss[..., 0] = False
    return np.asarray(loss, np.bool_)


def _before_padding(ids: NDArray[Any], loss: Mask, pad_id: int | None) -> Mask:
    """Without a mask, padding is the run of pad ids without loss at a row's end."""
    real = np.ones(ids.shape, np.bool_)
    for row in np.flatnonzero(~loss[:, -1] & (ids[:, -1] == (pad_id or 0))):
        content = np.flatnonzero(loss[row] | (ids[row] != (pad_id or 0)))
        real[row, content[-1] + 1 if len(content) else 0 :] = False
    return real


def _later_starts(batch: Batch, ids: NDArray[Any], loader: "Loader") -> Mask:
    if "position_ids" in batch and loader.assembly.form.isolates:
        positions = np.asarray(batch["position_ids"]).reshape(-1, *ids.shape)[0]
        jumps: Mask = np.diff(positions, prepend=positions[:, :1]) != 1
        return jumps
    starts = np.zeros(ids.shape, np.bool_)
    if len(ids) == len(batch.info.places):
        # Only special tokens show where the records of such a row meet.
        joined = [len(places) > 1 for places in batch.info.places]
        eos_id, prefix = _eos_id(loader), loader.encoder.prefix if loader.encoder else []
        starts[joined, 1:] = _first_of_each_run(ids[joined], eos_id)[:, :-1]
        if prefix and prefix[0] != eos_id:
            starts[joined] |= _first_of_each_run(ids[joined], prefix[0])
    return starts


def _first_of_each_run(ids: NDArray[Any], token: int | None) -> Mask:
    found: Mask = ids == token
    found[:, 1:] &= ~found[:, :-1]
    return found


def _eos_id(loader: "Loader") -> int | None:
    own = loader.assembly.form.eos_id
    return loader.encoder.eos_id if own is None and loader.encoder else own


def _pad_id(loader: "Loader") -> int | None:
    own = loader.assembly.form.pad_id
    return loader.encoder.pad_id if own is None and loader.encoder else own
