"""How much of each source a run draws, from its start to its end."""

from collections.abc import Collection, Mapping
from copy import copy

import numpy as np
from numpy.typing import NDArray

from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.nodes.stream.limit import LOWER_IT
from tokenloom.nodes.stream.weights import shares_at, turning_points
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.state import SourceSize

_STRETCHES = 400
_DOUBT = 0.1
"""An estimate refuses a run only if it is beyond the limit by so much."""


def sizes_of(maker: LaneMaker, names: Collection[str]) -> dict[str, SourceSize]:
    """A source whose sample gives no row is an error, with the reason."""
    sizes = {name: maker.size_of(name) for name in names}
    for name in (name for name in names if sizes[name].is_guessed):
        sizes[name], _, failure = maker.sample_of(name)
        if failure:
            raise copy(failure)
    return sizes


def rows_in(maker: LaneMaker, size: SourceSize) -> float:
    return size.tokens / maker.budget.row_tokens if size.rows is None else size.rows


def rows_in_epoch(maker: LaneMaker, sizes: Mapping[str, SourceSize]) -> dict[str, float]:
    return {name: rows_in(maker, size) * maker.chains.sources[name].options.passes for name, size in sizes.items()}


class Course:
    """The run from `start` to `end` tokens, in short stretches. A union needs the sizes of all its sources."""

    def __init__(self, maker: LaneMaker, sizes: Mapping[str, SourceSize], start: float, end: float) -> None:
        turns = [tokens for tokens in turning_points(maker.weights.values()) if start < tokens < end]
        self.edges = np.union1d(np.linspace(start, end, _STRETCHES + 1), turns)
        middles = (self.edges[:-1] + self.edges[1:]) / 2
        if maker.weights:
            table = shares_at(maker.weights, middles)
        else:
            rows = np.array(list(rows_in_epoch(maker, sizes).values()))
            table = np.outer(rows / rows.sum(), np.ones(len(middles)))
        self.shares: dict[str, NDArray[np.float64]] = dict(zip(maker.chains.sources, table, strict=True))
        """Of each source, in each stretch."""
        self._rows = {name: rows_in(maker, size) for name, size in sizes.items()}
        self._row_tokens = maker.budget.row_tokens or 1

    def tokens(self, name: str) -> NDArray[np.float64]:
        """Drawn up to each edge, counted as rows times `seq_len`."""
        return np.append(0, np.cumsum(self.shares[name] * np.diff(self.edges)))

    def epochs(self, name: str) -> NDArray[np.float64]:
        return self.tokens(name) / self._row_tokens / self._rows[name]


def check_max_epochs(maker: LaneMaker, tokens: int, epochs: Mapping[str, float]) -> None:
    """For the rest of a run that has had so many tokens, and so many epochs of each source."""
    sources, end = maker.chains.sources, maker.budget.max_tokens
    limits = {name: one.options.max_epochs for name, one in sources.items() if one.options.max_epochs}
    if not limits or end is None or tokens >= end:
        return
    sizes = sizes_of(maker, limits if maker.weights else sources)
    course = Course(maker, sizes, tokens, end)
    for name, most in limits.items():
        exact = sizes[name].exact if maker.weights else all(size.exact for size in sizes.values())
        so_far, to_come = epochs.get(name, 0), course.epochs(name)[-1]
        doubt = 1 / rows_in(maker, sizes[name]) if exact else _DOUBT * (so_far + to_come)
        if so_far + to_come > most + min(doubt, _DOUBT * (so_far + to_come)):
            raise OptionError(
                f"By max_tokens={end:,} source {name!r} would be read {so_far + to_come:.3g} times, which is more than "
                f"max_epochs={most:g}. {LOWER_IT}. loader.plan() shows the whole run."
            )
