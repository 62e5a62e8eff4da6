"""Batches of decoder tokens with their contexts."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import padded
from tokenloom.nodes.batch.padded import LabelPadded
from tokenloom.schemas.items import Row, Step


class PadInstructions(LabelPadded):
    """Adds the encoders, padded with empty contexts to the batch's most, or to `least_contexts`."""

    def __init__(self, source: BaseNode[Step], context_size: int, least_contexts: int, pad_id: int) -> None:
        super().__init__(source, pad_id)
        self._size, self._least = context_size, least_contexts

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        batch, encoders = super().arrays(rows), [row.fields["context_ids"] for row in rows]
        lengths = np.array(list(map(len, encoders)))
        contexts = max(self._least, -(-int(lengths.max()) // self._size))
        width, shape = contexts * self._size, (len(rows), contexts, self._size)
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64).reshape(shape)
        # Flash attention cannot take a context that is masked entirely.
        mask[..., 0] = 1
        return batch | {
            "encoder_input_ids": padded(encoders, self._pad_id, width).reshape(shape),
            "encoder_attention_mask": mask,
            "query_length": batch["attention_mask"].sum(axis=1),
        }
