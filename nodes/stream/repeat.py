"""One epoch after another, and those of a small source from memory."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from itertools import count, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import hashes
from tokenloom.nodes.core.ledger import book
from tokenloom.nodes.core.node import Node, Out, Stage, State
from tokenloom.nodes.core.threads import stop_if_cancelled
from tokenloom.nodes.core.window import changed_data
from tokenloom.schemas.items import Documents, Places, RawRecords, offsets_of
from tokenloom.schemas.origins import Origins

Held = RawRecords | Places | Documents
_Order = NDArray[np.intp]
_RECORDS_AT_ONCE, _TOKENS_AT_ONCE = 2048, 1 << 17
"""A tiny source's epochs are ordered and gathered together, or numpy's cost for each call would be all their cost."""


class Repeat(Stage[Any, Out]):
    """Runs `make_epoch(0)`, `make_epoch(1)` and so on. `between` is called after each, and may raise to end a spin."""

    def __init__(self, make_epoch: Callable[[int], BaseNode[Out]], between: Callable[[], object] = bool) -> None:
        super().__init__(make_epoch(0))
        self._make_epoch, self._between = make_epoch, between

    def restore(self, state: State | None) -> State | None:
        self._begin(state["epoch"] if state else 0)
        return state["source"] if state else None

    def get_state(self) -> State:
        return {"epoch": self._epoch, "source": self.source.state_dict()}

    def next(self) -> Out:
        while True:
            try:
                item: Out = self.pull()
            except StopIteration:
                stop_if_cancelled()
                self._between()
                self._begin(self._epoch + 1)
            else:
                return item

    def _begin(self, epoch: int) -> None:
        self._epoch, self.source = epoch, self._make_epoch(epoch)


class Replay(Node[Held]):
    """Gives `held`, which is not empty, in `blocks` parts for epoch 1, 2 and so on. It books `counts` for each.

    A record's turn and its block depend on its number among `origins` alone. So the stream is the same whether the
    records are held as read, or as the documents that some of them became.
    """

    def __init__(self, held: Held, origins: Origins, blocks: int, key: int | None, counts: Mapping[str, int]) -> None:
        super().__init__()
        self.gives = type(held)
        self._held, self._key, self._counts, self._records = held, key, counts, len(origins)
        number_of = {origin: number for number, origin in enumerate(origins)}
        self._numbers = np.array([number_of[origin] for origin in held.origins], np.uint64)
        self._turns_in_order = self._numbers * np.uint64((2**64 - 1) // len(origins))
        self._block_starts = np.array([2**64 * block // blocks for block in range(blocks)], np.uint64)
        self._tokens = len(held.ids) if isinstance(held, Documents) else 1

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._state = initial_state or {"epoch": 1, "block": 0, "done": 1.0}
        if self._state.get("of", self._records) != self._records:
            raise changed_data()
        epoch, block = self._state["epoch"], self._state["block"]
        self._coming = self._whole_epochs(epoch + block) if len(self._block_starts) == 1 else self._parts(epoch, block)

    def get_state(self) -> State:
        return self._state

    def next(self) -> Held:
        item, block, part = next(self._coming)
        if item.epoch > self._state["epoch"] or not self._state["block"]:
            book(self._counts)
        self._state = {"epoch": item.epoch, "block": block + 1, "of": self._records, "done": item.epoch + part}
        return item

    def _turns(self, epochs: range) -> NDArray[np.uint64]:
        if self._key is None:
            return np.tile(self._turns_in_order, (len(epochs), 1))
        return hashes(hashes(self._key, np.array(epochs))[:, None], self._numbers)

    def _parts(self, first: int, first_block: int) -> Iterator[tuple[Held, int, float]]:
        """Each with its number, and the part of its epoch that is then done."""
        for epoch in count(first):
            (turns,) = self._turns(range(epoch, epoch + 1))
            order = turns.argsort(kind="stable")
            edges = [*turns[order].searchsorted(self._block_starts).tolist(), len(order)]
            for block, (start, stop) in enumerate(pairwise(edges)):
                if start < stop and (epoch, block) >= (first, first_block):
                    yield next(_gathered(self._held, order[None, start:stop], epoch)), block, stop / len(order)

    def _whole_epochs(self, first: int) -> Iterator[tuple[Held, int, float]]:
        together = max(1, min(_RECORDS_AT_ONCE // len(self._numbers), _TOKENS_AT_ONCE // self._tokens))
        for epoch in count(first, together):
            orders = self._turns(range(epoch, epoch + together)).argsort(kind="stable")
            yield from ((item, 0, 1.0) for item in _gathered(self._held, orders, epoch))


def _gathered(held: Held, orders: _Order, first_epoch: int) -> Iterator[Held]:
    """A block for each row of `orders`, in consecutive epochs."""
    flat = orders.ravel()
    all_origins = held.origins.take(flat)
    if isinstance(held, Documents):
        starts = held.offsets[flat]
        offsets = offsets_of(lengths := held.offsets[flat + 1] - starts)
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        ids, loss = held.ids[places], None if held.loss is None else held.loss[places]
    for row, order in enumerate(orders.tolist()):
        origins, epoch = all_origins[row * len(order) : (row + 1) * len(order)], first_epoch + row
        if isinstance(held, Places):
            yield Places(origins, epoch)
        elif isinstance(held, RawRecords):
            # A user's function may change the record that it is given.
            yield RawRecords(deepcopy(_of(held.values, order)), origins, _of(held.sizes, order), epoch)
        else:
            own = offsets[row * len(order) : (row + 1) * len(order) + 1]
            span, extras = slice(own[0], own[-1]), None if held.extras is None else _of(held.extras, order)
            yield Documents(ids[span], own - own[0], origins, epoch, None if loss is None else loss[span], extras)


def _of(column: list[Any], order: list[int]) -> list[Any]:
    return [column[number] for number in order]
