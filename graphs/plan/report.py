"""The answer of `loader.plan()`."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from itertools import cycle
from typing import Any

import numpy as np

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.builder.chains import Buffers
from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.graphs.builder.sample import FaultsMet, tokens_by_split
from tokenloom.graphs.plan.costs import (
    USE_PREPARE,
    buffers_by_source,
    cost_warnings,
    decompressed_per_byte,
    memory_bytes,
)
from tokenloom.graphs.plan.course import Course, rows_in_epoch, sizes_of
from tokenloom.graphs.plan.stepping import Stepping
from tokenloom.graphs.plan.validation import validation_in
from tokenloom.nodes.io.sources.shares import LaneId, shares_of
from tokenloom.nodes.stream.limit import HARMLESS_EPOCHS, LOWER_IT
from tokenloom.nodes.stream.weights import turning_points
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.ramp import Ramp
from tokenloom.schemas.state import SourceSize

_MUCH_UNSEEN, _SHORT_REACH = 0.05, 0.1


def plan_of(assembly: Assembly, accumulate: Ramp) -> dict[str, Any]:
    maker, chains, layout = assembly.lane_maker, assembly.chains, assembly.chains.layout
    _raise_unskipped(maker)
    sizes = sizes_of(maker, chains.sources)
    held = round(sum(rows_in_epoch(maker, sizes).values()), 9)
    drawn = _rows_in_run(maker, held)
    rows, course = math.ceil(drawn), Course(maker, sizes, 0, drawn * (maker.budget.row_tokens or 1))
    unseen, buffers = _unseen_parts(maker, sizes), buffers_by_source(maker)
    sources = {
        name: {
            "tokens": round(size.tokens),
            "exact": size.exact,
            "files": len(chains.sources[name].files),
            "added_files": sum(chains.sources[name].selection.added),
            "share": float(course.tokens(name)[-1] / course.edges[-1]),
            "epochs": round(float(course.epochs(name)[-1]), 6),
            "run_tokens": round(course.epochs(name)[-1] * size.tokens),
            "max_epochs": chains.sources[name].options.max_epochs,
            "lanes": maker.fit.shares[name],
            "decompressed_per_byte": decompressed_per_byte(maker, name),
            "unseen_after_an_epoch": unseen[name],
            "window_reach": window_reach(maker, name, size, buffers[name]),
        }
        for name, size in sizes.items()
    }
    expansions = {name: size.expansion for name, size in sizes.items()}
    least_lanes, stepping = chains.geometry.lanes, Stepping.of(maker, accumulate, chains.options.skip_steps)
    epoch_rows = chains.epochs.cut(math.ceil(held)) if chains.epochs.rewind else chains.epochs.size or rows
    end = stepping.over_epochs(epoch_rows, rows)
    validation, doubts = validation_in(assembly, sizes)
    return {
        "sources": sources,
        "validation": validation,
        "tokens": rows * maker.budget.row_tokens,
        "steps": end.batches,
        "optimizer_steps": end.steps,
        "batch_sizes": _stretches(stepping, rows),
        "world_size": layout.world_size,
        "lanes": layout.lanes,
        "good_lanes": layout.world_size * math.ceil(least_lanes / layout.world_size) if chains.options.repeat else 1,
        "memory_bytes": round(memory_bytes(maker, expansions)),
        "repeated_work": sum(
            _work(maker, name, one, sizes[name], buffers[name].held_bytes) for name, one in sources.items()
        ),
        "warnings": [
            *_skipped_records(maker, {name: one["epochs"] for name, one in sources.items()}),
            *cost_warnings(maker, expansions),
            *_warnings(maker, sources, course.edges[-1]),
            *doubts,
        ],
        "timeline": {
            "tokens": course.edges.tolist(),
            "shares": {name: course.shares[name].tolist() for name in sizes},
            "epochs": {name: course.epochs(name).tolist() for name in sizes},
        },
    }


def _rows_in_run(maker: LaneMaker, held: float) -> float:
    """Without a budget, one epoch: `epoch_size` rows, or the `held` of the sources, whose last may be part full."""
    epochs = maker.chains.epochs
    if maker.budget.max_tokens is not None:
        return int(maker.budget.rows_left(0, maker.chains.layout.together))
    return min(held, epochs.size or held) if epochs.rewind else epochs.size or held


def _stretches(stepping: Stepping, rows: int) -> list[dict[str, int]]:
    """The parts of the run in which a step keeps its size."""
    starts = sorted({tokens for tokens, _ in (*stepping.sizes.points, *stepping.accumulate.points)})
    return [
        {
            "from_tokens": tokens,
            "global_batch": stepping.sizes.at(tokens),
            "accumulate": stepping.accumulate.at(tokens),
        }
        for tokens in starts
        if tokens < max(1, rows * stepping.row_tokens)
    ]


def _work(maker: LaneMaker, name: str, planned: Mapping[str, Any], size: SourceSize, held_bytes: int) -> float:
    """A rank's tokenizing of that source, as a multiple of all the tokens in its batches."""
    source, ranks = maker.chains.sources[name], maker.chains.layout.world_size
    if maker.chains.fetches_late(source):
        return float(planned["share"])
    held = source.size * size.expansion <= held_bytes and not maker.chains.epochs.rewind
    saved = min(1, 2 / planned["epochs"]) if held and planned["epochs"] else 1
    return float(planned["share"] * saved * ranks / math.gcd(maker.fit.feeds_of(name), ranks))


