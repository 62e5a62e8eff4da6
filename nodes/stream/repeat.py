"""One epoch after another."""

from collections.abc import Callable
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Node, Out, Stage, State


class Repeat(Stage[Any, Out]):
    """Runs `make_epoch(0)`, `make_epoch(1)` and so on. `between` is called after each, and may raise to end a spin."""

    def __init__(self, make_epoch: Callable[[int], BaseNode[Out]], between: Callable[[], object] = bool) -> None:
        super().__init__(make_epoch(0))
        self._make_epoch, self._between = make_epoch, between

    def restore(self, state: State | None) -> State | None:
        self._begin(state["epoch"] if state else 0)
        return state["source"] if state else None

    def get_state(self) -> State:
        return {"epoch": self._epoch, "source": self.source.state_dict()}

    def next(self) -> Out:
        while True:
            try:
                item: Out = self.pull()
            except StopIteration:
                self._between()
                self._begin(self._epoch + 1)
            else:
                return item

    def can_pass(self, most: int) -> int:
        return self.source.can_pass(most) if isinstance(self.source, Node) else 0

    def pass_over(self, amount: int) -> None:
        if amount and isinstance(self.source, Node):
            self.source.pass_over(amount)

    def _begin(self, epoch: int) -> None:
        self._epoch, self.source = epoch, self._make_epoch(epoch)
