"""Streaming a lane's share of a source, from several splits in turn."""

import math
from collections import deque

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, uniform
from tokenloom.nodes.core.ledger import Ledger, reject
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.formats import FORMATS
from tokenloom.nodes.sources.shares import Lane, Share, shares_of
from tokenloom.nodes.sources.source import OPEN_SPLITS, Source
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import Options


class Interleave(Node[RawRecords]):
    """One epoch of a source's records. Each open split is a chain of its own, such as Read > Decompress > Lines."""

    gives = RawRecords

    def __init__(self, source: Source[Options], epoch: int = 0, lane: Lane | None = None) -> None:
        super().__init__()
        self.data, self._epoch, self._lane = source, epoch, lane or Lane()
        self._width = math.ceil(OPEN_SPLITS / self._lane.of) if source.options.shuffle else 1

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._shares = shares_of(self.data, self._epoch, self._lane)
        self._opened: int = initial_state["opened"] if initial_state else 0
        self._open: deque[tuple[int, BaseNode[RawRecords], State | None]] = deque()
        for number, state in initial_state["open"] if initial_state else ():
            self._open_share(number, state)

    def get_state(self) -> State:
        return {"opened": self._opened, "open": [[number, state] for number, _, state in self._open]}

    def next(self) -> RawRecords:
        while True:
            while len(self._open) < self._width and self._opened < len(self._shares):
                self._open_share(self._opened, None)
                self._opened += 1
            if not self._open:
                raise StopIteration
            number, chain, _ = self._open.popleft()
            try:
                block = self._ours(next(chain), self._shares[number])
            except StopIteration:
                continue
            except FileError as error:
                reject(error.at(self._shares[number].split.file))
                continue
            self._open.append((number, chain, chain.state_dict()))
            if block.values:
                return self.checked(RawRecords(block.values, block.origins, block.sizes, self._epoch))

    def _open_share(self, number: int, state: State | None) -> None:
        chain = self._stream(self._shares[number].split)
        if state is not None:
            chain.reset(state)
        self._open.append((number, chain, state))

    def _stream(self, split: Split) -> BaseNode[RawRecords]:
        return FORMATS[split.file.format].stream(split, self.data.reading)

    def _ours(self, block: RawRecords, share: Share) -> RawRecords:
        """The records that are in this lane's share, and on this side of the holdout."""
        options, file = self.data.options, share.split.file
        if not options.holdout and options.subset == "train" and share.high - share.low == 1:
            return block
        positions = np.array([position for _, position in block.origins])
        held_out = positions < self._holdout_end(file)
        if options.subset == "validation" and not held_out[0]:
            raise StopIteration
        drawn = uniform(key_of(options.seed, "share", file.source, self._epoch, file.name), positions)
        keep = (share.low <= drawn) & (drawn < share.high) & (held_out == (options.subset == "validation"))
        return block.take(np.flatnonzero(keep).tolist())

    def _holdout_end(self, file: DataFile) -> float:
        """The position of the file's first record that is not held out."""
        ends, left = self.data.holdout_ends, self.data.options.holdout
        if not left:
            return -1
        if file.path not in ends:
            end = math.inf
            # These records are counted when they are read for use.
            with Ledger():
                for block in self._stream(Split(file, 0, file.size)):
                    if left < len(block.origins):
                        end = block.origins[left][1]
                        break
                    left -= len(block.origins)
            ends[file.path] = end
        return ends[file.path]
