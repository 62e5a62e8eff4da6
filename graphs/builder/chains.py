"""Assembling the chain from a share of a source to its rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder.context import Context
from tokenloom.graphs.builder.fit import Fit
from tokenloom.graphs.builder.routes import Route
from tokenloom.nodes.core.causes import no_rows
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.ledger import Policy, uncounted
from tokenloom.nodes.core.node import Node, Out, upstream
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.core.workers import Pool, spread
from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.nodes.io.sources.gauge import Gauge
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.passes import Dated, one_epoch
from tokenloom.nodes.io.sources.records import records_of, without_left_out
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.sources.whole import as_one, node_of, record_at, whole_of
from tokenloom.nodes.stream.layout import Epochs, Layout
from tokenloom.nodes.stream.lots import Lots
from tokenloom.nodes.stream.repeat import Repeat
from tokenloom.nodes.stream.replay import Replay, Whole, narrowed
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Row

Chain = TypeVar("Chain", bound=BaseNode[Any])


class Buffers(NamedTuple):
    window: int
    open_splits: int
    turn_bytes: int
    block_bytes: int
    held_bytes: int
    """A source of at most this size is kept in memory after its first epoch."""
    held_block_bytes: int


def windows_of(options: Options, geometry: Geometry, weights: Mapping[str, float], fit: Fit) -> dict[str, int]:
    """For each cursor of each source."""
    whole, by_weight, total = options.shuffle_window, geometry.window_by_weight, sum(weights.values())
    windows = {}
    for name, weight in weights.items():
        feeds = fit.feeds_of(name)
        part = by_weight * (weight / total) + (1 - by_weight) / len(weights)
        windows[name] = max(1, int(whole * part * feeds / fit.shares[name] / geometry.dividing_the_window(feeds)))
    return windows


def buffers_of(options: Options, geometry: Geometry, window: int, shares: int) -> Buffers:
    """They follow from what a cursor's state holds, so a change of the mix leaves them alone."""
    affordable = max(1, round(geometry.most_open_splits * window / options.shuffle_window))
    width = min(affordable, math.ceil(geometry.open_splits / geometry.dividing_the_window(shares)))
    block = max(geometry.least_block_bytes, window // geometry.blocks_per_window)
    block = min(block, geometry.shuffled_block_bytes if options.shuffle else geometry.block_bytes)
    least_turn = max(geometry.least_turn_bytes, int(geometry.least_turn_part * options.shuffle_window))
    turn = min(geometry.block_bytes, max(least_turn, window // (geometry.turns_per_split * width)))
    held = min(geometry.most_held_bytes, max(geometry.least_held_bytes, window)) if shares == 1 else 0
    held_block = block
    if options.lane_count(geometry) >= geometry.crowd * shares:
        # A rank wants few of its rows, and makes only the blocks that those are in.
        windows = min(window * geometry.dividing_the_window(shares), options.shuffle_window // 2)
        held, held_block = max(held, windows), geometry.least_block_bytes
    return Buffers(window, width, turn if options.shuffle else block, block, held, held_block)


@dataclass
class Chains:
    """What the chains of one loader have in common. Making one reads nothing."""

    options: Options
    layout: Layout
    epochs: Epochs
    pool: Pool | None
    policy: Policy
    context: Context
    routes: dict[str, Route]
    lane_steps: list[GraphStep]
    mix_by: Literal["rows", "tokens"]
    _known_to_give_rows: set[str] = field(default_factory=set)

    @property
    def sources(self) -> Mapping[str, Source[Any]]:
        return self.context.sources

    @property
    def geometry(self) -> Geometry:
        return self.context.geometry

    @property
    def whole_folders(self) -> set[str]:
        """The sources that began with the files of all their splits."""
        return {name for name, source in self.sources.items() if source.whole_folders}

    @property
    def window_after_mix(self) -> GraphStep | None:
        """The first step that holds mixed rows, which a change of the sources would lose."""
        return next((step for step in self.lane_steps if issubclass(step.node, Window)), None)

    @cached_property
    def _gauges(self) -> dict[str, Gauge]:
        return {name: Gauge(source) for name, source in self.sources.items()}

    @cached_property
    def _wholes(self) -> dict[tuple[str, int], Whole | None]:
        return {}

    def of_lots(
        self, lots: Sequence[Source[Options]], tokens: Callable[[], list[float]], share: LaneId, epoch: int, window: int
    ) -> BaseNode[Row]:
        """As `of_share`. `tokens` gives each lot's, and a later one has a window in proportion to its size."""

        def later(number: int, epoch: int, order: int) -> BaseNode[Row]:
            lot, so_far = lots[number], sum(lot.size for lot in lots[: number + 1])
            buffers = buffers_of(self.options, self.geometry, max(1, window * lot.size // max(1, so_far)), share.of)
            raw = Dated(self._one_epoch(lot, share, buffers, order), epoch)
            return self._in_shared_workers(self.through(lot, raw, self.routes[lot.name].steps))

        first = self.of_share(lots[0], share, epoch, window)
        return Lots(first, later, tokens, epoch, self.options.shuffle) if lots[1:] else first

    def of_share(self, source: Source[Options], share: LaneId, epoch: int, window: int) -> BaseNode[Row]:
        """That epoch's rows or, if the sources repeat by themselves, those of all epochs."""
        buffers, steps = buffers_of(self.options, self.geometry, window, share.of), self.routes[source.name].steps
        make_epoch = partial(self._one_epoch, source, share, buffers)
        if self.epochs.rewind:
            node = self.through(source, make_epoch(epoch), steps)
        elif source.size <= buffers.held_bytes and source.options.passes == 1 and not self.fetches_late(source):
            node = self._from_memory(source, share, make_epoch, buffers)
        else:
            node = self.through(source, Repeat(make_epoch, partial(self.ensure_rows, source)), steps)
        return self._in_shared_workers(node)

    def through(self, source: Source[Options], raw: BaseNode[Any], steps: Iterable[GraphStep]) -> BaseNode[Any]:
        """`raw` gives the source's records as stored, or their places."""
        return self.joined((without_left_out if self.fetches_late(source) else records_of)(source, raw), steps, source)

    def joined(
        self,
        node: BaseNode[Any],
        steps: Iterable[GraphStep],
        source: Source[Any] | None = None,
        lane: LaneId | None = None,
    ) -> BaseNode[Any]:
        context = replace(self.context, lane=lane or LaneId(), records_of=self.records_of, rows_of=self.rows_of)
        for step in steps:
            can_make_again = [step] == self.lane_steps[:1] and all(one.by_record for one in self.routes.values())
            own = replace(context, rows_at=self.rows_at) if can_make_again else context
            node = step.make(node, own.offer_to(step, self.options, source))
        return node

    def records_of(self, source: Source[Any], raw: BaseNode[Any] | None = None) -> BaseNode[Records]:
        """Those of `raw`, or else one pass over the source, through the steps that change its records."""
        return self.joined(records_of(source, raw), self.routes[source.name].on_records, source)

    def rows_of(self, source: Source[Any]) -> BaseNode[Row]:
        return self.joined(records_of(source), self.routes[source.name].steps, source)

    def rows_at(self, file: DataFile, position: int, epoch: int) -> BaseNode[Row]:
        source = self.sources[file.source]
        return self.through(source, record_at(source, file, position, epoch), self.routes[source.name].steps)

    def fetches_late(self, source: Source[Options]) -> bool:
        """Whether nothing looks at its records before a rank has chosen its own."""
        looks = source.options.changes_records or self.lane_steps
        return self.routes[source.name].only_fetches and source.has_index and not looks

    def with_checks(self, chain: Chain) -> Chain:
        if not self.options.validate:
            for node in upstream(chain):
                if isinstance(node, Node):
                    node.validate = False
        return chain

    def in_workers(self, chain: BaseNode[Out], chains: int) -> BaseNode[Out]:
        """`chains` says how many such chains share the pool, and so how far each must run ahead to fill it."""
        pool = self.pool
        return self.with_checks(spread(chain, pool, max(1, 2 * pool.size // chains)) if pool else chain)

    def _in_shared_workers(self, chain: BaseNode[Out]) -> BaseNode[Out]:
        return self.in_workers(chain, len(self.layout.own_lanes) * len(self.sources))

    def _one_epoch(self, source: Source[Options], lane: LaneId, buffers: Buffers, epoch: int) -> BaseNode[Any]:
        # The lanes take the shares in turn, since one may be empty in every epoch: a lane that kept it would spin.
        share = lane._replace(number=(lane.number + epoch) % lane.of)
        if source.indexed or self.fetches_late(source):
            return one_epoch(partial(Indices, source, lane=share), source, epoch)
        reading = buffers.open_splits, buffers.turn_bytes, self._gauges[source.name]
        records = one_epoch(lambda number: Interleave(source, number, share, *reading), source, epoch)
        if not self.options.shuffle:
            return records
        key = key_of(self.options.seed, "records", source.name, lane.number)
        return Shuffle(records, buffers.window, key, block_bytes=buffers.block_bytes, geometry=self.geometry)

    def _from_memory(
        self, source: Source[Options], share: LaneId, make_epoch: Callable[[int], BaseNode[Any]], buffers: Buffers
    ) -> BaseNode[Any]:
        """A small source is streamed once, which is all that many need. For a second epoch it is read and kept."""
        steps, declared = self.routes[source.name].steps, self.routes[source.name].declared
        once = steps[:1] if declared[steps[0]].same_each_epoch and steps[0].gives is Documents else []

        def prepared(raw: BaseNode[Any]) -> BaseNode[Any]:
            return self.with_checks(self.through(source, raw, once)) if once else raw

        def read_whole() -> Whole | None:
            with uncounted() as ledger:
                if (found := whole_of(source, buffers.held_bytes)) is None:
                    return None
                self.ensure_rows(source)
                blocks, size = found
                origins = Origins.join(block.origins for block in blocks)
                held = Documents.join(list(map(narrowed, prepared(node_of(blocks))))) if once else as_one(blocks)
            return Whole.of(held, origins, size, ledger.counts)

        def from_epoch(epoch: int) -> BaseNode[Any]:
            if epoch == 1 and (source.name, buffers.held_bytes) not in self._wholes:
                self._wholes[source.name, buffers.held_bytes] = read_whole()
            if epoch != 1 or (whole := self._wholes[source.name, buffers.held_bytes]) is None:
                return self._in_shared_workers(prepared(make_epoch(epoch)))
            blocks = math.ceil(max(1, whole.size) / share.of / buffers.held_block_bytes)
            return Replay(whole, blocks, source.shuffle_key("replay"), share)

        epochs = Repeat(from_epoch, partial(self.ensure_rows, source))
        return self.joined(epochs, steps[len(once) :], source) if once else self.through(source, epochs, steps)

    def ensure_rows(self, source: Source[Options]) -> None:
        """A lane's share of an epoch may be empty by chance, so only a look at the whole source can stop a spin."""
        if source.name not in self._known_to_give_rows:
            with uncounted() as ledger:
                buffers = buffers_of(self.options, self.geometry, self.options.shuffle_window, 1)
                raw = self._one_epoch(source, LaneId(), buffers._replace(window=1, open_splits=1), 0)
                if next(self.through(source, raw, self.routes[source.name].steps), None) is None:
                    raise no_rows(f"Source {source.name!r}", ledger.counts)
            self._known_to_give_rows.add(source.name)
