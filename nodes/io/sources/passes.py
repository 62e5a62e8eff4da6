"""An epoch that holds a source several times, or a share of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, keyed, uniform
from tokenloom.nodes.core.node import Map, Stage, State
from tokenloom.nodes.core.window import epochs_done
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.items import Places, RawRecords
from tokenloom.schemas.options.common import Options

Block = RawRecords | Places


class Passes(Stage[Block, Block]):
    """`make_pass` gives a pass in the order of that number. The last one keeps the same share in every epoch."""

    def __init__(self, make_pass: Callable[[int], BaseNode[Any]], data: Source[Options], epoch: int) -> None:
        super().__init__(make_pass(0))
        self._make_pass, self._data, self._epoch = make_pass, data, epoch
        self._passes = data.options.passes

    def restore(self, state: State | None) -> State | None:
        self._begin(state["pass"] if state else 0)
        return state["source"] if state else None

    def get_state(self) -> State:
        source = self.source.state_dict()
        part = max(0, (epochs_done(source) or 0) - self._number) * min(1, self._passes - self._pass)
        return {"pass": self._pass, "source": source, "done": self._epoch + (self._pass + part) / self._passes}

    def next(self) -> Block:
        while True:
            try:
                block = self._share_of(self.pull(), self._passes - self._pass)
            except StopIteration:
                if self._pass + 1 >= self._passes:
                    raise
                self._begin(self._pass + 1)
            else:
                if block.origins:
                    return replace(block, epoch=self._epoch)

    def _begin(self, number: int) -> None:
        self._pass, self._number = number, self._epoch * math.ceil(self._passes) + number
        self.source = self._make_pass(self._number)

    def _share_of(self, block: Block, share: float) -> Block:
        if share >= 1:
            return block
        seed = self._data.options.seed
        drawn = uniform(*keyed(block.origins, lambda file: key_of(seed, "repeats", file.source, file.name)))
        return block.take(np.flatnonzero(drawn < share).tolist())


class Dated(Map[Block, Block]):
    """Gives blocks this epoch, whichever decided their order."""

    costly = False

    def __init__(self, source: BaseNode[Block], epoch: int) -> None:
        super().__init__(source)
        self._epoch = epoch

    def apply(self, item: Block) -> Block:
        return replace(item, epoch=self._epoch)


def one_epoch(make_pass: Callable[[int], BaseNode[Any]], source: Source[Options], epoch: int) -> BaseNode[Any]:
    return make_pass(epoch) if source.options.passes == 1 else Passes(make_pass, source, epoch)
