"""Making items in a background thread, for nodes that are joined by hand. A loader has a worker instead."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead, pull_ahead
from tokenloom.nodes.core.node import Out, Stage, State


class Prefetch(Stage[Out, Out]):
    """Keeps `depth` items ready. The state is that of the last one handed out. An error is raised again each time."""

    def __init__(self, source: BaseNode[Out], depth: int = 4) -> None:
        super().__init__(source)
        self._depth, self._thread = depth, ThreadPoolExecutor(1)

    def restore(self, state: State | None) -> State | None:
        self._thread.shutdown(cancel_futures=True)
        self._thread, self._coming = ThreadPoolExecutor(1), deque[Future[Ahead[Out]]]()
        self._state: State | None = None
        return state

    def get_state(self) -> State:
        return super().get_state() if self._state is None else self._state

    def next(self) -> Out:
        if not self._depth:
            return self.pull()
        self._state, coming = self.get_state(), self._coming
        while len(coming) <= self._depth:
            coming.append(self._thread.submit(copy_context().run, self._after, coming[-1] if coming else None))
        item = coming[0].result().consume()
        self._state = coming.popleft().result().state
        return item

    def _after(self, before: Future[Ahead[Out]] | None) -> Ahead[Out]:
        """Nothing is pulled past an error or the end."""
        if before and before.result().error is not None:
            return before.result()
        return pull_ahead(self.source.__next__, self.source.state_dict)
