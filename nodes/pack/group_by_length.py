"""Putting rows of like length next to each other."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import permutation
from tokenloom.nodes.pack.shuffle_rows import ShuffleRows
from tokenloom.schemas.items import Row

_WINDOW, _CHUNK = 4096, 64


class GroupByLength(ShuffleRows):
    """Sorts fixed windows of rows and permutes fixed chunks of them, so the order does not depend on the batch size.

    The rows of a mix belong to different epochs, so with `mixed` a change of epoch does not close a window.
    """

    def __init__(self, source: BaseNode[Row], key: int = 0, mixed: bool = False) -> None:
        super().__init__(source, _WINDOW, key)
        self.within_epoch = not mixed

    def order(self, rows: list[Row], key: int) -> list[Row]:
        rows = sorted(rows, key=lambda row: -row.tokens)
        whole = len(rows) // _CHUNK
        # A short chunk stays last, where it shifts no other off the batches' edges.
        chunks = [*permutation(key, whole).tolist(), whole]
        return [row for chunk in chunks for row in rows[chunk * _CHUNK : (chunk + 1) * _CHUNK]]
