"""What the run will do about the faults that the samples met."""

from collections.abc import Mapping
from copy import copy

from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.schemas.errors import RecordError


def raise_unskipped(maker: LaneMaker) -> None:
    """The first fault that `on_error` does not pass over."""
    on_error = maker.chains.options.on_error
    for name in maker.chains.sources:
        if maker.weights and not any(weight for _, weight in maker.weights[name].points):
            continue
        for error in map(copy, maker.sample_of(name).faults.first):
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or not isinstance(error, RecordError):
                raise error


def skipped_records(maker: LaneMaker, epochs: Mapping[str, float]) -> list[str]:
    """Warnings of them, for a run of so many epochs. Raises if this rank would skip more than `max_errors`."""
    options, fit, warnings, surely = maker.chains.options, maker.fit, [], 0.0
    for name, times in epochs.items():
        if not (met := maker.sample_of(name).faults).count or not times:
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
