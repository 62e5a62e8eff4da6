"""Batches whose targets are one token ahead of their inputs, and their metrics."""

from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.steps.batch.collate import Collate, padded
from tokenloom.schemas.rows import Rows, Step


class ShiftTargets(Collate):
    """Takes rows of up to `seq_len` + 1 tokens with their "loss" and, if doc-aware, their tokens by "sources"."""

    def __init__(self, source: BaseNode[Step], seq_len: int, pad_id: int) -> None:
        super().__init__(source)
        self.refuse_hidden_tokens()
        self._seq_len, self._pad_id = seq_len, pad_id

    def arrays(self, rows: Rows) -> dict[str, Any]:
        ids, loss, width = rows.views("input_ids"), rows.views("loss"), self._seq_len
        inputs, targets = itemgetter(slice(width)), itemgetter(slice(1, None))
        return {
            "input_tokens": padded(list(map(inputs, ids)), self._pad_id, width, dtype=np.int32),
            "target_tokens": padded(list(map(targets, ids)), self._pad_id, width, dtype=np.int32),
            "loss_masks": padded(list(map(targets, loss)), 0, width, dtype=np.float32),
        }

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        arrays["loss_masks"][fillers] = 0

    def count_targets(self, arrays: dict[str, Any]) -> int:
        return int(np.count_nonzero(arrays["loss_masks"] != 0))

    def metrics(self, step: Step) -> dict[str, float]:
        lanes = step.after.lanes.values()
        by_source: Counter[str] = Counter()
        for row in step.rows if step.rows.is_list or any(step.rows.views("sources")) else ():
            by_source.update(None if row.filler else row.fields.get("sources"))
        return {
            "dataset_example_index": sum(given.documents for lane in lanes for given in lane.tallies.values()),
            "dataset_total_tokens": sum(lane.tokens for lane in lanes),
            **{f"batch_tokens_per_source/{name}": tokens for name, tokens in by_source.items()},
        }
