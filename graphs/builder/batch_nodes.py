"""Refusing state in a node after the batcher: a rank's rows change with the world size, so it could not resume."""

import warnings
from collections import deque
from random import Random
from typing import Any

import numpy as np
import torch
from torchdata.nodes import BaseNode, ParallelMapper, PinMemory, Prefetcher

from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.core.node import Map, Stage, upstream
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.stream.batcher import NO_STATE, Batcher
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.plain import plain

_HOLD_ONLY_WHAT_IS_AHEAD = (Batcher, Prefetcher, PinMemory, ParallelMapper)
_REMEDY = "Work it out from the step's number or with nodes.random_for, or do it in a node that takes Row."


def check_batch_nodes(last: BaseNode[Any]) -> None:
    for node in upstream(last):
        name = type(node).__name__
        if isinstance(node, Window):
            raise SchemaError(f"{name} buffers, but a state leaves out the batch nodes. Make it a node that takes Row.")
        if _adds_state(node):
            raise SchemaError(f"{name} has a state of its own, but a state leaves out the batch nodes. {_REMEDY}")
        if isinstance(node, Map) and not type(node).__module__.startswith("tokenloom."):
            _watch_first_call(node)


def _adds_state(node: BaseNode[Any]) -> bool:
    if isinstance(node, _HOLD_ONLY_WHAT_IS_AHEAD) or type(node).get_state is Stage.get_state:
        return False
    source = getattr(node, "source", None)
    return not _only_wraps(node.state_dict(), source.state_dict() if isinstance(source, BaseNode) else NO_STATE)


def _only_wraps(state: Any, inner: Any) -> bool:
    if state == inner:
        return True
    return isinstance(state, dict) and bool(state) and all(_only_wraps(value, inner) for value in state.values())


def _watch_first_call(node: Map[Any, Any]) -> None:
    """A counter in an attribute is state too, though nothing declares it."""

    def first_run(item: Any) -> Any:
        vars(node).pop("run", None)
        before, result = _numbers_in(node), node.run(item)
        if changed := [name for name, value in _numbers_in(node).items() if before.get(name, value) != value]:
            found = f"{type(node).__name__} changes its attribute {changed[0]}, but a state leaves out the batch nodes"
            with uncounted(silent=True):
                if repr(plain(node.run(item))) != repr(plain(result)):
                    raise SchemaError(f"{found}, so it would resume wrongly. {_REMEDY}")
            warnings.warn(f"{found}. If batches depend on it, a resume will differ. {_REMEDY}", stacklevel=1)
        return result

    vars(node)["run"] = first_run


def _numbers_in(node: object) -> dict[str, Any]:
    """Its numbers, the sizes of its containers, and the states of its random generators."""
    found = {}
    for name, value in list(vars(node).items()):
        if isinstance(value, int | float):
            found[name] = value
        elif isinstance(value, list | dict | set | deque):
            found[name] = len(value)
        elif isinstance(value, Random | np.random.Generator | np.random.RandomState | torch.Generator):
            found[name] = _state_of(value)
    return found


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return plain(generator.bit_generator.state)
    return plain(generator.getstate() if isinstance(generator, Random) else generator.get_state())
