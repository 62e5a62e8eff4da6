"""Where a loader's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.window import Window


@contextmanager
def seconds_by_node() -> Iterator[dict[str, float]]:
    """Collects the time inside each class of node, less that in the nodes that it draws on. It needs one thread."""
    seconds: dict[str, float] = defaultdict(float)
    inner = [0.0]

    def timing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed(node: BaseNode[Any]) -> Any:
            inner.append(0.0)
            started = time.perf_counter()
            try:
                return original(node)
            finally:
                whole = time.perf_counter() - started
                seconds[type(node).__name__] += whole - inner.pop()
                inner[-1] += whole

        return timed

    with (
        patch.object(BaseNode, "__next__", timing(BaseNode.__next__)),
        patch.object(Window, "rest", timing(Window.rest)),
    ):
        yield seconds
