"""How many rows and steps an epoch has."""

import math
from dataclasses import replace

from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.graphs.plan.stepping import Stepping
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.stream.layout import Epochs
from tokenloom.schemas.position import LanePosition, Position

_ROWS_AT_ONCE = 64


def known_steps(maker: LaneMaker, position: Position) -> int | None:
    """The steps in an epoch, if no row has to be made to know. An endless run with a budget is one epoch."""
    if not maker.chains.epochs.finite and maker.budget.max_tokens is not None:
        rows = int(maker.budget.rows_left(position.tokens, maker.chains.layout.together))
        return position.step + Stepping.of(maker).batches(rows, position.tokens)
    known = known_rows(maker)
    return None if known is None else steps_in_epoch(maker, position, known)


def steps_in_epoch(maker: LaneMaker, position: Position, rows: int) -> int:
    """In that of the position, which has so many rows."""
    since_start = position.epoch_row * maker.chains.layout.together * maker.budget.row_tokens
    return Stepping.of(maker).batches(rows, max(0, position.tokens - since_start))


def known_rows(maker: LaneMaker) -> int | None:
    chains, sources = maker.chains, maker.chains.sources.values()
    if not chains.epochs.rewind:
        return chains.epochs.size
    if not chains.lane_steps and all(chains.fetches_late(one) and not one.options.passes % 1 for one in sources):
        return chains.epochs.cut(sum(one.rows_used * int(one.options.passes) for one in sources))
    return None


def count_rows(maker: LaneMaker, epoch: int) -> int:
    """Those in one pass over every source, found by making them."""
    chains = maker.chains
    one_pass = replace(maker, chains=replace(chains, epochs=Epochs()), weights={}, keeps_limits=False)
    with Ledger(chains.policy):
        alone, rows = one_pass.alone(), 0
        stream = alone.stream(Position(epoch=epoch), alone.chains.layout)
        stream.go_to({0: LanePosition()}, 0)
        while True:
            run = stream.run(_ROWS_AT_ONCE, math.inf)
            rows += len(run.numbers)
            if isinstance(run.error, StopIteration) or rows >= (chains.epochs.size or math.inf):
                return chains.epochs.cut(rows)
            if run.error:
                raise run.error
