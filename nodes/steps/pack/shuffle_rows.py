"""A second shuffle, for rows whose neighbours are alike, such as one book's windows."""

from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.window import Window
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.items import Row


class ShuffleRows(Window[Row, Row]):
    """Permutes each `rows` rows. A subclass may order them in another way."""

    takes = gives = Row
    within_epoch, key_purpose = True, "cut rows"

    @checks_keywords
    def __init__(self, source: BaseNode[Row], rows: PositiveInt, key: int = 0) -> None:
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
