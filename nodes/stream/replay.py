"""The later epochs of a small source, from memory."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.keys import hashes
from tokenloom.nodes.core.ledger import book
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.window import changed_data
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.schemas.columns import Integers
from tokenloom.schemas.items import Documents, Places, RawRecords, offsets_of
from tokenloom.schemas.origins import Origins

Held = RawRecords | Places | Documents
_Order = NDArray[np.intp]
_RECORDS_AT_ONCE, _TOKENS_AT_ONCE, _FEWEST_EPOCHS = 2048, 1 << 17, 8
"""A tiny source's epochs are ordered and gathered together, or numpy's cost for each call would be all their cost."""
_LONG_DOCUMENT = 64


def narrowed(block: Documents) -> Documents:
    """For holding only, since a node's Documents have int32."""
    fits = block.ids.min(initial=0) >= 0 and block.ids.max(initial=0) < 1 << 16
    return replace(block, ids=block.ids.astype(np.uint16)) if fits else block


class Whole(NamedTuple):
    """A source in memory, for all its cursors."""

    held: Held
    """It is not empty."""
    numbers: NDArray[np.uint64]
    """For each of those, the number of its record."""
    records: int
    size: int
    counts: Mapping[str, int]
    """What an epoch counts."""

    @staticmethod
    def of(held: Held, origins: Origins, size: int, counts: Mapping[str, int]) -> "Whole":
        number_of = dict(zip(origins, count()))
        numbers = np.fromiter(map(number_of.__getitem__, held.origins), np.uint64, len(held.origins))
        return Whole(held, numbers, len(origins), size, counts)


class _Epoch(NamedTuple):
    """One share of it. Block b is `order[edges[b]:edges[b + 1]]`, and may be empty."""

    order: _Order
    edges: _Order
    tokens: Integers
    """Before each edge."""


