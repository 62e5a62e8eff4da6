"""Cutting documents into overlapping windows: some previous tokens, then the decoder's."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import among, count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.pack.rows import AnyBlock, AsRows
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.columns import Columns, Spans
from tokenloom.schemas.items import Documents, offsets_of
from tokenloom.schemas.rows import Row, Rows


class DocumentWindows(AsRows):
    """The windows of `prev_len` + `seq_len` tokens that lie inside one document, `seq_len` apart, as "input_ids".

    `unread` says how many of the previous tokens no context takes. At a document's start, those are in no batch.
    """

    takes = (Documents,)  # type: ignore[assignment]

    @checks_keywords
    def __init__(
        self, source: BaseNode[Documents], prev_len: NonNegativeInt, seq_len: PositiveInt, unread: NonNegativeInt = 0
    ) -> None:
        super().__init__(source)
        self._prev_len, self._seq_len, self._unread = prev_len, seq_len, unread
        self._documents_seen = 0

    def _rows_of(self, item: AnyBlock) -> Rows:
        assert isinstance(item, Documents)
        stride, width, lengths = self._seq_len, self._prev_len + self._seq_len, np.diff(item.offsets)
        kept = np.flatnonzero(lengths >= width)
        windows, tails = np.divmod(lengths[kept] - width, stride)
        self._documents_seen += len(lengths)
        with among(self._documents_seen):
            count("dropped/shorter_than_window", len(lengths) - len(kept))
        count("cut/head_tokens", self._unread * len(kept))
        count("cut/tail_tokens", tails.sum())
        owners = np.arange(len(kept)).repeat(windows + 1)
        offsets = (np.arange(len(owners)) - offsets_of(windows + 1)[owners]) * stride
        spans = list(map(slice, item.offsets[kept].tolist(), item.offsets[kept + 1].tolist()))

        def cut(values: NDArray[Any]) -> Spans:
            # A view would keep the whole block in memory for as long as one row waits to be shuffled.
            starts = offsets_of(lengths[kept])[owners] + offsets
            return Spans(joined(list(map(values.__getitem__, spans)), values.dtype), starts, starts + width)

        fields = {"input_ids": cut(item.ids)} | ({} if item.loss is None else {"loss": cut(item.loss)})
        origins = Spans(item.origins, kept[owners], kept[owners] + 1)
        return Rows(Columns.of(origins, fields, tokens=stride, epoch=item.epoch, offset=offsets))


class ShortenWindows(Map[Row, Row]):
    """Cuts the last `by` tokens from each window, for a decoder that is shorter than the windows' stride."""

    takes = gives = Row
    costly = False

    @checks_keywords
    def __init__(self, source: BaseNode[Row], by: PositiveInt) -> None:
        super().__init__(source)
        self._by = by

    def apply(self, item: Row) -> Row:
        count("cut/tokens_past_seq_len", self._by)
        fields, length = dict(item.fields), len(item.fields["input_ids"]) - self._by
        fields |= {name: fields[name][:length] for name in fields.keys() & {"input_ids", "labels", "loss"}}
        starts = [start for start in accumulate(fields.get("pieces", ()), initial=0) if start < length]
        if "pieces" in fields:
            fields["pieces"] = [stop - start for start, stop in pairwise([*starts, length])]
        if "extras" in fields:
            fields["extras"] = fields["extras"][: len(starts)]
        return replace(item, fields=fields, origins=item.origins[: len(starts)], tokens=item.tokens - self._by)
