"""Linear packing: one joined stream."""

from dataclasses import replace

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.focused.shifted import DOCUMENTS, TOKENS
from tokenloom.nodes.pack.concat import ConcatPack
from tokenloom.schemas.items import Documents, Row


class LinearPack(ConcatPack):
    """Each row reads `seq_len` + 1 tokens and advances by `seq_len`."""

    def __init__(self, source: BaseNode[Documents], seq_len: int, keep_tail: bool = True) -> None:
        super().__init__(source, seq_len + 1, overlap=1, keep_tail=keep_tail)

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[list[Row], int]:
        starts_stream = not self.mark
        rows, used = super().cut([replace(item, extras=None) for item in items], skip, last)
        count(DOCUMENTS, starts_stream and bool(rows))
        return rows, used

    def next(self) -> Row:
        row = super().next()
        # Its first document came with the row before or, at the stream's start, was counted by `cut`.
        count(DOCUMENTS, len(row.origins) - 1)
        count(TOKENS, row.tokens)
        return row
