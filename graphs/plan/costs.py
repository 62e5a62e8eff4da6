"""What one rank holds and repeats. It needs only the listing of the files."""

import math
from collections.abc import Iterator, Mapping

from tokenloom.graphs.builder.chains import Buffers, buffers_of, windows_of
from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.schemas.options.common import GIB, MIB

_MUCH_MEMORY = 4 * GIB
_REPEATS_WORTH_A_WARNING = 8
_USUAL_EXPANSION = 4
# Measured on text.
_OPEN_ARCHIVE_BYTES, _OPEN_RANGE_BYTES = 3 * MIB, 0.6 * MIB
_WINDOW_OVERHEAD, _BLOCKS_HELD = 1.15, 5
USE_PREPARE = "`tokenloom prepare`, whose files are shuffled by index"


def buffers_by_source(maker: LaneMaker) -> dict[str, Buffers]:
    """Those of a new cursor."""
    options, geometry = maker.chains.options, maker.chains.geometry
    found = {}
    for name, window in windows_of(options, geometry, maker.first_weights, maker.fit).items():
        own = buffers_of(options, geometry, window, maker.fit.shares[name])
        found[name] = own if options.shuffle else own._replace(open_splits=1)
    return found


def memory_bytes(maker: LaneMaker, expansions: Mapping[str, float]) -> float:
    """What this rank's cursors hold once all have started. The tokenizer and the batches come on top."""
    chains, fit, total = maker.chains, maker.fit, 0.0
    for name, buffers in buffers_by_source(maker).items():
        source = chains.sources[name]
        packed = sum(file.size for file in source.files if file.compression or file.format == "parquet")
        expansion = expansions.get(name) or 1 + (_USUAL_EXPANSION - 1) * packed / max(1, source.size)
        share = source.size * expansion / fit.shares[name]
        each = _BLOCKS_HELD * min(share, buffers.block_bytes)
        each += min(2 * share, 8 * sum(own.held_tokens for own in chains.routes[name].declared.values()))
        if not (source.indexed or chains.fetches_late(source)):
            each += _WINDOW_OVERHEAD * min(share, buffers.window) * chains.options.shuffle
            if share > buffers.window or not chains.options.shuffle:
                files = math.ceil(len(source.files) / fit.shares[name]) if packed else math.inf
                each += min(files, buffers.open_splits) * (_OPEN_ARCHIVE_BYTES if packed else _OPEN_RANGE_BYTES)
        is_kept = source.size * expansion <= buffers.held_bytes and not chains.epochs.rewind
        if shares := fit.shares_in(name, chains.layout.own_lanes):
            total += max(each * shares, source.size * expansion * is_kept)
    return total


def decompressed_per_byte(maker: LaneMaker, name: str) -> float:
    """Each share that holds a part of a compressed file decompresses all of it."""
    source, shares = maker.chains.sources[name], maker.fit.shares[name]
    if source.indexed or maker.chains.fetches_late(source) or not source.size:
        return 1
    # A file holds an edge between two shares with a chance that follows its size.
    edges = [(shares - 1) * file.size / source.size * bool(file.compression) for file in source.files]
    return 1 + sum(count * file.size for count, file in zip(edges, source.files, strict=True)) / source.size


def cost_warnings(maker: LaneMaker, expansions: Mapping[str, float]) -> Iterator[str]:
    chains, layout = maker.chains, maker.chains.layout
    ranks, with_lanes = layout.world_size // layout.stride, f"With lanes={layout.lanes}"
    if ranks >= _REPEATS_WORTH_A_WARNING and not all(map(chains.fetches_late, chains.sources.values())):
        remedy = f"{'' if chains.options.repeat else 'repeat=True with '}lanes={layout.world_size}"
        yield (
            f"{with_lanes} on {layout.world_size} ranks, each row is read and tokenized by {ranks} ranks. Starting the "
            f"run with {remedy} would repeat nothing."
        )
    if (memory := memory_bytes(maker, expansions)) > _MUCH_MEMORY:
        yield (
            f"{with_lanes} this rank runs {len(layout.own_lanes):,} of them, and needs about {memory / GIB:.1f} GiB. "
            "Start the run with fewer lanes, fewer sources or a smaller shuffle_window, or use more ranks."
        )
    small = chains.geometry.share_bytes
    for name, source in chains.sources.items():
        if source.size > small and (times := decompressed_per_byte(maker, name)) >= _REPEATS_WORTH_A_WARNING:
            yield (
                f"{with_lanes}, source {name!r} has too few compressed files: {times:.0f} bytes are decompressed for "
                f"each that is used. Cut it into at least {maker.fit.shares[name]:,} files, or use {USE_PREPARE}."
            )
