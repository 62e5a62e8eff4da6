"""How many steps an epoch has."""

from dataclasses import replace

from tokenloom.graphs.chains import Chains
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.core.workers import Pool
from tokenloom.nodes.stream.layout import Epochs


def known_steps(chains: Chains) -> int | None:
    """The steps in an epoch, if no record has to be read to know."""
    size, sources = chains.epochs.size, chains.sources.values()
    if not chains.epochs.rewind:
        return None if size is None else _steps(chains, size)
    if chains.lane_steps is None and all(map(chains.fetches_late, sources)):
        return _steps(chains, sum(source.index.rows for source in sources))
    return None


def count_steps(chains: Chains, epoch: int) -> int:
    """The steps in one pass over every source, found by making its rows."""
    pool = Pool(chains.pool.size)
    one_pass = replace(chains, layout=replace(chains.layout, lanes=1), epochs=Epochs(), pool=pool)
    try:
        with Ledger(chains.policy):
            return _steps(chains, sum(1 for _ in one_pass.lane(0, epoch)))
    finally:
        pool.close()


def _steps(chains: Chains, rows: int) -> int:
    return chains.epochs.steps(rows, chains.layout.global_batch)
