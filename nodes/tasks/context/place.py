"""Laying out the decoder's ids and the contexts as a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.steps.batch.collate import Collate
from tokenloom.nodes.tasks.context.build import builder_before
from tokenloom.nodes.tasks.context.join import AddPassages, AddTeacher
from tokenloom.schemas.errors import DataError, OptionError, SchemaError
from tokenloom.schemas.rows import Row, Step


class PlaceContexts(Collate):
    """Puts the contexts where BuildContexts was told to. Only the last `loss_len` tokens of a row have loss."""

    @checks_keywords
    def __init__(
        self, source: BaseNode[Step], *, loss_len: PositiveInt | None = None, loss_on_context: bool = False
    ) -> None:
        super().__init__(source)
        self._builder, self._loss_len, self._loss_on_context = builder_before(self), loss_len, loss_on_context
        self._distill = any(isinstance(node, AddTeacher) for node in upstream(source))
        if loss_on_context and (self._builder.placement != "decoder" or self.follows_masker):
            raise OptionError('loss_on_context needs placement="decoder", and labels that are the next tokens.')
        has_passages = any(isinstance(node, AddPassages) for node in upstream(source))
        if self._builder.filled_with == "retrieved" and not has_passages:
            raise SchemaError('contexts="retrieved" needs AddPassages between BuildContexts and PlaceContexts.')
        width = self._builder.shape[1]
        # Row n of this view is n ones and then zeros, so masks are copied and not computed.
        self._mask_of_length = sliding_window_view(np.repeat(np.array([1, 0], np.int64), width), width)[::-1]

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        builder, ids = self._builder, _stacked(rows, "input_ids")
        labels = ids.copy()
        for line, row in zip(labels, rows, strict=True):
            if "labels" in row.fields:
                line[:] = row.fields["labels"]
        if not builder.num_context:
            contexts = mask = np.empty((len(rows), 0), np.int64)
        else:
            contexts, mask = _stacked(rows, "contexts"), self._mask_of_length[_stacked(rows, "context_lengths")]
        if builder.placement == "replug":
            copies = (array[:, None].repeat(contexts.shape[1], axis=1) for array in (ids, labels))
            batch = self._in_decoder(contexts, mask, *copies)
            batch["context_scores"] = _stacked(rows, "context_scores", np.float32)
        elif builder.placement == "decoder":
            flat = (len(rows), contexts[0].size)
            batch = self._in_decoder(contexts.reshape(flat), mask.reshape(flat), ids, labels)
        else:
            batch = {"input_ids": ids, "labels": labels}
            if builder.num_context:
                batch |= {"encoder_input_ids": contexts, "encoder_attention_mask": mask}
        if self._loss_len:
            batch["labels"][..., : -self._loss_len] = self.ignore_index
        return batch | _teacher(rows) if self._distill else batch

    def _in_decoder(
        self, contexts: NDArray[Any], mask: NDArray[Any], ids: NDArray[Any], labels: NDArray[Any]
    ) -> dict[str, Any]:
        before = np.where(mask if self._loss_on_context else False, contexts, self.ignore_index)
        return {
            "input_ids": np.concatenate([contexts, ids], axis=-1),
            "labels": np.concatenate([before, labels], axis=-1),
            "attention_mask": np.concatenate([mask, np.ones_like(ids)], axis=-1),
        }

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        super().mask_fillers(arrays, fillers)
        if self._distill:
            arrays["distill_prob"][fillers] = 0

    def stand_in(self) -> dict[str, Any]:
        seq_len, (number, width) = self._builder.seq_len, self._builder.shape
        return {
            "input_ids": np.zeros(seq_len, np.int64),
            "contexts": np.zeros((number, width), np.int64),
            "context_lengths": np.full(number, width),
            "context_scores": np.ones(number),
            "distill_prob": np.zeros((seq_len, 2)),
            "distill_index": np.zeros((seq_len, 1), np.int64),
        }


def _stacked(rows: Sequence[Row], name: str, dtype: type = np.int64) -> NDArray[Any]:
    arrays = [row.fields[name] for row in rows]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe").reshape(len(rows), *arrays[0].shape)


def _teacher(rows: Sequence[Row]) -> dict[str, Any]:
    tops = [row.fields["distill_index"].shape[1] for row in rows]
    for row, top in zip(rows, tops, strict=True):
        if top != tops[0]:
            problem = f"its distill row holds the top {top} tokens, but another in the batch holds {tops[0]}"
            raise DataError(problem, "Store the same number for all.", kind="distill_width").at(*row.origins[0])
    return {
        "distill_prob": _stacked(rows, "distill_prob", np.float32),
        "distill_index": _stacked(rows, "distill_index"),
    }
