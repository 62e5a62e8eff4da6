"""Lanes that fit the source: into how many shares each is cut, and which lanes draw on them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tokenloom.schemas.geometry import Geometry


@dataclass(frozen=True)
class Fit:
    """In a weighted mix, lane l draws on share `l % shares[name]` of each source.

    A union is cut into `strands` instead, of which lane l draws on number `l % strands`. A source's shares lie in
    consecutive strands from its `first`, so a small source is in few of them.
    """

    shares: Mapping[str, int]
    strands: int | None = None
    first: Mapping[str, int] = field(default_factory=dict)

    def share_in(self, name: str, lane: int) -> int | None:
        if self.strands is None:
            return lane % self.shares[name]
        share = (lane - self.first.get(name, 0)) % self.strands
        return share if share < self.shares[name] else None

    def shares_in(self, name: str, lanes: Iterable[int]) -> int:
        """How many of that source's shares those lanes draw on."""
        return len({self.share_in(name, lane) for lane in lanes} - {None})

    def feeds_of(self, name: str) -> int:
        """How many separate readers the lanes have for that source's rows."""
        return self.strands or self.shares[name]


def fit_to_weights(sizes: Mapping[str, float], lanes: int, known: Mapping[str, int], geometry: Geometry) -> Fit:
    """A source that is `known` from a state keeps its number of shares."""
    return Fit(
        {name: known.get(name) or _divisors(lanes, size / geometry.share_bytes)[0] for name, size in sizes.items()}
    )


def fit_to_union(sizes: Mapping[str, float], lanes: int, known: Mapping[str, int], geometry: Geometry) -> Fit:
    """Strands must be of one length, so a source is left out of some only where its shares are a small part of one."""
    total = sum(sizes.values())
    wanted = _divisors(lanes, total / geometry.share_bytes)[0]
    # Beside few others a source can have finer shares, which cost little memory and let the strands drift less.
    per_strand = geometry.shares_per_strand * (1 if len(sizes) > geometry.shares_per_strand else 4)
    aim, counts = max(geometry.least_union_share_bytes, total / wanted / per_strand), _divisors(lanes, wanted)[::-1]
    shares = {
        name: known.get(name) or next((count for count in counts if size / count < 2 * aim), wanted)
        for name, size in sizes.items()
    }
    placings = (_placed(sizes, shares, strands) for strands in _divisors(lanes, max(wanted, *shares.values())))
    return next(filter(None, placings))


def _placed(sizes: Mapping[str, float], shares: Mapping[str, int], strands: int) -> Fit | None:
    """The largest shares first, each source where the strands hold least. None if a strand stays empty."""
    loads, first = np.zeros(strands), {}
    for name in sorted(sizes, key=lambda name: -sizes[name] / shares[name]):
        runs = np.arange(math.ceil(strands / shares[name]) * shares[name]).reshape(-1, shares[name]) % strands
        run = runs[loads[runs].max(axis=1).argmin()]
        loads[run] += sizes[name] / shares[name]
        first[name] = int(run[0])
    return Fit(shares, strands, first) if loads.all() else None


def _divisors(number: int, most: float) -> list[int]:
    """Downwards, to 1."""
    return [one for one in range(min(number, max(1, int(most))), 0, -1) if number % one == 0]
