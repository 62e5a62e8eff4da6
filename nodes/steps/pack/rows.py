"""Rows without packing: one for each document or record."""

from itertools import pairwise
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.digests import checksum_of_items
from tokenloom.nodes.core.window import Window
from tokenloom.schemas.items import Documents, Places, Records, Row, RowBlock
from tokenloom.schemas.reading import Reading

AnyBlock = Documents | RowBlock | Records | Places


class AsRows(Window[AnyBlock, Row]):
    """Serves a block one row at a time.

    A document's fields are "input_ids", "loss" and its extras. A record's are {"record": it}, and it counts for
    `tokens`. A place has none until FetchRows reads its record.
    """

    takes, gives = (Documents, RowBlock, Records, Places), Row

    def __init__(self, source: BaseNode[Any], tokens: int = 0) -> None:
        super().__init__(source, 1)
        self._tokens = tokens

    @classmethod
    def declare(cls) -> Declaration:
        """It hands on a record whole, and looks at none of its fields."""
        return Declaration(reading=Reading(main=()) if Records in cls.schemas_taken() else None, by_record=True)

    def cut(self, items: list[AnyBlock], skip: int, last: bool) -> tuple[list[Row], int]:
        self._rows = self._rows_of(items[0])
        return self._rows, 1

    def checksum(self, items: list[AnyBlock]) -> int:
        return checksum_of_items(self._rows)

    def _rows_of(self, block: AnyBlock) -> list[Row]:
        if isinstance(block, RowBlock):
            return block.rows
        if isinstance(block, Places):
            return [Row({}, origin, self._tokens, block.epoch) for origin in block.origins.singly()]
        if isinstance(block, Records):
            pairs = zip(block.values, block.origins.singly(), strict=True)
            return [Row({"record": record}, origin, self._tokens, block.epoch) for record, origin in pairs]
        rows = []
        spans = pairwise(block.offsets.tolist())
        for i, (origin, (start, stop)) in enumerate(zip(block.origins.singly(), spans, strict=True)):
            fields = {**(block.extras[i] if block.extras else {}), "input_ids": block.ids[start:stop]}
            if block.loss is not None:
                fields["loss"] = block.loss[start:stop]
            rows.append(Row(fields, origin, stop - start, block.epoch, documents=1))
        return rows
