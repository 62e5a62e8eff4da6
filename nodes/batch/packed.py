"""The labels and positions of packed rows."""

from itertools import accumulate
from typing import Any, Self

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import Collate, padded
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.pretrain import PackedBatchOptions


class LabelPacked(Collate):
    """Padding is one more piece, without loss.

    With `isolate`, positions restart at each piece and its first token is no target. transformers then attends within
    pieces only if there is no attention_mask and `use_cache` is False, so the batch is made that way.
    """

    def __init__(
        self,
        source: BaseNode[Step],
        seq_len: int,
        pad_id: int,
        *,
        isolate: bool = True,
        cu_seqlens: bool = False,
        shift_labels: bool = False,
    ) -> None:
        super().__init__(source)
        self._seq_len, self._pad_id = seq_len, pad_id
        self._isolate, self._cu_seqlens, self._shift_labels = isolate, cu_seqlens, shift_labels
        self._positions = np.arange(seq_len, dtype=np.int64).data

    @classmethod
    def of(cls, source: BaseNode[Step], seq_len: int, pad_id: int, options: PackedBatchOptions) -> Self:
        flags = {name: getattr(options, name) for name in ("isolate", "cu_seqlens", "shift_labels")}
        return cls(source, seq_len, pad_id, **flags)

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        width, ignore = self._seq_len, self.ignore_index
        ids = padded([self._ids_of(row.fields) for row in rows], self._pad_id, width)
        labels = ids.copy()
        pieces: list[int] = []
        for number, row in enumerate(rows):
            fields = row.fields
            length = 0 if row.filler else len(fields["input_ids"])
            if length < width:
                labels[number, length:] = ignore
            if "loss" in fields:
                labels[number, : len(fields["loss"])][~fields["loss"]] = ignore
            room = width - len(fields["input_ids"])
            pieces += ([*fields["pieces"], room] if room else fields["pieces"]) if self._isolate else [width]
        edges = list(accumulate(pieces, initial=0))
        positions = np.ndarray(ids.shape, np.int64, bytearray().join([self._positions[:length] for length in pieces]))
        batch: dict[str, Any] = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self._isolate:
            labels.put(edges[:-1], ignore)
            batch["use_cache"] = False
        if self._cu_seqlens:
            batch |= {f"cu_seq_lens_{side}": np.array(edges, np.int32) for side in "qk"}
            batch |= {f"max_length_{side}": max(pieces) for side in "qk"}
        if self._shift_labels:
            batch["shift_labels"] = np.concatenate([labels[:, 1:], np.full((len(rows), 1), ignore)], axis=1)
        return batch

    def _ids_of(self, fields: dict[str, Any]) -> Any:
        ids = fields["input_ids"]
        if len(ids) > self._seq_len:
            raise SchemaError(f"A row has {len(ids)} tokens, but LabelPacked has seq_len={self._seq_len}.")
        if self._isolate and sum(fields.get("pieces", ())) != len(ids):
            raise SchemaError('LabelPacked needs a packed row, whose "pieces" add up to the length of its "input_ids".')
        return ids
