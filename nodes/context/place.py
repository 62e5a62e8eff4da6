"""Laying out the decoder's ids and the contexts as a batch."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import Collate
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.context import ContextOptions


class PlaceContexts(Collate):
    def __init__(self, source: BaseNode[Step], options: ContextOptions, distill: bool = False) -> None:
        super().__init__(source)
        self._options, self._distill = options, distill
        width = options.context_shape[1]
        # Row n of this view is n ones and then zeros, so masks are copied and not computed.
        self._mask_of_length = sliding_window_view(np.repeat(np.array([1, 0], np.int64), width), width)[::-1]

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        options = self._options
        ids = _stacked(rows, "input_ids")
        if not options.num_context:
            contexts = mask = np.empty((len(rows), 0), np.int64)
        else:
            contexts, mask = _stacked(rows, "contexts"), self._mask_of_length[_stacked(rows, "context_lengths")]
        if options.placement == "replug":
            batch = self._in_decoder(contexts, mask, ids[:, None].repeat(contexts.shape[1], axis=1), False)
            batch["context_scores"] = _stacked(rows, "context_scores", np.float32)
        elif options.placement == "decoder":
            flat = (len(rows), contexts[0].size)
            batch = self._in_decoder(contexts.reshape(flat), mask.reshape(flat), ids, options.loss_on_context)
        else:
            batch = {"input_ids": ids, "labels": ids.copy()}
            if options.num_context:
                batch |= {"encoder_input_ids": contexts, "encoder_attention_mask": mask}
        if options.loss_len:
            batch["labels"][..., : -options.loss_len] = self.ignore_index
        return batch | _teacher(rows) if self._distill else batch

    def _in_decoder(self, contexts: NDArray[Any], mask: NDArray[Any], ids: NDArray[Any], loss: bool) -> dict[str, Any]:
        labels = np.where(mask, contexts, self.ignore_index) if loss else np.full_like(contexts, self.ignore_index)
        return {
            "input_ids": np.concatenate([contexts, ids], axis=-1),
            "labels": np.concatenate([labels, ids], axis=-1),
            "attention_mask": np.concatenate([mask, np.ones_like(ids)], axis=-1),
        }

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        super().mask_fillers(arrays, fillers)
        if self._distill:
            arrays["distill_prob"][fillers] = 0

    def stand_in(self) -> dict[str, Any]:
        seq_len, (number, width) = self._options.seq_len, self._options.context_shape
        return {
            "input_ids": np.zeros(seq_len, np.int64),
            "contexts": np.zeros((number, width), np.int64),
            "context_lengths": np.full(number, width),
            "context_scores": np.ones(number),
            "distill_prob": np.zeros((seq_len, 2)),
            "distill_index": np.zeros((seq_len, 1), np.int64),
        }


def _stacked(rows: list[Row], name: str, dtype: type = np.int64) -> NDArray[Any]:
    arrays = [row.fields[name] for row in rows]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe").reshape(len(rows), *arrays[0].shape)


def _teacher(rows: list[Row]) -> dict[str, Any]:
    tops = [row.fields["distill_index"].shape[1] for row in rows]
    for row, top in zip(rows, tops, strict=True):
        if top != tops[0]:
            problem = f"its distill row holds the top {top} tokens, but another in the batch holds {tops[0]}"
            raise DataError(problem, "Store the same number for all.", kind="distill_width").at(*row.origins[0])
    return {
        "distill_prob": _stacked(rows, "distill_prob", np.float32),
        "distill_index": _stacked(rows, "distill_index"),
    }
