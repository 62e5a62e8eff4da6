"""The labels and positions of packed rows."""

from copy import copy
from itertools import accumulate
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.batch.collate import Collate, loss_flags, padded
from tokenloom.schemas.batch import FLASH_KEYS
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.form import Form
from tokenloom.schemas.rows import Row, Step

_OFFSETS_AT_ONCE = 16


class LabelPacked(Collate):
    """Padding is one more piece, without loss.

    With `isolate`, positions restart at each piece and its first token is no target. Most models then attend within
    pieces only if there is no attention_mask and `use_cache` is False, so the batch is made that way. Flash attention
    also needs the pieces' offsets.
    """

    reads = frozenset({"input_ids", "loss", "pieces", "extras", "id"})

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        seq_len: PositiveInt,
        pad_id: int,
        *,
        isolate: bool = True,
        cu_seqlens: bool | None = None,
        shift_labels: bool = False,
        seq_idx: bool = False,
    ) -> None:
        super().__init__(source)
        self.refuse_hidden_tokens()
        self._seq_len, self._pad_id = seq_len, pad_id
        self.isolate, self._shift_labels, self._seq_idx = isolate, shift_labels, seq_idx
        self._cu_seqlens, self._exact = isolate if cu_seqlens is None else cu_seqlens, bool(cu_seqlens)
        self._positions = np.arange(seq_len, dtype=np.int64).data

    @classmethod
    def declare(cls, isolate: bool, cu_seqlens: bool | None) -> Declaration:
        return Declaration(form=Form(isolates=isolate, needs_offsets=bool(cu_seqlens)))

    def varied(self, seq_len: int, *, cu_seqlens: bool = False, seq_idx: bool = False) -> Self:
        """A copy for rows of another length, with further keys if asked."""
        other = copy(self)
        other._seq_len, other._positions = seq_len, np.arange(seq_len, dtype=np.int64).data
        other._cu_seqlens |= cu_seqlens
        other._seq_idx |= seq_idx
        return other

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
                labels[number, : len(fields["loss"])][~loss_flags(fields["input_ids"], fields["loss"])] = ignore
            room = width - len(fields["input_ids"])
            pieces += ([*fields["pieces"], room] if room else fields["pieces"]) if self.isolate else [width]
        edges = list(accumulate(pieces, initial=0))
        positions = np.ndarray(ids.shape, np.int64, bytearray().join([self._positions[:length] for length in pieces]))
        batch: dict[str, Any] = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self.isolate:
            labels.put(edges[:-1], ignore)
            batch["use_cache"] = False
        if self._cu_seqlens:
            batch |= self._flash_keys(edges, max(pieces))
        if self._seq_idx:
            batch["seq_idx"] = np.repeat(np.arange(len(pieces), dtype=np.int32), pieces).reshape(ids.shape)
        if self._shift_labels:
            batch["shift_labels"] = np.concatenate([labels[:, 1:], np.full((len(rows), 1), ignore)], axis=1)
        return batch

    def _flash_keys(self, edges: list[int], longest: int) -> dict[str, Any]:
        if not self._exact:
            # torch.compile makes a new graph for each size, and the kernels pass over an empty piece.
            edges = edges + edges[-1:] * (-len(edges) % _OFFSETS_AT_ONCE)
            longest = min(self._seq_len, 1 << (longest - 1).bit_length())
        offsets = np.array(edges, np.int32)
        return dict(zip(FLASH_KEYS, (offsets, offsets.copy(), longest, longest), strict=True))

    def targets_in(self, row: Row) -> int:
        fields = row.fields
        pieces = fields.get("pieces", [0]) if self.isolate else [0]
        if "loss" not in fields:
            return len(fields.get("input_ids", ())) - len(pieces)
        starts = list(accumulate(pieces[:-1], initial=0))
        return int(np.count_nonzero(fields["loss"]) - np.count_nonzero(fields["loss"][starts]))

    def _ids_of(self, fields: dict[str, Any]) -> Any:
        ids = fields["input_ids"]
        if len(ids) > self._seq_len:
            raise SchemaError(f"A row has {len(ids)} tokens, but LabelPacked has seq_len={self._seq_len}.")
        if self.isolate and sum(fields.get("pieces", ())) != len(ids):
            raise SchemaError('LabelPacked needs a packed row, whose "pieces" add up to the length of its "input_ids".')
        return ids
