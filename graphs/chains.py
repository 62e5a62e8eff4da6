"""Assembling the chains of sources and lanes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.core.node import Node, Out, upstream
from tokenloom.nodes.core.workers import Pool, spread
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.records.functions import Filter, Transform
from tokenloom.nodes.records.parse import Parse
from tokenloom.nodes.records.shuffle import Shuffle
from tokenloom.nodes.sources.fetch import Fetch
from tokenloom.nodes.sources.indices import Indices
from tokenloom.nodes.sources.interleave import Interleave
from tokenloom.nodes.sources.shares import Lane
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.stream.cursor import Cursor
from tokenloom.nodes.stream.lane import LaneRows
from tokenloom.nodes.stream.layout import Epochs, Layout
from tokenloom.nodes.stream.mix import Mix, Rule
from tokenloom.nodes.stream.repeat import Repeat
from tokenloom.schemas.errors import DataError, SchemaError
from tokenloom.schemas.items import Places, Records, Row
from tokenloom.schemas.options.common import Options

Chain = TypeVar("Chain", bound=BaseNode[Any])
RowSteps = Callable[[BaseNode[Records], Source[Any]], BaseNode[Row]]
LaneSteps = Callable[[BaseNode[Row], Lane], BaseNode[Row]]


def no_rows(what: str, counts: Mapping[str, int]) -> DataError:
    losses = ", ".join(f"{name}: {amount:,}" for name, amount in sorted(counts.items()) if "/" in name)
    if not losses:
        return DataError(f"{what} holds no records", "Check the files, and `holdout`.", kind="no_rows")
    return DataError(f"{what} gives no rows ({losses})", "Change the option behind that reason.", kind="no_rows")


def records_of(source: Source[Options], raw: BaseNode[Any] | None = None) -> BaseNode[Records]:
    """A source's records, parsed and through the user's functions: those of `raw`, or else one whole pass."""
    options = source.options
    first: BaseNode[Any] = raw or (Indices(source) if source.indexed else Interleave(source))
    node: BaseNode[Records]
    if getattr(first, "gives", None) is Places:
        node = Fetch(first, source)
    else:
        node = Parse(first, source.reading.fields, options.max_json_depth, source.reading.optional)
    if options.filter:
        node = Filter(node, options.filter)
    return Transform(node, options.transform) if options.transform else node


@dataclass
class Chains:
    """Makes a lane when the batcher needs it. Making one reads nothing."""

    options: Options
    sources: dict[str, Source[Any]]
    layout: Layout
    epochs: Epochs
    pool: Pool
    policy: Policy
    rows: RowSteps
    lane_steps: LaneSteps | None
    mix_by: Literal["rows", "tokens"]
    record_rows: dict[str, int]
    """The sources whose records are rows as they are, and the tokens that each such row counts for."""
    _known_to_give_rows: set[str] = field(default_factory=set)

    def lane(self, number: int, epoch: int) -> LaneRows:
        lane = Lane(number, self.layout.lanes)
        weights, rule = self._weights()
        cursors = []
        for name, source in self.sources.items():
            window = max(1, self.options.shuffle_window // (lane.of * len(self.sources)))
            cursors.append(Cursor(name, partial(self._chain, source, lane, epoch), window, epoch, self.policy))
        node: BaseNode[Row] = Mix(cursors, weights, rule, lane)
        if self.lane_steps:
            node = self.lane_steps(node, lane)
        return self.with_checks(LaneRows(node, cursors, self.policy))

    def fetches_late(self, source: Source[Options]) -> bool:
        options = source.options
        return source.name in self.record_rows and source.has_index and not (options.filter or options.transform)

    def with_checks(self, chain: Chain) -> Chain:
        if not self.options.validate:
            for node in upstream(chain):
                if isinstance(node, Node):
                    node.validate = False
        return chain

    def in_workers(self, chain: BaseNode[Out], chains: int) -> BaseNode[Out]:
        """`chains` says how many such chains share the pool, and so how far each must run ahead to fill it."""
        return self.with_checks(spread(chain, self.pool, max(1, 2 * self.pool.size // chains)))

    def _weights(self) -> tuple[dict[str, float], Rule]:
        weights = {name: source.weight for name, source in self.sources.items() if source.weight is not None}
        # One pass over a weighted mix, which `count` makes, is a pass over the union.
        if weights and not self.epochs.rewind:
            return weights, self.mix_by
        sizes = {name: float(max(1, source.size)) for name, source in self.sources.items()}
        return sizes, "union" if self.options.shuffle else "in_order"

    def _chain(self, source: Source[Options], lane: Lane, epoch: int, window: int) -> BaseNode[Row]:
        one_epoch = partial(self._one_epoch, source, lane, window)
        raw = one_epoch(epoch) if self.epochs.rewind else Repeat(one_epoch, partial(self._ensure_rows, source))
        return self.in_workers(self._rows(source, raw), len(self.layout.own_lanes) * len(self.sources))

    def _one_epoch(self, source: Source[Options], lane: Lane, window: int, epoch: int) -> BaseNode[Any]:
        # The lanes take the shares in turn, since one may be empty in every epoch: a lane that kept it would spin.
        share = lane._replace(number=(lane.number + epoch) % lane.of)
        if source.indexed or self.fetches_late(source):
            return Indices(source, epoch, share)
        records = Interleave(source, epoch, share)
        key = key_of(self.options.seed, "records", source.name, lane.number)
        return Shuffle(records, window, key) if self.options.shuffle else records

    def _rows(self, source: Source[Options], raw: BaseNode[Any]) -> BaseNode[Row]:
        if source.name in self.record_rows:
            return AsRows(raw if self.fetches_late(source) else records_of(source, raw), self.record_rows[source.name])
        node = self.rows(records_of(source, raw), source)
        gives = getattr(node, "gives", None)
        if gives not in (None, Row):
            raise SchemaError(f"Mix takes Row, but {type(node).__name__} gives {gives.__name__}. End with a packer.")
        return node

    def _ensure_rows(self, source: Source[Options]) -> None:
        """A lane's share of an epoch may be empty by chance, so only a look at the whole source can stop a spin."""
        if source.name not in self._known_to_give_rows:
            with Ledger(self.policy) as ledger:
                if next(self._rows(source, self._one_epoch(source, Lane(), 1, 0)), None) is None:
                    raise no_rows(f"Source {source.name!r}", ledger.counts)
            self._known_to_give_rows.add(source.name)
