"""What a position says about the data consumed so far."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from tokenloom.nodes.stream.lane import total_counts
from tokenloom.nodes.stream.position import Position


def stats_of(position: Position, later_counts: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Totals over the position's lanes. A source's epochs are its completed passes, averaged over them."""
    lanes = position["lanes"].values()
    tallies = defaultdict(list)
    for lane in lanes:
        for name, tally in lane["tallies"].items():
            tallies[name].append(tally)
    sources = {
        name: {
            "rows": sum(tally["rows"] for tally in own),
            "tokens": sum(tally["tokens"] for tally in own),
            "epochs": sum(tally["epochs"] for tally in own) / len(lanes),
            "counts": dict(sum((Counter(tally["counts"]) for tally in own), Counter[str]())),
        }
        for name, own in tallies.items()
    }
    return {
        "epoch": position["epoch"],
        "step": position["step"],
        "lanes": sorted(map(int, position["lanes"])),
        "sources": sources,
        "counts": dict(total_counts(lanes) + Counter(later_counts)),
    }
