"""Joining documents and cutting them into rows."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import Node, State, inherits
from tokenloom.nodes.core.window import Window, changed_data
from tokenloom.schemas.columns import Columns, Integers, Spans
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents, offsets_of
from tokenloom.schemas.position import CUT_AT
from tokenloom.schemas.rows import Row, Rows


class ConcatPack(Window[Documents, Row]):
    """Rows of `seq_len` tokens, each of which repeats the last `overlap` of the one before.

    A partial row carries over, into the next epoch too. At the stream's end it is a short row, or is dropped.
    """

    takes, gives = Documents, Row

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Documents],
        seq_len: PositiveInt,
        overlap: NonNegativeInt = 0,
        keep_tail: bool = True,
        *,
        geometry: Geometry = GEOMETRY,
    ) -> None:
        if overlap >= seq_len:
            raise OptionError(f"overlap={overlap} must be below seq_len={seq_len}, or the rows would not advance.")
        super().__init__(source, seq_len)
        self._overlap, self._keep_tail = overlap, keep_tail
        self._dating_token = geometry.dating_token

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(cuts_a_stream=True, changes_length=True)

    def size(self, item: Documents) -> int:
        return len(item.ids)

    def reset(self, initial_state: State | None = None) -> None:
        if not initial_state or not initial_state["served"] or CUT_AT not in initial_state:
            return super().reset(initial_state)
        # The saved rows had another length. Their window is gathered and checked, and what they hold is passed over.
        super().reset({**initial_state, "served": 0})
        length, served = initial_state[CUT_AT], initial_state["served"]
        items, last = self._gather(length)
        if self.checksum(items) + length != initial_state["check"]:
            raise changed_data()
        if (kind := type(self)).cut is not ConcatPack.cut:
            own, usual = (self._starts(cut, items, last, length)[:served] for cut in (kind.cut, ConcatPack.cut))
            if own != usual:
                raise StateError(f"{kind.__name__} leaves out or moves rows, so its seq_len cannot change. Keep it.")
        self._release(len(items), served * (length - self._overlap), last)
        self._start, self._served, self.mark = initial_state, served, 1
        return None

    def _starts(self, cut: Callable[..., Any], items: list[Documents], last: bool, length: int) -> tuple[Any, ...]:
        """Where the rows begin that `cut` makes at that length."""
        before = copy(self)
        before.wanted = length
        with uncounted():
            return tuple((row.origins[0], row.offset) for row in cut(before, items, self._skip, last)[0])

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[Sequence[Row], int]:
        used_up = int(np.searchsorted(items[0].offsets, skip, "right")) - 1
        skip -= int(items[0].offsets[used_up])
        blocks = [items[0].since(used_up), *items[1:]]
        documents = Documents.join(blocks)
        total, stride = len(documents.ids), self.wanted - self._overlap
        starts = np.arange(skip, total - self.wanted + 1, stride)
        if last:
            new_tokens = total - skip - (self._overlap if self.mark else 0)
            if self._keep_tail and total - skip > self._overlap:
                starts = np.array([skip])
            else:
                count("cut/tail_tokens", new_tokens)
        stops = np.minimum(starts + self.wanted, total)
        block_starts = offsets_of([len(block.ids) for block in blocks])
        block_numbers = np.searchsorted(block_starts, (starts, stops - 1)[self._dating_token], "right") - 1
        firsts = np.searchsorted(documents.offsets, starts, "right") - 1
        ends = np.searchsorted(documents.offsets, stops, "left")
        pieces = _pieces_of(documents.offsets, starts, stops, firsts, ends)
        fields = {"input_ids": Spans(documents.ids, starts, stops), "pieces": pieces}
        if documents.loss is not None:
            fields["loss"] = Spans(documents.loss, starts, stops)
        if documents.extras is not None:
            fields["extras"] = Spans(documents.extras, firsts, ends)
        numbers = {
            "tokens": stops - starts - self._overlap,
            "epoch": np.array([block.epoch for block in blocks])[block_numbers],
            "offset": starts - documents.offsets[firsts],
        }
        rows = Rows(self._columns(Spans(documents.origins, firsts, ends), fields, numbers))
        self.mark = 1
        return rows, total - skip if last else len(rows) * stride

    def _columns(self, origins: Spans, fields: dict[str, Spans], numbers: dict[str, Integers]) -> Columns:
        return Columns.of(origins, fields, **numbers)  # type: ignore[arg-type]

    def can_pass(self, most: int) -> int:
        """A window's rows are those that end in one block. So it can pass up to the window of the row that follows."""
        source, stride, held = self.source, self.wanted - self._overlap, self._tokens_held()
        if self._served < len(self._outputs) or not isinstance(source, Node) or most * stride < held:
            return 0
        if not inherits(self, ConcatPack, "cut", "size", "pull", "next", "get_state", "part_in", "more_follows"):
            return 0
        block_start = held + source.can_pass(most * stride + self.wanted - 1 - held)
        rows = -((self.wanted - 1 - block_start) // stride)
        return rows if rows > 0 and rows * stride >= held else 0

    def pass_over(self, amount: int) -> None:
        assert isinstance(self.source, Node)
        tokens = amount * (self.wanted - self._overlap) - self._tokens_held()
        self.source.pass_over(whole := self.source.can_pass(tokens))
        self._held, self._skip = [], tokens - whole
        with uncounted():  # The window before would have gathered these.
            self._gather(self._overlap)

    def _tokens_held(self) -> int:
        return sum(size for _, _, size in self._held) - self._skip


def _pieces_of(offsets: Integers, starts: Integers, stops: Integers, firsts: Integers, ends: Integers) -> Spans:
    """The lengths of the documents from `firsts` to `ends`, less what lies outside each row."""
    edges = offsets_of(counts := ends - firsts)
    pieces = (offsets[1:] - offsets[:-1])[(firsts - edges[:-1]).repeat(counts) + np.arange(edges[-1])]
    pieces[edges[:-1]] -= starts - offsets[firsts]
    pieces[edges[1:] - 1] -= offsets[ends] - stops
    return Spans.of(pieces, edges)
