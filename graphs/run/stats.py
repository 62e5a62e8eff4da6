"""What a position says about the data consumed so far."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from tokenloom.schemas.position import Position
from tokenloom.schemas.state import Fingerprint


def stats_of(position: Position, fingerprint: Fingerprint) -> dict[str, Any]:
    """Totals over the position's lanes. A source's epochs are the mean of theirs, beside the least and the most."""
    tallies = defaultdict(list)
    for lane in position.lanes.values():
        for name, given in lane.tallies.items():
            tallies[name].append(given)
    epochs = epochs_by_lane(position)
    # A union keeps its sources in step, so the others tell of one that is in none of these lanes.
    of_all = [fmean(one for own in epochs.values() for one in own)] if epochs else [0.0]
    sources = {}
    for name, own in tallies.items():
        seen = [one * _passes(fingerprint, name) for one in epochs.get(name, of_all)]
        sources[name] = {
            "rows": sum(given.rows for given in own),
            "tokens": sum(given.tokens for given in own),
            "targets": _total([given.targets for given in own]),
            "epochs": round(fmean(seen), 9),
            "epochs_spread": [min(seen), max(seen)],
            "counts": dict(sum((Counter(given.counts) for given in own), Counter[str]())),
        }
    return {
        "epoch": position.epoch,
        "step": position.step,
        "run_tokens": position.tokens,
        "lanes": sorted(position.lanes),
        "sources": sources,
        "counts": dict(+position.all_counts()),
    }


def epochs_by_lane(position: Position) -> dict[str, list[float]]:
    """For the lanes that draw on each source."""
    found = defaultdict(list)
    for lane in position.lanes.values():
        for name, given in lane.tallies.items():
            if not lane.has_begun:
                found[name].append(float(given.epochs))
            elif name in lane.cursors:
                found[name].append(lane.cursors[name].epochs)
    return dict(found)


def _passes(fingerprint: Fingerprint, name: str) -> float:
    options = fingerprint.options | (fingerprint.sources[name].options if name in fingerprint.sources else {})
    return float(options.get("repeats", 1) if options.get("subset") == "train" else 1)


def _total(amounts: list[Any]) -> int | None:
    return None if None in amounts else sum(amounts)
