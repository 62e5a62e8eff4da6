"""From a blueprint to its nodes. It lists the files, and reads no more than the steps need to know of them."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from pydantic import JsonValue
from torchdata.nodes import BaseNode

from tokenloom.graphs.builder.batch_nodes import check_batch_nodes
from tokenloom.graphs.builder.blueprint import Blueprint
from tokenloom.graphs.builder.chains import Chains
from tokenloom.graphs.builder.context import Context
from tokenloom.graphs.builder.lanes import Cut, LaneMaker
from tokenloom.graphs.builder.prepared import check_prepared
from tokenloom.graphs.builder.ranks import rank_of
from tokenloom.graphs.builder.routes import Route, check_columns, reading_for, route_of
from tokenloom.graphs.builder.sources import source_options
from tokenloom.graphs.builder.tree import tree_of
from tokenloom.graphs.builder.unused_options import (
    check_token_types,
    note_options_for_documents,
    refuse_unused_options,
    warn_of_idle_options,
)
from tokenloom.graphs.plan.costs import cost_warnings
from tokenloom.graphs.state.fingerprint import fingerprint_of
from tokenloom.nodes.core.declaration import Declaration, Kept
from tokenloom.nodes.core.ledger import Policy
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.core.workers import Pool
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.nodes.steps.batch.about import TargetsIn
from tokenloom.nodes.steps.batch.collate import Collate
from tokenloom.nodes.steps.batch.each_row import FetchRows
from tokenloom.nodes.stream.batcher import Batcher
from tokenloom.nodes.stream.layout import Budget, Epochs, Layout
from tokenloom.nodes.stream.weights import Schedule
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.options.parsing import values_of
from tokenloom.schemas.position import Position
from tokenloom.schemas.ramp import Ramp
from tokenloom.schemas.state import Fingerprint, SourcePrint


class Host(NamedTuple):
    """What a worker brings to the nodes that it makes."""

    listings: Mapping[str, Selection] = {}
    pool: Pool | None = None
    policy: Policy | None = None


_INLINE = Host()


@dataclass(frozen=True)
class Assembly:
    """A graph's nodes for one run. A loaded state does not change it, but makes another."""

    blueprint: Blueprint
    lane_maker: LaneMaker
    batcher: Batcher
    root: BaseNode[Batch]
    """The last node."""
    targets_in: TargetsIn | None
    form: Form
    fingerprint: Fingerprint
    """As a new run has it."""
    tree: str

    @property
    def chains(self) -> Chains:
        return self.lane_maker.chains

    @property
    def kept(self) -> Kept:
        assert self.chains.context.kept is not None
        return self.chains.context.kept

    def following(self, saved: Mapping[str, SourcePrint], kept: Mapping[str, JsonValue]) -> "Assembly":
        """A source keeps the shares, size and records that it began with, whatever the mix and the rows are by now."""
        sources = dict(self.chains.sources)
        for name, source in sources.items():
            span = (saved[name].span if name in saved else None) or self.fingerprint.sources[name].span
            if span != source.reading.record_tokens:
                sources[name] = source.read_as(replace(source.reading, span=span))
        is_same = sources == self.chains.sources and kept.items() <= self.kept.known.items()
        context = replace(self.chains.context, sources=sources, kept=self.kept if is_same else self.kept.but(kept))
        maker = replace(self.lane_maker, chains=replace(self.chains, context=context), known=saved)
        if is_same:  # A step after the batcher may be costly to make, as one is that holds a model.
            return replace(self, lane_maker=maker)
        batcher, root, targets_in = _after_the_lanes(self.blueprint, maker)
        return replace(self, lane_maker=maker, batcher=batcher, root=root, targets_in=targets_in)

    def start_at(self, position: Position, budget: Budget) -> None:
        """From the next `reset` of the root or the batcher."""
        self.batcher.start_at(partial(self.lane_maker.stream, targets_in=self.targets_in), position, budget)

    def fingerprint_of_run(self, with_cuts: bool) -> Fingerprint:
        """With the sources that have left the mix. The cuts may need the samples."""
        sources, known = dict(self.fingerprint.sources), self.lane_maker.known
        if with_cuts:
            cuts = self.lane_maker.cuts()
            for name, source in self.chains.sources.items():
                cut = cuts.get(name, Cut())._asdict() | {"span": source.reading.record_tokens}
                sources[name] = sources[name].model_copy(update=cut)
        for name in sorted(known.keys() - sources.keys()):
            sources[name] = known[name].model_copy(update={"active": False})
        return self.fingerprint.model_copy(update={"sources": sources})

    def stop(self) -> None:
        """Frees what has been read."""
        self.batcher.let_go()
        for source in self.chains.sources.values():
            source.pieces.close()


