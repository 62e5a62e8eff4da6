"""Assembling a rank's lanes from the chains of the sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import fsum
from typing import Any, NamedTuple

from tokenloom.graphs.builder.chains import Chains, windows_of
from tokenloom.graphs.builder.fit import Fit, fit_to_union, fit_to_weights
from tokenloom.graphs.builder.sample import Sample, sample_of, tokens_by_split
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.batch.about import TargetsIn
from tokenloom.nodes.stream.cursor import Cursor
from tokenloom.nodes.stream.drawing import Feed
from tokenloom.nodes.stream.lane import ROWS_AT_ONCE, Lane, Lanes, MixedRows
from tokenloom.nodes.stream.layout import Budget, Layout
from tokenloom.nodes.stream.limit import EpochLimit
from tokenloom.nodes.stream.mix import Mix
from tokenloom.nodes.stream.turns import Rule, Turns
from tokenloom.nodes.stream.weights import Chooser, Schedule, shares_at
from tokenloom.schemas.position import CursorPosition, Position
from tokenloom.schemas.state import SourcePrint, SourceSize


class Cut(NamedTuple):
    """A source's number of shares and, if the order of the rows depends on them, the sizes of its lots."""

    shares: int | None = None
    sampled: SourceSize | None = None
    added_sizes: list[SourceSize] = []  # noqa: RUF012