def _warnings(maker: LaneMaker, sources: Mapping[str, Any], end: float) -> Iterator[str]:
    if (last := turning_points(maker.weights.values())[-1]) > end:
        yield f"The weights' schedule goes on to {last:,.0f} tokens, but this plan ends at {end:,.0f}. Set max_tokens."
    if (last := maker.chains.layout.global_sizes.points[-1][0]) >= end:
        yield f"The schedule of batch_size has a point at {last:,} tokens, but this plan ends at {end:,.0f}."
    for name, one in sources.items():
        most, times = one["max_epochs"], f"Source {name!r} is read {one['epochs']:,.2f} times"
        if most is not None and one["epochs"] > most:
            yield f"{times}, so max_epochs={most:g} will stop the run. {LOWER_IT}."
        if most is None and one["epochs"] > HARMLESS_EPOCHS and maker.weights:
            yield f"{times}. Lower its weight or, if that is meant, set its max_epochs."
        if (unseen := one["unseen_after_an_epoch"]) > _MUCH_UNSEEN:
            yield (
                f"After an epoch's worth of tokens, {unseen:.0%} of source {name!r} is unseen and as much is repeated, "
                f"since files differ in tokens per byte, and the sample misses some. Have ten or more files for "
                f"each lane, or use {USE_PREPARE}."
            )
        if one["window_reach"] < _SHORT_REACH and maker.chains.options.shuffle:
            yield (
                f"The few files of source {name!r} can only be read from start to end, and a window holds "
                f"{one['window_reach']:.1%} of them. If they are sorted inside, so is the run. Use {USE_PREPARE}."
            )


def _faults_met(maker: LaneMaker, name: str) -> FaultsMet:
    met = [maker.sample_of(name, lot).faults for lot in range(len(maker.lots[name]))]
    first = [error for one in met for error in one.first]
    return FaultsMet(first, sum(one.count for one in met), sum(one.in_source for one in met))


def _raise_unskipped(maker: LaneMaker) -> None:
    """The first fault that `on_error` does not pass over."""
    on_error = maker.chains.options.on_error
    for name in maker.chains.sources:
        if maker.weights and not any(weight for _, weight in maker.weights[name].points):
            continue
        for error in map(copy, _faults_met(maker, name).first):
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or not isinstance(error, RecordError):
                raise error


def _skipped_records(maker: LaneMaker, epochs: Mapping[str, float]) -> list[str]:
    """Warnings of them, for a run of so many epochs. Raises if this rank would skip more than `max_errors`."""
    options, fit, warnings, surely = maker.chains.options, maker.fit, [], 0.0
    for name, times in epochs.items():
        if not (met := _faults_met(maker, name)).count or not times:
            continue
        own = fit.shares_in(name, maker.chains.layout.own_lanes) / fit.shares[name]
        source = maker.chains.sources[name]
        read_at_once = maker.chains.geometry.block_bytes / max(1, source.size * maker.size_of(name).expansion)
        part = min(1, max(times, read_at_once) * own)  # A record counts once, however often it is met.
        # Faults often gather at a file's start, as the sample does. So only those that it has counted refuse a run.
        surely += min(part * met.in_source, met.count * min(1, max(own, part)))
        found = f"Source {name!r} has about {met.in_source:,.0f} bad records, by the {met.count:,} in its sample"
        if options.on_error == "skip" and surely > options.max_errors:
            error = copy(met.first[0])
            error.remedy = f"{error.remedy} {found}. The run would meet more than max_errors={options.max_errors}."
            raise error
        limit = f", and fails past max_errors={options.max_errors}" if options.on_error == "skip" else ""
        warnings.append(f"{found}. The run skips them{limit}. One is in {met.first[0]}")
    return warnings


def _unseen_parts(maker: LaneMaker, sizes: Mapping[str, SourceSize]) -> dict[str, float]:
    """How much of each source an epoch's worth of tokens misses, since its shares differ in tokens."""
    fit, tokens = maker.fit, {name: _tokens_by_share(maker, name, size) for name, size in sizes.items()}
    places = {name: (np.arange(len(own)) + fit.first.get(name, 0)) % fit.feeds_of(name) for name, own in tokens.items()}
    lengths = tokens
    if not maker.weights:
        strands = np.zeros(fit.strands or 1)
        for name, own in tokens.items():
            strands[places[name]] += own * maker.chains.sources[name].options.passes
        lengths = dict.fromkeys(tokens, strands)
    unseen = {name: np.maximum(0, 1 - own.mean() / np.maximum(own, 1)) for name, own in lengths.items()}
    return {name: float(unseen[name][places[name]] @ own / max(1, own.sum())) for name, own in tokens.items()}


def _tokens_by_share(maker: LaneMaker, name: str, size: SourceSize) -> np.ndarray:
    source, count = maker.divided[name][0], maker.fit.shares[name]
    if not size.splits:
        return np.full(count, size.tokens / count)
    # The splits that the sample missed are likely to differ as much as those that it met.
    usual = tokens_by_split(source, size.model_copy(update={"splits": {}}))
    factors = cycle([tokens / (usual[number] or 1) for number, tokens in size.splits.items()])
    likely = {split: size.splits.get(n, usual[n] * next(factors)) for n, split in enumerate(source.splits)}
    shares = (shares_of(source, 0, LaneId(number, count)) for number in range(count))
    return np.array([sum(likely[one.split] * (one.high - one.low) for one in share) for share in shares], float)


def window_reach(maker: LaneMaker, name: str, size: SourceSize, buffers: Buffers) -> float:
    """The part of the files' length from which one window draws. Below 1, any order inside them shows in the run."""
    source = maker.chains.sources[name]
    if not size.splits:
        return 1
    readers = min(len(source.splits), maker.fit.shares[name] * (buffers.open_splits or 1))
    in_windows = maker.fit.shares[name] * buffers.window / (source.size * size.expansion)
    # Files that are opened one after another pass their starts and ends at different times.
    return 1 if len(source.splits) > 2 * readers else min(1, in_windows * len(source.splits) / readers)
