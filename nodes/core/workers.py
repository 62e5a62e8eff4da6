"""Running stateless nodes on several threads, without changing their order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import takewhile
from queue import SimpleQueue
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead, pull_ahead
from tokenloom.nodes.core.node import Map, Out, Stage, State, upstream
from tokenloom.nodes.core.threads import Cancelled, join_threads, start_thread, stop_if_cancelled

_Task = tuple[Future[None], Callable[[], object]]


class Pool:
    """Threads that start with the first task. Unlike the standard library's, they cannot hold up an exit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._cancelled = threading.Event()

    def submit(self, work: Callable[[], object]) -> Future[None]:
        stop_if_cancelled()
        if len(self._threads) < self.size:
            tasks = self._tasks
            self._threads.append(start_thread("worker", lambda: _serve(tasks), self._cancelled))
        future: Future[None] = Future()
        self._tasks.put((future, work))
        return future

    def cancel(self) -> None:
        """Make the tasks that are waiting or running end early."""
        self._cancelled.set()

    def close(self, patient: bool = True) -> None:
        self.cancel()
        threads, tasks = self._threads, self._tasks
        self._threads, self._tasks, self._cancelled = [], SimpleQueue(), threading.Event()
        for _ in threads:
            tasks.put(None)
        join_threads(threads, patient)


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        future, work = task
        try:
            stop_if_cancelled()
            work()
        except (Cancelled, SystemExit, KeyboardInterrupt) as error:
            future.set_exception(error)
        else:
            future.set_result(None)


class InWorkers(Stage[Any, Out]):
    """Runs the Map nodes that end at `source` in a pool, `depth` items ahead. The state is as without it."""

    def __init__(self, source: Map[Any, Out], pool: Pool, depth: int) -> None:
        super().__init__(source)
        self._maps = _maps_ending_at(source)[::-1]
        self._pool, self._depth = pool, depth

    def restore(self, state: State | None) -> State | None:
        self._running: deque[tuple[Ahead[Any], Future[None] | None]] = deque()
        self._state: State | None = None
        return state

    def get_state(self) -> State:
        return super().get_state() if self._state is None else self._state

    def next(self) -> Out:
        self._state = self.get_state()
        running = self._running
        while len(running) <= self._depth and not (running and running[-1][1] is None):
            running.append(self._start_another())
        ahead, future = running[0]
        if future is not None:
            future.result()
        item: Out = ahead.consume()
        running.popleft()
        self._state = ahead.state
        return item

    def _start_another(self) -> tuple[Ahead[Any], Future[None] | None]:
        ahead = pull_ahead(self._maps[0].pull, self.source.state_dict)
        if ahead.error is not None:
            return ahead, None
        return ahead, self._pool.submit(lambda: ahead.attempt(self._run_maps, ahead.item))

    def _run_maps(self, item: Any) -> Any:
        for node in self._maps:
            item = node.run(item)
        return item


def _maps_ending_at(node: BaseNode[Any]) -> list[Any]:
    return list(takewhile(lambda other: isinstance(other, Map), upstream(node)))


def spread(chain: BaseNode[Out], pool: Pool, depth: int) -> BaseNode[Out]:
    """Move each costly run of Map nodes in a chain to the pool."""

    def moved(node: Any) -> Any:
        costly = pool.size and any(other.costly for other in _maps_ending_at(node))
        return InWorkers(node, pool, depth) if costly else node

    for node in list(upstream(chain)):
        if isinstance(node, Stage) and not isinstance(node, Map):
            node.source = moved(node.source)
    result: BaseNode[Out] = moved(chain)
    return result
