"""How many steps an epoch has."""

import math
from dataclasses import replace

from tokenloom.graphs.builder.chains import Chains
from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.stream.layout import Epochs
from tokenloom.schemas.position import LanePosition, Position

_ROWS_AT_ONCE = 64


def known_steps(maker: LaneMaker, position: Position) -> int | None:
    """The steps in an epoch, if no row has to be made to know. An endless run with a budget is one epoch."""
    chains = maker.chains
    size, sources = chains.epochs.size, chains.sources.values()
    if not chains.epochs.finite and maker.budget.max_tokens is not None:
        return position.step + _steps(chains, int(maker.budget.rows_left(position.tokens, chains.layout.together)))
    if not chains.epochs.rewind:
        return None if size is None else _steps(chains, size)
    if not chains.lane_steps and all(chains.fetches_late(one) and not one.options.passes % 1 for one in sources):
        return _steps(chains, sum(one.rows_used * int(one.options.passes) for one in sources))
    return None


def count_steps(maker: LaneMaker, epoch: int) -> int:
    """The steps in one pass over every source, found by making its rows."""
    chains = maker.chains
    one_pass = replace(maker, chains=replace(chains, epochs=Epochs()), weights={}, keeps_limits=False)
    with Ledger(chains.policy):
        alone, rows = one_pass.alone(), 0
        stream = alone.stream(Position(epoch=epoch), alone.chains.layout)
        stream.go_to({0: LanePosition()}, 0)
        while True:
            run = stream.run(_ROWS_AT_ONCE, math.inf)
            rows += len(run.numbers)
            if isinstance(run.error, StopIteration):
                return _steps(chains, rows)
            if run.error:
                raise run.error


def _steps(chains: Chains, rows: int) -> int:
    return chains.epochs.steps(rows, chains.layout.global_batch)
