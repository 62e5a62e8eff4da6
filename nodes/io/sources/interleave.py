"""Streaming a lane's share of a source, from several splits in turn."""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of, uniform
from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.sources.gauge import Gauge, units_in
from tokenloom.nodes.io.sources.holdout import Holdout
from tokenloom.nodes.io.sources.shares import LaneId, Share, shares_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.ranges import pieces_of
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import Split
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.reading import Reading

_SPLITS_AHEAD = 8
_SAVED, _UNREAD = attrgetter("saved"), attrgetter("unread")


class _Open(Struct):
    chain: BaseNode[RawRecords]
    saved: list[Any]
    """The share's number, the chain's state, and how much of the split it has given, in the gauge's units."""
    unread: float
    """An estimate of how much of the share's size is left."""


class Interleave(Node[RawRecords]):
    """One epoch of a source's records. Each open split is a chain of its own, such as Read > Decompress > Lines.

    `width` splits are open, and each gives about `turn_bytes` in its turn. With a `gauge` its state says how far it is.
    """

    gives = RawRecords

    def __init__(
        self,
        source: Source[Options],
        epoch: int = 0,
        lane: LaneId | None = None,
        width: int | None = None,
        turn_bytes: int | None = None,
        gauge: Gauge | None = None,
    ) -> None:
        super().__init__()
        self.data, self._epoch, self._lane, self._gauge = source, epoch, lane or LaneId(), gauge
        width = width or math.ceil(source.geometry.open_splits / self._lane.of)
        self._width = width if source.options.shuffle else 1
        self._is_remote = any(map(attrgetter("pieces"), source.files))
        self._holdout = Holdout(source, partial(_stream, reading=source.reading))
        self._reading = replace(source.reading, block_bytes=turn_bytes) if turn_bytes else source.reading

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self.shares = shares_of(self.data, self._epoch, self._lane)
        self._before = list(accumulate((share.size for share in self.shares), initial=0.0))
        self._opened: int = initial_state["opened"] if initial_state else 0
        self._open: deque[_Open] = deque()
        self._announced = self._opened
        for saved in initial_state["open"] if initial_state else ():
            self._open_share(*saved)

    @property
    def units_read(self) -> int:
        """Of the open splits, with what other lanes and the holdout take."""
        return sum(one.saved[2] for one in self._open)

    def get_state(self) -> State:
        state = {"opened": self._opened, "open": list(map(_SAVED, self._open))}
        if self._gauge is None:
            return state
        unread = sum(map(_UNREAD, self._open))
        return state | {"done": self._epoch + round((self._before[self._opened] - unread) / (self._before[-1] or 1), 9)}

    def next(self) -> RawRecords:
        while True:
            if self._is_remote:
                self._fetch_ahead()
            while len(self._open) < self._width and self._opened < len(self.shares):
                self._open_share(self._opened, None)
                self._opened += 1
            if not self._open:
                raise StopIteration
            turn = self._open.popleft()
            chain, (number, _, read) = turn.chain, turn.saved
            share = self.shares[number]
            try:
                whole = next(chain)
                block = self._ours(whole, share)
            except StopIteration:
                continue
            except FileError as error:
                reject(error.at(share.split.file))
                continue
            self._keep_open(chain, number, chain.state_dict(), read + units_in(whole, share.split.file))
            if block.sizes:
                return self.checked(RawRecords(block.values, block.origins, block.sizes, self._epoch))

    def _fetch_ahead(self) -> None:
        """Starts on the splits that open now and next, so that remote ones don't each wait for a round trip."""
        later = _SPLITS_AHEAD if self._opened else 0
        stop = min(len(self.shares), self._opened + self._width - len(self._open) + later)
        for share in self.shares[self._announced : stop]:
            if pieces_of(share.split.file):
                FORMATS[share.split.file.format].fetch_ahead(share.split, self._reading)
        self._announced = max(self._announced, stop)

    def _open_share(self, number: int, state: State | None, read: int = 0) -> None:
        chain = _stream(self.shares[number].split, self._reading)
        if state is not None:
            chain.reset(state)
        self._keep_open(chain, number, state, read)

    def _keep_open(self, chain: BaseNode[RawRecords], number: int, state: State | None, read: int) -> None:
        share = self.shares[number]
        part = self._gauge.part_of(share.split, read) if self._gauge else 0
        self._open.append(_Open(chain, [number, state, read], share.size * (1 - part)))

    def _ours(self, block: RawRecords, share: Share) -> RawRecords:
        """The records that are in this lane's share, and on this side of the holdout."""
        options, file = self.data.options, share.split.file
        if not options.holdout and options.subset == "train" and share.high - share.low == 1:
            return block
        positions = block.origins.positions
        held_out = self._holdout.holds(file, positions)
        if options.subset == "validation" and not held_out[0] and self._holdout.is_leading(file):
            raise StopIteration
        drawn = uniform(key_of(options.seed, "share", file.source, self._epoch, file.name), positions)
        keep = (share.low <= drawn) & (drawn < share.high) & (held_out == (options.subset == "validation"))
        return block.take(np.flatnonzero(keep).tolist())


def _stream(split: Split, reading: Reading) -> BaseNode[RawRecords]:
    return FORMATS[split.file.format].stream(split, reading)