class Replay(Node[Held]):
    """Gives one share of epoch 1, 2 and so on, each in `blocks` parts.

    A record's turn and its block depend on its number alone. So the stream is the same whether the records are held as
    read, or as the documents that some of them became.
    """

    _state: State
    _coming: Iterator[tuple[Held, int, float]] | None

    def __init__(self, whole: Whole, blocks: int, key: int | None, share: LaneId | None = None) -> None:
        super().__init__()
        self._whole, self._blocks, self._key, self._share = whole, blocks, key, share or LaneId()
        held, parts = whole.held, blocks * self._share.of
        self.gives = type(held)
        self._block_starts = np.array([2**64 * part // parts for part in range(parts)], np.uint64)
        self._lengths = np.diff(held.offsets) if isinstance(held, Documents) else np.zeros(len(held.origins), np.int64)
        self._tokens, self._has_ties = int(self._lengths.sum()), bool((whole.numbers[1:] == whole.numbers[:-1]).any())
        self._planned: dict[int, _Epoch] = {}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        state = initial_state or {"epoch": 1, "block": 0, "done": 1.0}
        if state.get("of", self._whole.records) != self._whole.records:
            raise changed_data()
        self._go_on_from(state)

    def get_state(self) -> State:
        return self._state

    def next(self) -> Held:
        if self._coming is None:
            epoch, block = self._state["epoch"], self._state["block"]
            self._coming = (
                self._whole_epochs(epoch + block) if len(self._block_starts) == 1 else self._parts(epoch, block)
            )
        item, block, part = next(self._coming)
        if (item.epoch > self._state["epoch"] or not self._state["block"]) and not self._share_in(item.epoch):
            book(self._whole.counts)
        self._state = self._state_after(item.epoch, block, part)
        return item

    def can_pass(self, most: int) -> int:
        return self._after_passing(most)[0]

    def pass_over(self, amount: int) -> None:
        self._go_on_from(self._after_passing(amount)[1])

    def _go_on_from(self, state: State) -> None:
        self._state = state
        self._coming = None

    def _state_after(self, epoch: int, block: int, part: float) -> State:
        return {"epoch": epoch, "block": block + 1, "of": self._whole.records, "done": epoch + part}

    def _after_passing(self, most: int) -> tuple[int, State]:
        """The tokens of as many whole blocks as hold at most so many, and the state after the last."""
        passed, state = 0, self._state
        epoch, first = state["epoch"], state["block"]
        if not self._tokens:
            return passed, state
        if len(self._block_starts) == 1:
            epochs = most // self._tokens
            return epochs * self._tokens, self._state_after(epoch + first + epochs - 1, 0, 1.0) if epochs else state
        while True:
            _, edges, tokens = self._epoch(epoch)
            edge = int(tokens.searchsorted(tokens[first] + most - passed, "right")) - 1
            if more := int(tokens[edge] - tokens[first]):
                last = int(tokens.searchsorted(tokens[edge]))
                passed, state = passed + more, self._state_after(epoch, last - 1, int(edges[last]) / int(edges[-1]))
            if edge < self._blocks:
                return passed, state
            epoch, first = epoch + 1, 0
            if self._share.of == 1:  # All its epochs are equally long. The last is left, for the state.
                whole = max(0, (most - passed) // self._tokens - 1)
                epoch, passed = epoch + whole, passed + whole * self._tokens

    def _share_in(self, epoch: int) -> int:
        """The lanes take the shares in turn, as when they stream."""
        return (self._share.number + epoch) % self._share.of

    def _turns(self, epochs: range) -> NDArray[np.uint64]:
        numbers = self._whole.numbers
        if self._key is None:
            return np.tile(numbers * np.uint64((2**64 - 1) // self._whole.records), (len(epochs), 1))
        return hashes(hashes(self._key, np.array(epochs))[:, None], numbers)

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._planned:
            (turns,), first = self._turns(range(epoch, epoch + 1)), self._share_in(epoch) * self._blocks
            starts = self._block_starts[first : first + self._blocks + 1]
            own = np.flatnonzero((turns >= starts[0]) & (turns < starts[-1] if len(starts) > self._blocks else True))
            # The documents of one record have one turn.
            order = own[turns[own].argsort(kind="stable" if self._has_ties else None)]
            edges = np.append(turns[order].searchsorted(starts[: self._blocks]), len(order))
            recent = {other: plan for other, plan in self._planned.items() if other == epoch - 1}
            self._planned = recent | {epoch: _Epoch(order, edges, offsets_of(self._lengths[order])[edges])}
        return self._planned[epoch]

    def _parts(self, first: int, first_block: int) -> Iterator[tuple[Held, int, float]]:
        """Each with its number, and the part of its epoch that is then done."""
        for epoch in count(first):
            order, edges, _ = self._epoch(epoch)
            for block in range(first_block if epoch == first else 0, self._blocks):
                start, stop = edges[block : block + 2].tolist()
                if start < stop:
                    yield next(_gathered(self._whole.held, order[None, start:stop], epoch)), block, stop / len(order)

    def _whole_epochs(self, epoch: int) -> Iterator[tuple[Held, int, float]]:
        most = max(1, min(_RECORDS_AT_ONCE // len(self._lengths), _TOKENS_AT_ONCE // max(1, self._tokens)))
        together = min(most, _FEWEST_EPOCHS)
        while True:
            orders = self._turns(range(epoch, epoch + together)).argsort(kind="stable")
            yield from ((item, 0, 1.0) for item in _gathered(self._whole.held, orders, epoch))
            epoch, together = epoch + together, min(most, 2 * together)


def _gathered(held: Held, orders: _Order, first_epoch: int) -> Iterator[Held]:
    """A block for each row of `orders`, in consecutive epochs."""
    flat, size = orders.ravel(), orders.shape[1]
    all_origins = held.origins.take(flat)
    if isinstance(held, Documents):
        starts, stops = held.offsets[flat], held.offsets[flat + 1]
        offsets = offsets_of(stops - starts)
        ids = _picked(held.ids, starts, stops, offsets).astype(np.int32, copy=False)
        loss = None if held.loss is None else _picked(held.loss, starts, stops, offsets)
    for row, order in enumerate(orders):
        origins, epoch = all_origins[row * size : (row + 1) * size], first_epoch + row
        if isinstance(held, Places):
            yield Places(origins, epoch)
        elif isinstance(held, RawRecords):
            # A user's function may change the record that it is given.
            block = held.take(order.tolist())
            yield RawRecords(deepcopy(block.values), origins, block.sizes, epoch)
        else:
            own = offsets[row * size : (row + 1) * size + 1]
            span, extras = slice(own[0], own[-1]), None if held.extras is None else _of(held.extras, order)
            yield Documents(ids[span], own - own[0], origins, epoch, None if loss is None else loss[span], extras)


def _picked(values: NDArray[Any], starts: Integers, stops: Integers, offsets: Integers) -> NDArray[Any]:
    if offsets[-1] < _LONG_DOCUMENT * len(starts):
        picked: NDArray[Any] = values[np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])]
        return picked
    spans = map(slice, starts.tolist(), stops.tolist())
    return np.frombuffer(bytearray().join(map(np.ascontiguousarray(values).data.__getitem__, spans)), values.dtype)


def _of(column: Sequence[Any], order: _Order) -> list[Any]:
    return list(map(column.__getitem__, order.tolist()))
