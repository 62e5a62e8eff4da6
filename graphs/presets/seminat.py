"""SemiNAT's loader."""

from typing import Any

from tokenloom.graphs.presets.base import Preset
from tokenloom.schemas.batch import Batch

_ORDER = ("input_ids", "labels", "attention_mask", "slice_pos", "slice_labels")


def _as_tuple(batch: Batch) -> tuple[Any, ...]:
    return tuple(batch[name] for name in _ORDER if name in batch)


PRESETS = {"seminat": Preset("sliced", {"seq_len": 1024}, _as_tuple)}
