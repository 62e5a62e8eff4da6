"""Cutting documents into overlapping windows: some previous tokens, then the decoder's."""

from dataclasses import replace
from itertools import accumulate, pairwise

from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import among, count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.pack.rows import AnyBlock, AsRows
from tokenloom.schemas.items import Documents
from tokenloom.schemas.rows import Row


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

    def _rows_of(self, item: AnyBlock) -> list[Row]:
        assert isinstance(item, Documents)
        stride, width = self._seq_len, self._prev_len + self._seq_len
        rows, too_short, tails = [], 0, 0
        for origin, (start, stop) in zip(item.origins.singly(), pairwise(item.offsets.tolist()), strict=True):
            if stop - start < width:
                too_short += 1
                continue
            # A view would keep the whole block in memory for as long as one row waits to be shuffled.
            ids = item.ids[start:stop].copy()
            starts = range(0, len(ids) - width + 1, stride)
            columns = {"input_ids": ids} | ({} if item.loss is None else {"loss": item.loss[start:stop].copy()})
            for at in starts:
                fields = {name: values[at : at + width] for name, values in columns.items()}
                rows.append(Row(fields, origin, stride, item.epoch, at))
            tails += len(ids) - starts[-1] - width
        self._documents_seen += len(item.origins)
        with among(self._documents_seen):
            count("dropped/shorter_than_window", too_short)
        count("cut/head_tokens", self._unread * (len(item.origins) - too_short))
        count("cut/tail_tokens", tails)
        return rows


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
