"""Ordering rows anew: to part neighbours that are alike, or to bring those of like length together."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.steps.pack.rows import AnyBlock, AsRows
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.media import HELD_BYTES, MOST_HELD_BYTES
from tokenloom.schemas.rows import Row, Rows


class ShuffleRows(Window[Row, Row]):
    """Permutes each `rows` rows. A subclass may order them in another way."""

    takes = gives = Row
    within_epoch, key_purpose = True, "cut rows"

    @checks_keywords
    def __init__(self, source: BaseNode[Row], rows: PositiveInt, key: int | str = 0) -> None:
        super().__init__(source, rows)
        self._key = key

    def order(self, rows: list[Row], key: int) -> list[Row]:
        return [rows[i] for i in permutation(key, len(rows))]

    def cut(self, items: list[Row], skip: int, last: bool) -> tuple[list[Row], int]:
        key = key_of(self._key, items[0].epoch, self.mark)
        self.mark += 1
        return self.order(items, key), len(items)


class ShuffleCutRows(ShuffleRows):
    """Spreads out the rows that were cut from one long document, among as many as the geometry allows."""

    def __init__(
        self, source: BaseNode[Row], seq_len: int, shuffle_window: int, lanes: int, geometry: Geometry, key: int = 0
    ) -> None:
        rows = shuffle_window // (geometry.cut_rows_bytes_per_token * seq_len * geometry.dividing_the_window(lanes))
        super().__init__(source, min(max(rows, geometry.fewest_cut_rows), geometry.most_cut_rows), key)


class AsShuffledRows(AsRows):
    """As AsRows, with each block's rows permuted, so that those of one record part."""

    key_purpose = "block rows"

    def __init__(self, source: BaseNode[Any], key: int = 0) -> None:
        super().__init__(source)
        self._key = key

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(by_record=False)

    def cut(self, items: list[AnyBlock], skip: int, last: bool) -> tuple[Sequence[Row], int]:
        rows = Rows.of(super().cut(items, skip, last)[0])
        key = key_of(self._key, getattr(items[0], "epoch", 0), len(rows))
        return rows.take(permutation(key, len(rows))), 1


class GroupByLength(ShuffleRows):
    """Sorts fixed windows of rows and permutes fixed chunks of them, so the order does not depend on the batch size.

    The rows of several `sources` belong to different epochs, so there a change of epoch does not close a window.
    """

    after_mix, key_purpose = True, "lengths"

    @checks_keywords
    def __init__(
        self, source: BaseNode[Row], key: int = 0, *, sources: Collection[str] = (), geometry: Geometry = GEOMETRY
    ) -> None:
        super().__init__(source, geometry.length_window_rows, key)
        self._chunk, self.within_epoch = geometry.length_chunk_rows, len(sources) <= 1
        self._long_row = geometry.long_row_tokens

    def size(self, item: Row) -> int:
        """A long row takes the place of several, as does one that holds large images."""
        return max(
            1, -(-item.tokens // self._long_row), item.fields.get(HELD_BYTES, 0) * self.wanted // MOST_HELD_BYTES
        )

    def cut(self, items: list[Row], skip: int, last: bool) -> tuple[list[Row], int]:
        if not last and len(items) < self.wanted:
            # Long rows have closed the window early. A short chunk would shift all later ones off the batches' edges.
            items = items[: len(items) - len(items) % self._chunk] or items
        return super().cut(items, skip, last)[0], sum(map(self.size, items))

    def order(self, rows: list[Row], key: int) -> list[Row]:
        rows = sorted(rows, key=lambda row: -row.tokens)
        whole = len(rows) // self._chunk
        # A short chunk stays last, where it shifts no other off the batches' edges.
        chunks = [*permutation(key, whole).tolist(), whole]
        return [row for chunk in chunks for row in rows[chunk * self._chunk : (chunk + 1) * self._chunk]]
