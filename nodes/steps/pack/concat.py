"""Joining documents and cutting them into rows."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import Node, State, inherits
from tokenloom.nodes.core.window import Window, changed_data
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.columns import Columns, Integers, Spans
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents, offsets_of
from tokenloom.schemas.origins import Origins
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
        used_up = int(items[0].offsets.searchsorted(skip, "right")) - 1
        skip -= int(items[0].offsets[used_up])
        blocks = [block for block in (items[0].since(used_up), *items[1:]) if block.origins] or items[:1]
        block_starts = offsets_of([len(block.ids) for block in blocks])
        total, stride = int(block_starts[-1]), self.wanted - self._overlap
        starts = np.arange(skip, total - self.wanted + 1, stride)
        if last:
            new_tokens = total - skip - (self._overlap if self.mark else 0)
            if self._keep_tail and total - skip > self._overlap:
                starts = np.array([skip])
            else:
                count("cut/tail_tokens", new_tokens)
        stops = np.minimum(starts + self.wanted, total)
        offsets = np.concatenate([*map(np.add, (one.offsets[:-1] for one in blocks), block_starts), [total]])
        firsts, ends = offsets.searchsorted(starts, "right") - 1, offsets.searchsorted(stops, "left")
        fields = {
            "input_ids": _across([block.ids for block in blocks], starts, stops),
            "pieces": _pieces_of(offsets, starts, stops, firsts, ends),
        }
        if any(block.loss is not None for block in blocks):
            fields["loss"] = _across([block.all_loss() for block in blocks], starts, stops)
        if extras := [block.extras for block in blocks if block.extras is not None]:
            fields["extras"] = Spans(list(chain.from_iterable(extras)), firsts, ends)
        dated_by = block_starts.searchsorted((starts, stops - 1)[self._dating_token], "right") - 1
        numbers = {
            "tokens": stops - starts - self._overlap,
            "epoch": np.array([block.epoch for block in blocks])[dated_by],
            "offset": starts - offsets[firsts],
        }
        origins = Spans(Origins.join(block.origins for block in blocks), firsts, ends)
        rows, self.mark = Rows(self._columns(origins, fields, numbers)), 1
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


def _across(arrays: list[NDArray[Any]], starts: Integers, stops: Integers) -> Spans:
    """Spans of the arrays end to end. Most lie in the last, so only the others are copied together."""
    edge, last = sum(map(len, arrays[:-1])), np.ascontiguousarray(arrays[-1])
    if not (early := int(starts.searchsorted(edge))):
        return Spans(last, starts - edge, stops - edge)
    holders, shift = np.empty(len(starts), object), np.zeros(len(starts), np.int64)
    holders[:early].fill(joined([*arrays[:-1], last[: max(0, stops[early - 1] - edge)]]))
    holders[early:].fill(last)
    shift[early:] = edge
    return Spans(holders, starts - shift, stops - shift)


def _pieces_of(offsets: Integers, starts: Integers, stops: Integers, firsts: Integers, ends: Integers) -> Spans:
    """The lengths of the documents from `firsts` to `ends`, less what lies outside each row."""
    edges = offsets_of(counts := ends - firsts)
    pieces = (offsets[1:] - offsets[:-1])[(firsts - edges[:-1]).repeat(counts) + np.arange(edges[-1])]
    pieces[edges[:-1]] -= starts - offsets[firsts]
    pieces[edges[1:] - 1] -= offsets[ends] - stops
    return Spans.of(pieces, edges)