def assemble(
    blueprint: Blueprint,
    geometry: Geometry = GEOMETRY,
    whole_folders: Collection[str] = (),
    kept: Mapping[str, JsonValue] | None = None,
    host: Host = _INLINE,
) -> Assembly:
    """`whole_folders` names the sources that began with the files of all their splits."""
    options, stages = blueprint.options, blueprint.stages(blueprint.options)
    mix = source_options(options)
    weights = {name: weight for name, (_, weight) in mix.items() if weight is not None}
    sources = {
        name: Source(
            name,
            own,
            weight.points[0][1] if weight else None,
            None,
            geometry,
            name in whole_folders,
            host.listings.get(name),
        )
        for name, (own, weight) in mix.items()
    }
    ramp = Ramp.of(options.batch_size)
    layout = Layout(ramp.at(0), *rank_of(options), options.lane_count(geometry), ramp=None if ramp.constant else ramp)
    check_token_types(options, sources.values())
    for source in sources.values():
        check_prepared(source, blueprint.encoder)
    context = Context(
        encoder=blueprint.encoder,
        geometry=geometry,
        global_batch=layout.global_batch,
        lanes=layout.lanes,
        has_peers=layout.world_size > 1 or "WORLD_SIZE" in os.environ,
        sources=sources,
    )

    routes, declared = _routes(blueprint, context)
    declared += [step.declaration(context.offer_to(step, options)) for step in (*stages.lane, *stages.batch)]
    form = reduce(or_, (own.form for own in declared))
    if getattr(options, "processor", None) is not None and not form.processor:
        raise OptionError("With a processor, the steps need LoadItems before the Collate, and PlaceItems after it.")
    layout = replace(layout, together=max(own.rows_together for own in declared))
    _check_sizes(blueprint, layout)

    def work_out(make: Callable[..., JsonValue]) -> JsonValue:
        return make(sources, chains.records_of)

    makers = {name: partial(work_out, make) for own in declared for name, make in own.keeps.items()}
    chains = Chains(
        options,
        layout,
        Epochs(not (options.repeat or weights), options.epoch_size, options.drop_last),
        host.pool,
        host.policy or Policy(options.on_error, options.max_errors),
        replace(context, kept=Kept(makers, kept or {})),
        routes,
        stages.lane,
        "tokens" if any(own.weighs_tokens for own in declared) else "rows",
    )
    maker = LaneMaker(chains, weights, _budget(chains, weights, form))
    rough = maker.rough()
    lane = rough.only_lane()
    batcher, root, targets_in = _after_the_lanes(blueprint, maker)
    # Showing a lane makes its nodes, so any that refuses its arguments does so now and not at the first batch.
    tree = tree_of(root, lane)
    for warning in (*cost_warnings(rough, {}), *_endless_validation(chains)):
        warnings.warn(warning, stacklevel=3)
    fingerprint = fingerprint_of(blueprint, context, weights, declared)
    return Assembly(blueprint, maker, batcher, root, targets_in, form, fingerprint, tree)