@dataclass
class LaneMaker:
    """Makes the lanes when the batcher needs them. Making them reads no more than a sample, for the sizes."""

    chains: Chains
    weights: Mapping[str, Schedule]
    """Empty for a union."""
    budget: Budget
    keeps_limits: bool = True
    known: Mapping[str, SourcePrint] = field(default_factory=dict)
    """The sources of a loaded state, which keep their shares and their sizes."""
    _samples: dict[tuple[str, int], Sample] = field(default_factory=dict)
    _sampling: set[str] = field(default_factory=set)

    def rough(self) -> "LaneMaker":
        """One that takes no sample, for what needs only the shape of the lanes."""
        geometry = replace(self.chains.geometry, sizes_in_tokens=False)
        return replace(self, chains=replace(self.chains, context=replace(self.chains.context, geometry=geometry)))

    def sample_of(self, name: str, lot: int = 0) -> Sample:
        if (name, lot) not in self._samples:
            try:
                self._sampling.add(name)
                self._samples[name, lot] = sample_of(self.chains, self.lots[name][lot], self.budget.row_tokens)
            finally:
                self._sampling.discard(name)
        return self._samples[name, lot]

    @cached_property
    def lots(self) -> dict[str, list[Source[Any]]]:
        return {name: source.lots() for name, source in self.chains.sources.items()}

    def _sizes_of_lots(self, name: str) -> list[SourceSize]:
        saved = self.known.get(name)
        known = dict(enumerate([saved.sampled, *saved.added_sizes] if saved else []))
        return [known.get(lot) or self.sample_of(name, lot).size for lot in range(len(self.lots[name]))]

    def tokens_by_lot(self, name: str) -> list[float]:
        return [max(1.0, size.tokens) for size in self._sizes_of_lots(name)]

    def size_of(self, name: str) -> SourceSize:
        """The same for the run, its plan and its limits."""
        first, *later = sizes = self._sizes_of_lots(name)
        if not later:
            return first
        rows = None if first.rows is None else fsum(size.rows or 0 for size in sizes)
        tokens, exact = fsum(size.tokens for size in sizes), all(size.exact for size in sizes)
        return SourceSize(tokens=tokens, exact=exact, rows=rows, expansion=first.expansion)

    def cuts(self) -> Mapping[str, Cut]:
        if self._sampling and "_cuts" not in vars(self):
            # A signal handler cannot wait for the work that it has interrupted. A resume takes the same samples.
            return {name: Cut(one.shares, one.sampled, one.added_sizes) for name, one in self.known.items()}
        return self._cuts

    @cached_property
    def _cuts(self) -> dict[str, Cut]:
        cuts = {name: Cut(shares) for name, shares in self.fit.shares.items()}
        for name, cut in cuts.items():
            if self._weighs_union or self._weighs_splits(name) or self.lots[name][1:]:
                first, *later = self._sizes_of_lots(name)
                cuts[name] = Cut(cut.shares, first, later)
        return cuts

    @property
    def by_rows(self) -> bool:
        """Whether the source of a global row follows from its number."""
        return bool(self.weights) and self.chains.mix_by == "rows"

    @property
    def shares_feeds(self) -> bool:
        """Lanes can share a feed only if they draw one row for each global row, and in that order."""
        return self.chains.mix_by == "rows" and not self.chains.lane_steps and self.chains.layout.together == 1

    @property
    def _weighs_union(self) -> bool:
        chains = self.chains
        takes_turns = (
            not self.weights and len(chains.sources) > 1 and (chains.options.shuffle or chains.layout.lanes > 1)
        )
        return chains.geometry.sizes_in_tokens and takes_turns

    def _weighs_splits(self, name: str) -> bool:
        chains, source = self.chains, self.chains.sources[name]
        is_streamed = not (source.indexed or chains.fetches_late(source))
        return chains.geometry.sizes_in_tokens and is_streamed and self.fit.shares[name] > 1

    def sizes(self, lots: slice = slice(None)) -> dict[str, float]:
        """Of an epoch of each source. A union's stored bytes are shared out among its sources by their tokens."""
        passes = {name: one.options.passes for name, one in self.chains.sources.items()}
        stored = {name: max(1.0, sum(lot.size for lot in own[lots]) * passes[name]) for name, own in self.lots.items()}
        if not self._weighs_union:
            return stored
        tokens = {name: fsum(one.tokens for one in self._sizes_of_lots(name)[lots]) * passes[name] for name in passes}
        scale = fsum(stored.values()) / max(1, fsum(tokens.values()))
        return {name: max(1.0, each * scale) for name, each in tokens.items()}

    @cached_property
    def divided(self) -> dict[str, list[Source[Any]]]:
        """Each source's lots, as the lanes divide them."""
        return {
            name: [
                lot.weighed(tokens_by_split(lot, size))
                for lot, size in zip(own, self._sizes_of_lots(name), strict=True)
            ]
            if self._weighs_splits(name)
            else own
            for name, own in self.lots.items()
        }

    @property
    def first_weights(self) -> dict[str, float]:
        if not self.weights:
            return self.sizes()
        return dict(zip(self.weights, shares_at(self.weights, [0])[:, 0].tolist(), strict=True))

    @cached_property
    def fit(self) -> Fit:
        lanes, known = self.chains.layout.lanes, {name: one.shares for name, one in self.known.items() if one.shares}
        if not self.shares_feeds:
            return Fit(dict.fromkeys(self.chains.sources, lanes), None if self.by_rows else lanes)
        # Added files move no cursor to another lane.
        return (fit_to_weights if self.weights else fit_to_union)(
            self.sizes(slice(1)), lanes, known, self.chains.geometry
        )

    def stream(self, start: Position, layout: Layout, targets_in: TargetsIn | None = None) -> Mix | Lanes:
        """What gives that rank its rows, once it has been told to `go_to` the start."""
        if self.chains.lane_steps or layout.together > 1:
            return Lanes(self.lanes(start, layout, targets_in), layout)
        return self._mixer(start, layout, targets_in)(layout)

    def lanes(self, start: Position, layout: Layout, targets_in: TargetsIn | None = None) -> dict[int, Lane]:
        """That rank's, each with a mix of its own."""
        chains, mix_for, lanes = self.chains, self._mixer(start, layout, targets_in), {}
        for number in layout.own_lanes:
            lane = LaneId(number, layout.lanes)
            rows = MixedRows(mix_for(Layout(ROWS_AT_ONCE, number, layout.lanes, layout.lanes)), lane)
            last = chains.with_checks(chains.joined(rows, chains.lane_steps, lane=lane))
            lanes[number] = Lane(last, rows, chains.policy)
        return lanes

    def alone(self) -> "LaneMaker":
        """For the graph with one lane, which therefore holds every source."""
        layout = replace(self.chains.layout, rank=0, world_size=1, lanes=1)
        known = {name: one.model_copy(update={"shares": None}) for name, one in self.known.items()}
        return replace(self, chains=replace(self.chains, layout=layout), known=known)

    def only_lane(self) -> Lane:
        alone = self.alone()
        return alone.lanes(Position(), alone.chains.layout)[0]

    def _mixer(self, start: Position, layout: Layout, targets_in: TargetsIn | None) -> Callable[[Layout], Mix]:
        """It makes a mix for some or all of that rank's lanes."""
        chains, fit, names = self.chains, self.fit, list(self.chains.sources)
        windows = windows_of(chains.options, chains.geometry, self.first_weights, fit)
        cursor = partial(self._cursor, windows, start.epoch if chains.epochs.rewind else 0, targets_in)
        counts = [fit.feeds_of(name) for name in (names if self.by_rows else names[:1])]
        feeds: dict[tuple[int, int], Feed] = {}
        for slot, count in enumerate(counts):
            for number in {lane % count for lane in layout.own_lanes}:
                shares = {name: fit.share_in(name, number) for name in ([names[slot]] if self.by_rows else names)}
                feeds[slot, number] = self._feed([cursor(name, at) for name, at in shares.items() if at is not None])
        row_tokens = self.budget.row_tokens
        at_row_0 = start.tokens - start.row * layout.together * row_tokens
        chooser = Chooser(self.weights, row_tokens, at_row_0) if len(counts) > 1 else None
        return lambda own: Mix(feeds, counts, chooser, own, names)

    def _feed(self, cursors: list[Cursor]) -> Feed:
        if len(cursors) == 1:
            return cursors[0]
        options = self.chains.options
        if self.weights:
            return Turns(cursors, {name: one.points[0][1] for name, one in self.weights.items()}, "tokens", False)
        parts = {name: size * self.fit.feeds_of(name) / self.fit.shares[name] for name, size in self.sizes().items()}
        rule: Rule = "union" if options.shuffle else "in_order"
        return Turns(cursors, parts, rule, self.chains.geometry.union_looks_ahead and not self.chains.epochs.rewind)

    def _cursor(
        self, windows: Mapping[str, int], epoch: int, targets_in: TargetsIn | None, name: str, number: int
    ) -> Cursor:
        chains, source, share = self.chains, self.chains.sources[name], LaneId(number, self.fit.shares[name])
        in_a_mix = len(chains.sources) > 1 and not chains.epochs.rewind
        crowded = in_a_mix and share.of > 1 and not self.shares_feeds and source.size < chains.geometry.share_bytes
        on_repeat = partial(self._tell_of_crowding, name) if crowded else None
        most = source.options.max_epochs if self.keeps_limits else None
        limit = EpochLimit(name, chains.policy, most, source.options.passes, in_a_mix, on_repeat)
        fresh, make_chain = (
            CursorPosition(number, windows[name], epoch, epoch),
            partial(chains.of_lots, self.divided[name], partial(self.tokens_by_lot, name), share, epoch),
        )
        return Cursor(name, list(chains.sources).index(name), fresh, make_chain, limit, targets_in)

    def _tell_of_crowding(self, name: str) -> None:
        self.chains.policy.tell(
            f"lanes of {name}",
            f"Source {name!r} is small, and this graph has it in every lane, which repeats it unevenly. Start the run "
            "with lanes=1 for even repeats.",
        )
