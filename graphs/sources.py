"""Reading the `data` option: one source, or a mix."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import PER_SOURCE, Options
from tokenloom.schemas.options.parsing import marked, parse_options, unknown, values_of

OptionsT = TypeVar("OptionsT", bound=Options)


def source_options(options: OptionsT) -> dict[str, tuple[OptionsT, float | None]]:
    """Each source's own options and its weight, by name. A plain `data` is one source, called "data"."""
    if not isinstance(options.data, Mapping):
        return {"data": (options, None)}
    if not options.data:
        raise OptionError('data is an empty mix. Write it as {"web": {"data": ..., "weight": 0.7}, ...}.')
    sources = {str(name): _one_source(str(name), entry, options) for name, entry in options.data.items()}
    weights = {name: weight for name, (_, weight) in sources.items() if weight is not None}
    if weights:
        if missing := [name for name in sources if name not in weights]:
            raise OptionError(f"Source {missing[0]!r} has no weight. Give every source one, or none for their union.")
        if not sum(weights.values()):
            raise OptionError("All weights are 0.")
        if not options.repeat and options.epoch_size is None:
            raise OptionError("A weighted mix has no natural end. Pass repeat=True or epoch_size, or drop the weights.")
    return sources


def entry_of(source: Any) -> dict[str, Any]:
    """A source of a mix as a new dict of its options. It may be written as its paths alone."""
    return dict(source) if isinstance(source, Mapping) else {"data": source}


def unweighted(source: Any) -> dict[str, Any]:
    return entry_of(source) | {"weight": None}


def _one_source(name: str, entry: Any, options: OptionsT) -> tuple[OptionsT, float | None]:
    own = entry_of(entry)
    allowed = {"data", "weight", *marked(type(options), PER_SOURCE)}
    try:
        for key in own.keys() - allowed:
            raise OptionError(unknown("option of a source", key, allowed))
        if own.get("data") is None or isinstance(own["data"], Mapping):
            raise OptionError('It needs "data": a path, folder, pattern or URL, or a list of them.')
        weight = own.pop("weight", None)
        if weight is not None and not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise OptionError(f"weight={weight!r} should be a number, 0 or more.")
        return parse_options(type(options), values_of(options) | own), None if weight is None else float(weight)
    except OptionError as error:
        raise OptionError(f"Source {name!r}: {error}") from None
