"""The labels and positions of packed rows."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.batch.collate import Collate, padded
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.batch import FLASH_KEYS
from tokenloom.schemas.columns import MALFORMED, Columns, Integers, Ragged
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.form import Form
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.rows import Row, Rows, Step

_OFFSETS_AT_ONCE = 16
_DTYPE, _PLAIN = attrgetter("dtype"), {np.dtype(np.int32)}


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
        processor: Any = None,
    ) -> None:
        super().__init__(source)
        self.refuse_hidden_tokens()
        self._seq_len, self._pad_id = seq_len, pad_id
        self.isolate, self._shift_labels, self._seq_idx = isolate, shift_labels, seq_idx
        by_default = isolate and processor is None  # Most models would hand the offsets to their vision tower too.
        self._cu_seqlens, self._exact = by_default if cu_seqlens is None else cu_seqlens, bool(cu_seqlens)

    @classmethod
    def declare(cls, isolate: bool, cu_seqlens: bool | None) -> Declaration:
        return Declaration(form=Form(isolates=isolate, needs_offsets=bool(cu_seqlens)))

    def varied(self, seq_len: int, *, cu_seqlens: bool | None = False, seq_idx: bool = False) -> Self:
        """A copy for rows of another length, with further keys if asked. None leaves the offsets out."""
        other = copy(self)
        other._seq_len = seq_len
        other._cu_seqlens = cu_seqlens is not None and (cu_seqlens or self._cu_seqlens)
        other._seq_idx |= seq_idx
        return other

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        width, ignore = self._seq_len, self.ignore_index
        layout, span = self._layout_of(Rows.of(rows))
        if layout.are_plain:
            ids = np.frombuffer(b"".join(layout.ids[span]), np.int32).astype(np.int64).reshape(-1, width)
        else:
            ids = padded(layout.ids[span], self._pad_id, width)
        labels = ids.copy() if layout.are_full else padded(layout.ids[span], ignore, width)
        if layout.loss is not None:
            np.copyto(labels, ignore, where=~padded(layout.loss[span], False, width, dtype=np.bool_))
        first, last = layout.firsts[span.start], layout.firsts[span.stop]
        pieces, edges = layout.pieces[first:last], layout.edges[first : last + 1] - span.start * width
        positions = np.ndarray(ids.shape, np.int64, bytearray().join(layout.positions[first:last]))
        batch: dict[str, Any] = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self.isolate:
            labels.put(edges[:-1], ignore)
            batch["use_cache"] = False
        if self._cu_seqlens:
            batch |= self._flash_keys(edges, max(pieces))
        if self._seq_idx:
            batch["seq_idx"] = np.repeat(np.arange(len(pieces), dtype=np.int32), pieces).reshape(ids.shape)
        if self._shift_labels:
            batch["shift_labels"] = np.concatenate([labels[:, 1:], np.full((len(ids), 1), ignore)], axis=1)
        return batch

    def _layout_of(self, rows: Rows) -> tuple["_Layout", slice]:
        whole, span = rows.within()
        try:
            return whole.once(_Layout, self._seq_len, self.isolate), span
        except MALFORMED:
            return _Layout(rows.columns, self._seq_len, self.isolate), slice(0, len(rows))

    def _flash_keys(self, edges: Integers, longest: int) -> dict[str, Any]:
        size = len(edges)
        if not self._exact:
            # torch.compile makes a new graph for each size, and the kernels pass over an empty piece.
            size, longest = size + -size % _OFFSETS_AT_ONCE, min(self._seq_len, 1 << (longest - 1).bit_length())
        offsets = np.empty(size, np.int32)
        offsets[: len(edges)], offsets[len(edges) :] = edges, edges[-1]
        return dict(zip(FLASH_KEYS, (offsets, offsets.copy(), longest, longest), strict=True))

    def targets_in(self, rows: Columns) -> Integers:
        lengths = rows.lengths("input_ids")
        if not rows.has("loss"):
            return lengths - (_numbers_of_pieces(rows) if self.isolate else lengths > 0)
        pieces, firsts = rows.once(_pieces_of) if self.isolate else _one_piece_each(lengths)
        loss, starts = rows.loss(), offsets_of(pieces)[:-1]
        leading = offsets_of(np.append(joined(loss, np.bool_), False)[starts] & (pieces > 0))[firsts]
        return np.fromiter(map(np.count_nonzero, loss), np.int64, len(loss)) - np.diff(leading)


def _one_piece_each(lengths: Integers) -> Ragged:
    return Ragged(lengths, np.arange(len(lengths) + 1))


def _numbers_of_pieces(rows: Columns) -> Integers:
    if rows.is_column("pieces"):
        holders = rows.spans("pieces").holder.tolist()
        if all(holder.all() for holder in dict(zip(map(id, holders), holders, strict=True)).values()):
            return rows.lengths("pieces")
    return np.diff(rows.once(_pieces_of).offsets)


def _pieces_of(rows: Columns) -> Ragged:
    """Without those that a step has trimmed to nothing."""
    ends = offsets_of(rows.lengths("input_ids"))
    with suppress(SchemaError):
        pieces, firsts = rows.ragged("pieces", np.int64)
        if np.array_equal(offsets_of(pieces)[firsts], ends):
            return Ragged(pieces[pieces != 0], offsets_of(pieces != 0)[firsts])
    raise SchemaError('LabelPacked needs a packed row, whose "pieces" add up to the length of its "input_ids".')


class _Layout:
    """Of all the rows of a run, so that a step only copies its part into its arrays."""

    def __init__(self, rows: Columns, width: int, isolate: bool) -> None:
        self.ids, lengths = rows.views("input_ids"), rows.lengths("input_ids")
        if (longest := lengths.max(initial=0)) > width:
            raise SchemaError(f"A row has {longest} tokens, but LabelPacked has seq_len={width}.")
        short, is_filler = np.flatnonzero(lengths < width), rows.number("filler") > 0
        pieces, firsts = rows.once(_pieces_of) if isolate else _one_piece_each(np.full(len(rows), width))
        if isolate and len(short):
            pieces = np.insert(pieces, firsts[short + 1], width - lengths[short])
            firsts = firsts + short.searchsorted(np.arange(len(firsts)))
        self.are_full = not len(short)
        self.are_plain = self.are_full and rows.is_column("input_ids") and set(map(_DTYPE, self.ids)) == _PLAIN
        """Whether the rows' bytes can be joined as they are."""
        self.loss = rows.loss() if is_filler.any() or rows.has("loss") else None
        if self.loss is not None and is_filler.any():
            self.loss = [own[:0] if filler else own for own, filler in zip(self.loss, is_filler, strict=True)]
        self.pieces: list[int] = pieces.tolist()
        self.firsts: list[int] = firsts.tolist()
        self.edges = offsets_of(pieces)
        self.positions: list[Any] = list(map(_counting_to(width).__getitem__, map(slice, self.pieces)))


@lru_cache(maxsize=4)
def _counting_to(width: int) -> Integers:
    return np.arange(width, dtype=np.int64)
