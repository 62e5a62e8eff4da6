"""Batches of decoder tokens with their contexts."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import Collate, padded
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.items import Row, Step


class PadInstructions(Collate):
    """Pads decoders to the longest, and encoders with empty contexts to the most, or to `least_contexts`."""

    def __init__(self, source: BaseNode[Step], context_size: int, least_contexts: int, pad_id: int) -> None:
        super().__init__(source)
        self._size, self._least, self._pad_id = context_size, least_contexts, pad_id

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        decoders, encoders, losses = ([row.fields[k] for row in rows] for k in ("input_ids", "context_ids", "loss"))
        ids = padded(decoders, self._pad_id)
        lengths, context_lengths = (np.array(list(map(len, side)), np.int64) for side in (decoders, encoders))
        contexts = max(self._least, -(-int(context_lengths.max()) // self._size))
        width, shape = contexts * self._size, (len(rows), contexts, self._size)
        context_mask = (np.arange(width) < context_lengths[:, None]).astype(np.int64).reshape(shape)
        # Flash attention cannot take a context that is masked entirely.
        context_mask[..., 0] = 1
        return {
            "input_ids": ids,
            "attention_mask": (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64),
            "labels": np.where(padded(losses, False, dtype=np.bool_), ids, IGNORE_INDEX),
            "encoder_input_ids": padded(encoders, self._pad_id, width).reshape(shape),
            "encoder_attention_mask": context_mask,
            "query_length": lengths,
        }
