"""The answer of `loader.plan()`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.graphs.plan.costs import (
    USE_PREPARE,
    buffers_by_source,
    cost_warnings,
    decompressed_per_byte,
    memory_bytes,
)
from tokenloom.graphs.plan.course import Course, rows_in_epoch, sizes_of
from tokenloom.graphs.plan.faults import raise_unskipped, skipped_records
from tokenloom.graphs.plan.order import unseen_parts, window_reach
from tokenloom.nodes.stream.limit import HARMLESS_EPOCHS, LOWER_IT
from tokenloom.nodes.stream.weights import turning_points
from tokenloom.schemas.state import SourceSize

_MUCH_UNSEEN, _SHORT_REACH = 0.05, 0.1


def plan_of(maker: LaneMaker) -> dict[str, Any]:
    chains, layout = maker.chains, maker.chains.layout
    raise_unskipped(maker)
    sizes = sizes_of(maker, chains.sources)
    held = round(sum(rows_in_epoch(maker, sizes).values()), 9)
    drawn = _rows_in_run(maker, held)
    rows, course = math.ceil(drawn), Course(maker, sizes, 0, drawn * (maker.budget.row_tokens or 1))
    unseen, buffers = unseen_parts(maker, sizes), buffers_by_source(maker)
    sources = {
        name: {
            "tokens": round(size.tokens),
            "exact": size.exact,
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
    least_lanes = chains.geometry.lanes
    return {
        "sources": sources,
        "tokens": rows * maker.budget.row_tokens,
        "steps": _steps(maker, rows, math.ceil(held)),
        "world_size": layout.world_size,
        "lanes": layout.lanes,
        "good_lanes": layout.world_size * math.ceil(least_lanes / layout.world_size) if chains.options.repeat else 1,
        "memory_bytes": round(memory_bytes(maker, expansions)),
        "repeated_work": sum(
            _work(maker, name, one, sizes[name], buffers[name].held_bytes) for name, one in sources.items()
        ),
        "warnings": [
            *skipped_records(maker, {name: one["epochs"] for name, one in sources.items()}),
            *cost_warnings(maker, expansions),
            *_warnings(maker, sources, course.edges[-1]),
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


def _steps(maker: LaneMaker, rows: int, held: int) -> int:
    epochs, batch = maker.chains.epochs, maker.chains.layout.global_batch
    size = min(held, epochs.size or held) if epochs.rewind else epochs.size or rows
    if epochs.drop_last and size >= batch:
        size -= size % batch  # Dropped rows don't count towards the budget.
    whole, rest = divmod(rows, size)
    return whole * epochs.steps(size, batch) + epochs.steps(rest, batch)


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
