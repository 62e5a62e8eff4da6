"""Finding room in a batch for the tokens of an item that must change nothing."""

from typing import Any

import torch
from torch.nn.functional import pad

from tokenloom.schemas.batch import IGNORE_INDEX


def with_idle_ids(
    batch: dict[str, Any], token: int, length: int, pad_id: int, multiple: int
) -> tuple[dict[str, Any], int]:
    """And the line that has them. They take the place of padding, of which the batch gets more if it has too little."""
    is_packed = "attention_mask" not in batch
    is_left = not is_packed and "position_ids" in batch
    is_free = batch["input_ids"] == pad_id
    is_free &= batch["labels"] == IGNORE_INDEX if is_packed else batch["attention_mask"] == 0
    room = (is_free if is_left else is_free.flip(1)).cumprod(1).sum(1)
    line = int(room.argmax())
    if (lacking := length - int(room[line])) > 0:
        batch = _wider(batch, lacking + -lacking % multiple, pad_id, is_left)
    ids = batch["input_ids"].clone()
    ids[line, slice(length) if is_left else slice(-length, None)] = token
    return batch | {"input_ids": ids}, line


def _wider(batch: dict[str, Any], more: int, pad_id: int, is_left: bool) -> dict[str, Any]:
    """In a packed row, the last piece grows."""
    width = batch["input_ids"].shape[1]
    fills = {"input_ids": pad_id, "labels": IGNORE_INDEX, "shift_labels": IGNORE_INDEX}
    fills |= dict.fromkeys(("attention_mask", "loss_mask", "position_ids", "seq_idx"), 0)
    sides = (more, 0) if is_left else (0, more)
    wider = batch | {name: pad(batch[name], sides, value=fill) for name, fill in fills.items() if name in batch}
    if "attention_mask" not in batch:
        wider["position_ids"][:, width:] = batch["position_ids"][:, -1:] + torch.arange(1, more + 1)
    if "seq_idx" in batch:
        wider["seq_idx"][:, width:] = batch["seq_idx"][:, -1:]
    for side in "qk" if "cu_seq_lens_q" in batch else "":
        wider[f"cu_seq_lens_{side}"] = batch[f"cu_seq_lens_{side}"] + batch[f"cu_seq_lens_{side}"] // width * more
        wider[f"max_length_{side}"] += more
    return wider
