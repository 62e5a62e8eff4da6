"""The options of graphs.build that are there for its steps: whatever their constructors name."""

from collections.abc import Collection, Iterable
from dataclasses import field, fields, make_dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import PositiveInt

from tokenloom.graphs.sources import source_options
from tokenloom.graphs.steps import Stages
from tokenloom.graphs.supply import OWN_NAMES
from tokenloom.nodes.core.graph_step import GraphStep
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import PER_SOURCE, Options


def options_for(steps: Iterable[GraphStep]) -> type[Options]:
    taken = {*OWN_NAMES, *(one.name for one in fields(Options)), *dir(Options)}
    names = {name for step in steps for name in step.parameters} - taken
    return _with_fields(tuple(sorted(names)))


@cache
def _with_fields(names: tuple[str, ...]) -> type[Options]:
    more = [
        (name, PositiveInt | None if name == "seq_len" else Annotated[Any, PER_SOURCE], field(default=None))
        for name in names
    ]
    return make_dataclass("Options", more, bases=(Options,), frozen=True, kw_only=True) if more else Options


def refuse_unused(options: Options, stages: Stages) -> None:
    """An option is unused if each step that names it has a value of its own, or follows the mix of sources."""
    names = {one.name for one in fields(options)} - {one.name for one in fields(Options)}
    open_to_all, open_to_sources = _open(step for stage in stages for step in stage), _open(stages.source)
    for name in sorted(names):
        value = getattr(options, name)
        if value is not None and name not in open_to_all:
            raise OptionError(f"No step would use {name}={value!r}: each that takes it has its own. Leave one out.")
        for source, (own, _) in source_options(options).items():
            if getattr(own, name) not in (None, value) and name not in open_to_sources:
                raise OptionError(f"Source {source!r} sets {name}, but no step before the mix would use it.")


def _open(steps: Iterable[GraphStep]) -> Collection[str]:
    return {name for step in steps for name in step.parameters if name not in step.keywords}
