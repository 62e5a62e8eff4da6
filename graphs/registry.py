"""Declaring a prebuilt graph."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from tokenloom.graphs.loader import Loader
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import parse_options, unknown

P = ParamSpec("P")
OptionsT = TypeVar("OptionsT", bound=Options)


class Graph(NamedTuple):
    call: Callable[..., Loader]
    options: type[Options]
    records: Any
    """The Pydantic schema of its records, under the default options."""


GRAPHS: dict[str, Graph] = {}


def graph(schema: Callable[P, OptionsT], records: Any) -> Callable[[Callable[[OptionsT], Loader]], Callable[P, Loader]]:
    """Gives a function of an options object that object's keywords, so each option is declared in one place."""
    options_class = cast(type[OptionsT], schema)

    def declare(assemble: Callable[[OptionsT], Loader]) -> Callable[P, Loader]:
        def call(data: Any, **options: Any) -> Loader:
            return assemble(parse_options(options_class, {"data": data, **options}))

        call.__name__ = call.__qualname__ = assemble.__name__
        call.__doc__, call.__module__ = assemble.__doc__, assemble.__module__
        vars(call)["__signature__"] = inspect.signature(schema).replace(return_annotation=Loader)
        GRAPHS[assemble.__name__] = Graph(call, options_class, records)
        return cast(Callable[P, Loader], call)

    return declare


def graph_named(name: str) -> Graph:
    if name not in GRAPHS:
        raise OptionError(unknown("graph", name, GRAPHS))
    return GRAPHS[name]
