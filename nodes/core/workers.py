"""Running stateless nodes on several threads, without changing their order."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ahead import Ahead, pull_ahead
from tokenloom.nodes.core.node import Map, Out, Stage, State, upstream


class Pool(ThreadPoolExecutor):
    """Only a worker process has one, and its threads end with that."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "tokenloom")
        self.size = size


class InWorkers(Stage[Any, Out]):
    """Runs the Map nodes that end at `source` in a pool, `depth` items ahead. The state is as without it."""

    def __init__(self, source: Map[Any, Out], pool: Pool, depth: int) -> None:
        super().__init__(source)
        self._maps = _maps_ending_at(source)[::-1]
        self._pool, self._depth = pool, depth

    def restore(self, state: State | None) -> State | None:
        self._running: deque[tuple[Ahead[Any], Future[Any] | None]] = deque()
        self._state: State | None = None
        return state

    def get_state(self) -> State:
        return super().get_state() if self._state is None else self._state

    def next(self) -> Out:
        self._state = self.get_state()
        running = self._running
        while len(running) <= self._depth and not (running and running[-1][1] is None):
            running.append(self._start_another())
        ahead, outcome = running[0]
        if outcome is not None:
            outcome.result()
        item: Out = ahead.consume()
        running.popleft()
        self._state = ahead.state
        return item

    def _start_another(self) -> tuple[Ahead[Any], Future[Any] | None]:
        ahead = pull_ahead(self._maps[0].pull, self.source.state_dict)
        if ahead.error is not None:
            return ahead, None
        return ahead, self._pool.submit(ahead.attempt, self._run_maps, ahead.item)

    def _run_maps(self, item: Any) -> Any:
        for node in self._maps:
            item = node.run(item)
        return item


def _maps_ending_at(node: BaseNode[Any]) -> list[Any]:
    """From the last back to the first costly one."""
    maps: list[Any] = list(takewhile(lambda other: isinstance(other, Map), upstream(node)))
    while maps and not maps[-1].costly:
        maps.pop()
    return maps


def spread(chain: BaseNode[Out], pool: Pool, depth: int) -> BaseNode[Out]:
    """Move each costly run of Map nodes in a chain to the pool."""

    def moved(node: Any) -> Any:
        return InWorkers(node, pool, depth) if _maps_ending_at(node) else node

    for node in list(upstream(chain)):
        if isinstance(node, Stage) and not isinstance(node, Map | InWorkers):
            node.source = moved(node.source)
    result: BaseNode[Out] = moved(chain)
    return result
