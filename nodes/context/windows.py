"""Cutting documents into overlapping windows: some previous tokens, then the decoder's."""

from itertools import pairwise

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.schemas.items import Documents, Row, RowBlock


class DocumentWindows(Map[Documents, RowBlock]):
    """The windows that lie inside one document, `seq_len` apart, as "input_ids".

    `unread` says how many of the previous tokens no context takes. At a document's start, those are in no batch.
    """

    takes, gives = Documents, RowBlock

    def __init__(self, source: BaseNode[Documents], prev_len: int, seq_len: int, unread: int = 0) -> None:
        super().__init__(source)
        self._prev_len, self._seq_len, self._unread = prev_len, seq_len, unread

    def apply(self, item: Documents) -> RowBlock:
        stride, width = self._seq_len, self._prev_len + self._seq_len
        rows, too_short, tails = [], 0, 0
        for place, (start, stop) in zip(item.origins, pairwise(item.offsets.tolist()), strict=True):
            if stop - start < width:
                too_short += 1
                continue
            # A view would keep the whole block in memory for as long as one row waits to be shuffled.
            ids = item.ids[start:stop].copy()
            starts = range(0, len(ids) - width + 1, stride)
            rows += [Row({"input_ids": ids[at : at + width]}, [place], stride, item.epoch, at) for at in starts]
            tails += len(ids) - starts[-1] - width
        count("dropped/shorter_than_window", too_short)
        count("cut/head_tokens", self._unread * (len(item.origins) - too_short))
        count("cut/tail_tokens", tails)
        return RowBlock(rows, item.epoch)


class SplitWindows(Map[Row, Row]):
    """Turns a window's "input_ids" into the record that a ready dataset would hold."""

    takes = gives = Row
    costly = False

    def __init__(self, source: BaseNode[Row], prev_len: int) -> None:
        super().__init__(source)
        self._prev_len = prev_len

    def apply(self, item: Row) -> Row:
        ids, split = item.fields["input_ids"], self._prev_len
        return item.with_fields({"record": {"prev_token_ids": ids[:split], "token_ids": ids[split:]}})
