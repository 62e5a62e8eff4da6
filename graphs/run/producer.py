"""Making a loader's batches: in a worker, or inline where none is worth starting or can do the work."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.run.length import count_rows
from tokenloom.graphs.run.worker.client import Launcher, Unfit
from tokenloom.nodes.core.causes import no_rows
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.steps.batch.to_device import Copier
from tokenloom.nodes.stream.layout import Budget
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.checks import check_item
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.position import Position

LEAST_FOR_A_WORKER = MIB
"""In stored bytes. Less text is tokenized sooner than a worker has started."""
Items = Generator[tuple[Any, Position], None, None]
"""Each with the position after it, up to the end of the epoch or of the budget."""
_END: Any = object()


class Producer:
    """Nothing that it starts need survive an interruption: the loader drops that, and asks again from its position."""

    def __init__(self, assembly: Assembly, like: "Producer | None" = None) -> None:
        """`like` is that of a loader with the same encoder."""
        self._copier = Copier(assembly.blueprint.options.device)
        self._launcher: Launcher | None = None
        if _wants_a_worker(assembly):
            try:
                self._launcher = (like and like._launcher) or Launcher(assembly.blueprint.encoder)
            except Unfit as reason:
                self._give_up(assembly, reason)
        self.has_worker = self._launcher is not None

    def batches(self, assembly: Assembly, position: Position, budget: Budget) -> Items:
        copier, assembly.chains.policy.verdicts = self._copier.for_this_thread(), {}
        if self._launcher:
            self.has_worker = True
            work = partial(_batches, position=position, budget=budget)
            seed = key_of(assembly.chains.layout.rank, position.step)
            try:
                with closing(self._launcher.run(assembly, work, seed, copier.pins)) as worker:
                    for batch, position in copier.ahead(worker, lambda: worker.inbox.has_item):
                        yield batch, position
                return
            except Unfit as reason:
                self._give_up(assembly, reason)
        elif (options := assembly.blueprint.options).workers and options.prefetch == 0:
            assembly.chains.policy.tell(
                "workers", f"workers={options.workers} has no effect with prefetch=0, which uses no worker."
            )
        yield from copier.ahead(_batches(assembly, position, budget), lambda: False)

    def count_rows(self, assembly: Assembly, epoch: int) -> int:
        assembly.chains.policy.verdicts = {}
        if self._launcher:
            try:
                with closing(self._launcher.run(assembly, partial(_count, epoch=epoch), epoch)) as worker:
                    return int(next(worker))
            except Unfit as reason:
                self._give_up(assembly, reason)
        return count_rows(assembly.lane_maker, epoch)

    def _give_up(self, assembly: Assembly, reason: Unfit) -> None:
        if reason.args:
            self.has_worker = False
            assembly.chains.policy.tell(
                "inline",
                f"The graph cannot run in a worker ({reason}), so it runs in the training process, which is slower. "
                "Mend that or, to run it there without this warning, pass prefetch=0.",
            )


def _wants_a_worker(assembly: Assembly) -> bool:
    options = assembly.blueprint.options
    if options.prefetch == 0 or sys.platform != "linux":
        return False
    size = sum(source.size for source in assembly.chains.sources.values())
    has_items = assembly.form.modalities or assembly.form.processor
    return bool(options.prefetch or options.workers or has_items or size >= LEAST_FOR_A_WORKER)


def _count(assembly: Assembly, epoch: int) -> list[int]:
    return [count_rows(assembly.lane_maker, epoch)]


def _batches(assembly: Assembly, position: Position, budget: Budget) -> Items:
    return _items(assembly, assembly.root, position, budget, partial(_position_after, root=assembly.root))


def steps_of(assembly: Assembly, position: Position, budget: Budget) -> Items:
    """Inline, and without making batches of them."""
    return _items(assembly, assembly.batcher, position, budget, lambda step: step.after)


def _items(
    assembly: Assembly, node: BaseNode[Any], position: Position, budget: Budget, after: Callable[[Any], Position]
) -> Items:
    chains, ledger = assembly.chains, Ledger(assembly.chains.policy)
    ledger.counts = position.counts
    while True:
        with ledger:
            assembly.start_at(position, budget)
            node.reset()
        while True:
            with ledger:
                if (item := next(node, _END)) is _END:
                    break
            position = after(item)
            if ledger.counts or position.counts:
                position = position._replace(counts=ledger.counts)
            yield item, position
            if not position.epoch_row or budget.is_spent(position.tokens, chains.layout, chains.epochs):
                return
        if not position.epoch_row:
            raise no_rows("The data", assembly.batcher.after_epoch().all_counts())
        # With drop_last and a larger batch, a loaded epoch may have no whole step left.
        position = assembly.batcher.after_epoch()


def _position_after(batch: Batch, root: BaseNode[Any]) -> Position:
    if not isinstance(batch, Batch):
        check_item(Batch, batch, root)
    if not batch.info.after.lanes:
        raise SchemaError("A step gave a batch a new `info`, which lacks the position. Pass on the one that it had.")
    return batch.info.after
