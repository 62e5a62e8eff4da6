"""Counting a template's work. Some go through all the earlier messages for each one, as Gemma 4's does."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jinja2 import Environment, Template, nodes

_COUNTED = "tokenloom_counted"


def takes_more_steps(most: int, environment: Environment, source: str, variables: dict[str, Any]) -> bool:
    """Whether its loops go round more often than that. It is stopped as soon as they do."""
    steps = 0

    def counted(items: Iterable[Any]) -> Iterator[Any]:
        nonlocal steps
        for item in items:
            steps += 1
            if steps > most:
                raise OverflowError
            yield item

    with suppress(Exception):  # The real rendering tells of any other fault.
        _counting(environment, source).render(variables | {_COUNTED: counted})
    return steps > most


@lru_cache(maxsize=8)
def _counting(environment: Environment, source: str) -> Template:
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Call(nodes.Name(_COUNTED, "load"), [loop.iter], [], None, None)
    tree.set_environment(environment)
    return environment.from_string(tree)
