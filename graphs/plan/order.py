"""Where a source's order falls short of a full shuffle."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

from tokenloom.graphs.builder.chains import Buffers
from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.graphs.builder.sample import tokens_by_split
from tokenloom.nodes.io.sources.shares import LaneId, shares_of
from tokenloom.schemas.state import SourceSize


def unseen_parts(maker: LaneMaker, sizes: Mapping[str, SourceSize]) -> dict[str, float]:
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
    source, count = maker.sources[name], maker.fit.shares[name]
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