def _routes(blueprint: Blueprint, context: Context) -> tuple[dict[str, Route], list[Declaration]]:
    """It tells each source what to read. The declarations include those of steps that a source passes by."""
    options, routes, found = blueprint.options, {}, list[Declaration]()
    required = () if blueprint.recipe["graph"] == "build" else options.steps
    for name, source in context.sources.items():
        steps = blueprint.stages(source.options).source
        declared = {step: step.declaration(context.offer_to(step, options, source)) for step in steps}
        source.reading = source.split_field.reading = reading_for(source, declared)
        check_columns(source)
        routes[name] = route_of(source, declared, required, context)
        note_options_for_documents(source, routes[name].record_tokens is not None)
        found += declared.values()
    refuse_unused_options(options, context.sources.values())
    warn_of_idle_options(options)
    return routes, found


def _after_the_lanes(blueprint: Blueprint, maker: LaneMaker) -> tuple[Batcher, BaseNode[Batch], TargetsIn | None]:
    chains, options = maker.chains, blueprint.options
    steps = blueprint.stages(options).batch
    batcher = Batcher(maker.stream, chains.layout, chains.epochs)
    is_late = any(map(chains.fetches_late, chains.sources.values()))
    last = chains.joined(FetchRows(batcher, chains.sources) if is_late else batcher, steps)
    check_batch_nodes(last)
    # A step of the user's that is no Collate may change a row's targets.
    is_known = all(issubclass(step.node, Collate) for step in steps if step in options.steps)
    targets_in = next((node.targets_in for node in upstream(last) if isinstance(node, Collate) and is_known), None)
    return batcher, chains.in_workers(last, 1), targets_in


def _endless_validation(chains: Chains) -> Iterator[str]:
    if chains.options.subset != "validation" or chains.epochs.finite:
        return
    # A recipe's budget is that of the training run.
    budget = chains.options.max_tokens
    fault = f"repeats its records up to max_tokens={budget:,}" if budget else "is endless, so no loop over it ends"
    weighted = any(source.weight is not None for source in chains.sources.values())
    remedy = "Pass epoch_size, or drop the weights and pass" if weighted else "Pass"
    yield f'With subset="validation" this loader {fault}. {remedy} repeat=False.'


def _budget(chains: Chains, weights: Mapping[str, Schedule], form: Form) -> Budget:
    options = chains.options
    row_tokens = values_of(options).get("seq_len") or form.seq_len or 0
    scheduled = not all(weight.constant for weight in weights.values())
    if not row_tokens and (scheduled or chains.layout.ramp or options.max_tokens):
        what = "max_tokens" if options.max_tokens else f"A schedule of {'weights' if scheduled else 'batch sizes'}"
        raise OptionError(f"{what} counts rows times seq_len, and no step of this graph has a seq_len. Give it one.")
    if scheduled and chains.mix_by == "tokens":
        raise OptionError(
            "This graph mixes documents before it makes rows, so its weights cannot follow a schedule. Give numbers, "
            'and change them at a resume with allow_changes=["weights"].'
        )
    return Budget(row_tokens, options.max_tokens)


def _check_sizes(blueprint: Blueprint, layout: Layout) -> None:
    options, together, largest = blueprint.options, layout.together, max(layout.global_sizes.sizes)
    if layout.ramp and blueprint.depends_on_batch_size:
        raise OptionError(
            "This graph's rows depend on its batch size, so that cannot follow a schedule. Give a number."
        )
    size, batch_sizes = options.epoch_size, Ramp.of(options.batch_size).sizes
    for name, rows in (*(("batch_size", one) for one in batch_sizes), ("epoch_size", size or 0)):
        if rows % together:
            raise OptionError(f"{name}={rows} must be a multiple of {together}, the rows kept together.")
    if size and size < largest and options.drop_last:
        raise OptionError(f"epoch_size={size} is below one step of {largest} rows, which drop_last drops.")
