"""Making items in a background thread."""

import threading
import weakref
from queue import SimpleQueue
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead, pull_ahead
from tokenloom.nodes.core.node import Out, Stage, State
from tokenloom.nodes.core.threads import join_threads, start_thread


class _Producer:
    """The thread and its queues. It holds no reference to the node, so an abandoned node is collected and stops it."""

    def __init__(self, source: BaseNode[Any], depth: int) -> None:
        self.ready: SimpleQueue[Ahead[Any]] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()
        for _ in range(depth):
            self.room.put(None)
        self._cancelled = threading.Event()
        self._thread = start_thread("prefetch", lambda: self._run(source), self._cancelled)

    def _run(self, source: BaseNode[Any]) -> None:
        while self.room.get() is None and not self._cancelled.is_set():
            try:
                ahead = pull_ahead(source.__next__, source.state_dict)
            except BaseException as error:
                ahead = Ahead()
                ahead.error = error
            self.ready.put(ahead)
            if ahead.error is not None:
                return

    def stop(self, patient: bool) -> None:
        self._cancelled.set()
        self.room.put(None)
        join_threads([self._thread], patient)


class Prefetch(Stage[Out, Out]):
    """Keeps `depth` items ready. The state is that of the last one handed out. An error is raised again each time."""

    def __init__(self, source: BaseNode[Out], depth: int = 4) -> None:
        super().__init__(source)
        self._depth = depth
        self._producer: _Producer | None = None

    def restore(self, state: State | None) -> State | None:
        self.close()
        self._state: State | None = None
        self._failed: Ahead[Out] | None = None
        return state

    def get_state(self) -> State:
        return super().get_state() if self._state is None else self._state

    def next(self) -> Out:
        if not self._depth:
            return self.pull()
        if self._failed is not None:
            return self._failed.consume()
        if self._producer is None:
            self._start()
        assert self._producer is not None
        ahead: Ahead[Out] = self._producer.ready.get()
        if ahead.error is None:
            self._state = ahead.state
            self._producer.room.put(None)
        else:
            self._failed = ahead
        return ahead.consume()

    def close(self, patient: bool = True) -> None:
        """Stop the thread. A later `next` goes on from the last item handed out."""
        if self._producer is not None:
            producer, self._producer = self._producer, None
            self._finalizer.detach()
            producer.stop(patient)

    def _start(self) -> None:
        if self._state is None:
            self._state = super().get_state()
        else:
            self.source.reset(self._state)
        self._producer = _Producer(self.source, self._depth)
        self._finalizer = weakref.finalize(self, self._producer.stop, False)
