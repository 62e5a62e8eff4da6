"""Rows without packing: one for each document or record."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Shortcut
from tokenloom.nodes.core.digests import checksum_of_items
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import book, uncounted
from tokenloom.nodes.core.node import Map, Stage, State
from tokenloom.nodes.core.row_blocks import Taken, blocks_of
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.io.sources.records import first_fields, records_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.columns import Columns, Spans
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import Documents, Places, Records
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.reading import Reading
from tokenloom.schemas.rows import Row, RowBlock, Rows

AnyBlock = Documents | Rows | RowBlock | Records | Places


class AsRows(Window[AnyBlock, Row]):
    """Makes a row of each document, record or place, and serves the rows of a block of rows.

    A document's fields are "input_ids", "loss" and its extras. A record's are {"record": it}, and it counts for
    `tokens`. A place has none until FetchRows reads its record.
    """

    takes, gives = (Documents, Rows, RowBlock, Records, Places), Row

    def __init__(self, source: BaseNode[Any], tokens: int = 0) -> None:
        super().__init__(source, 1)
        self._tokens = tokens

    @classmethod
    def declare(cls) -> Declaration:
        """It hands on a record whole, and looks at none of its fields."""
        return Declaration(reading=Reading(main=()) if Records in cls.schemas_taken() else None, by_record=True)

    def cut(self, items: list[AnyBlock], skip: int, last: bool) -> tuple[Sequence[Row], int]:
        self._rows = self._rows_of(items[0])
        return self._rows, 1

    def checksum(self, items: list[AnyBlock]) -> int:
        return checksum_of_items(self._rows)

    def _rows_of(self, block: AnyBlock) -> Rows:
        if isinstance(block, Rows | RowBlock):
            return Rows.of(block if isinstance(block, Rows) else block.rows)
        origins = Spans.of(block.origins, np.arange(len(block.origins) + 1))
        if not isinstance(block, Documents):
            records = [{"record": record} for record in block.values] if isinstance(block, Records) else None
            return Rows(Columns.of(origins, {}, records, tokens=self._tokens, epoch=block.epoch))
        fields = {"input_ids": Spans.of(block.ids, block.offsets)}
        if block.loss is not None:
            fields["loss"] = Spans.of(block.loss, block.offsets)
        tokens = block.offsets[1:] - block.offsets[:-1]
        return Rows(Columns.of(origins, fields, block.extras, tokens=tokens, epoch=block.epoch, documents=1))


class InBlocks(Stage[Row, Rows]):
    """Gathers rows for a step that takes Rows. The builder puts it before such a step, and FromBlocks after."""

    takes, gives = Row, Rows

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(by_record=True)

    def restore(self, state: State | None) -> State | None:
        self._blocks: Iterator[Taken] = blocks_of(self.source)
        self._last: Taken | None = None
        self._state: State | None = None
        return state

    def get_state(self) -> State:
        return super().get_state() if self._state is None else self._state

    def next(self) -> Rows:
        if not (self._last and self._last.error):
            self._state, self._last = self.get_state(), next(self._blocks)
            for counts in self._last.counts.values():
                book(counts)
        if self._last.error:
            raise self._last.error
        self._state = self._last.state_after(len(self._last.rows))
        return Rows(self._last.rows)


class FromBlocks(AsRows):
    """Serves the rows that a step on Rows gives."""

    def checksum(self, items: list[AnyBlock]) -> int:
        """An error cuts a block short, so a resume may find more rows in it. The nodes before check them all."""
        return checksum_of_items(self._rows.part(0, 1))


class ReadyRows(Map[Row, Row]):
    """Marks where a source whose records hold "token_ids" joins a graph, without being tokenized or packed.

    Each such record becomes a row of `seq_len` tokens with the fields {"record": it}. Only "token_ids" and `also_read`
    are decoded, or all fields for None. If the source has an index, a rank fetches none but its own rows.
    """

    takes = gives = Row
    costly = False

    @checks_keywords
    def __init__(
        self, source: BaseNode[Row], seq_len: PositiveInt, also_read: Collection[str] | None = None, min_length: int = 0
    ) -> None:
        super().__init__(source)

    @classmethod
    def declare(cls, seq_len: PositiveInt, also_read: Collection[str] | None, min_length: int) -> Declaration:
        def shortcut(source: Source[Options]) -> Shortcut | None:
            if not cls.is_ready(source):
                return None
            if min_length:
                raise OptionError(
                    f"min_length is for raw documents, but source {source.name!r} has ready rows. Use a filter instead."
                )
            return Shortcut(AsRows.step(tokens=seq_len), seq_len)

        fields = None if also_read is None else ("token_ids", *also_read)
        return Declaration(reading=Reading(fields=fields), shortcut=shortcut)

    @classmethod
    def is_ready(cls, source: Source[Options]) -> bool:
        return "token_ids" in _columns(source)

    def apply(self, item: Row) -> Row:
        return item


def _columns(source: Source[Options]) -> Collection[str]:
    if source.has_index and not (source.options.transform or source.options.columns):
        return first_fields(source)
    with uncounted(silent=True):
        records = (record for block in records_of(source) for record in block.values)
        return next((record for record in records if isinstance(record, dict)), ())
