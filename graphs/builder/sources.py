"""Reading the `data` option: one source, or a mix."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

from tokenloom.nodes.io.sources.domains import domain_lists
from tokenloom.nodes.io.storage.split_names import ALL, is_held_out, is_of, is_training, listed
from tokenloom.nodes.stream.weights import Schedule, shares_at, turning_points
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.memory import InMemory, wrapped
from tokenloom.schemas.options.common import PER_SOURCE, Options
from tokenloom.schemas.options.context import DomainOptions
from tokenloom.schemas.options.parsing import marked, parse_options, unknown, values_of

OptionsT = TypeVar("OptionsT", bound=Options)
DomainsT = TypeVar("DomainsT", bound=DomainOptions)
_ABOUT_THE_RECORDS = ("type", "version", "name", "description")


def source_options(options: OptionsT) -> dict[str, tuple[OptionsT, Schedule | None]]:
    """Each source's own options and its weight, by name. A plain `data` is one source, called "data"."""
    if not isinstance(options.data, Mapping):
        return {"data": (options, None)}
    if not options.data:
        raise OptionError('data is an empty mix. Write it as {"web": {"data": ..., "weight": 0.7}, ...}.')
    _refuse_records_under_a_key(options.data)
    sources = {str(name): _one_source(str(name), entry, options) for name, entry in options.data.items()}
    sources = {name: sources[name] for name in _of_the_split(sources, options.dataset_split)}
    weights = {name: weight for name, (_, weight) in sources.items() if weight is not None}
    if weights:
        if missing := [name for name in sources if name not in weights]:
            raise OptionError(f"Source {missing[0]!r} has no weight. Give every source one, or none for their union.")
        for name in (name for name, (own, _) in sources.items() if own.repeats != 1):
            raise OptionError(f"Source {name!r} has repeats, but its weight decides how often it is read. Drop one.")
        _check_some_weight(weights)
        if not options.repeat and options.epoch_size is None:
            raise OptionError("A weighted mix has no natural end. Pass repeat=True or epoch_size, or drop the weights.")
    return sources


def _of_the_split(sources: Mapping[str, tuple[Options, Schedule | None]], wanted: str) -> list[str]:
    """Sources that are called "train" and "test" are splits, as they are to `datasets`."""
    if wanted == ALL or not (any(map(is_training, sources)) and any(map(is_held_out, sources))):
        return list(sources)
    others = {name for name in sources if is_held_out(name) or not is_training(wanted)}
    others = {name for name in others if not is_of(name, wanted) and sources[name][0].dataset_split != ALL}
    if len(others) == len(sources):
        raise OptionError(f"data has no split {wanted!r}. Pass dataset_split, one of {listed(sources)}.")
    for name in sorted(others):
        if sources[name][1] is not None:
            raise OptionError(
                f"Source {name!r} has a weight, but by its name it is not of the split {wanted!r}. Leave it out of "
                f'the mix or, to read it, give it dataset_split="{ALL}".'
            )
    return [name for name in sources if name not in others]


def _refuse_records_under_a_key(data: Mapping[Any, Any]) -> None:
    """As json.load gives {"version": 1, "data": [...]}, which is no mix."""
    lists = [name for name, value in data.items() if isinstance(wrapped(value), InMemory)]
    for name, value in data.items():
        if lists and (isinstance(value, Real) or (name in _ABOUT_THE_RECORDS and isinstance(value, str))):
            raise OptionError(
                f"data is a dict, and so a mix, but its {name!r} is no source. If the records are those under "
                f'{lists[0]!r}, pass that list alone. Otherwise write a source as {{"data": ..., "weight": ...}}.'
            )


def with_domain_lists(options: DomainsT) -> DomainsT:
    """`domains` in one spelling and with each source, for a state to check: two may have files of like sizes."""
    lists = {
        name: None if own.domains is None else domain_lists(own.domains)
        for name, (own, _) in source_options(options).items()
    }
    if not isinstance(options.data, Mapping):
        return replace(options, domains=lists["data"])
    mix = {str(name): entry_of(entry) | {"domains": lists.get(str(name))} for name, entry in options.data.items()}
    return replace(options, domains=None, data=mix)


def entry_of(source: Any) -> dict[str, Any]:
    """A source of a mix as a new dict of its options. It may be written as its data alone."""
    entry = dict(source) if isinstance(wrapped(source), Mapping) else {"data": source}
    return entry | {"data": wrapped(entry.get("data"))}


def unweighted(source: Any) -> dict[str, Any]:
    return entry_of(source) | {"weight": None, "max_epochs": None}


def _one_source(name: str, entry: Any, options: OptionsT) -> tuple[OptionsT, Schedule | None]:
    own = entry_of(entry)
    allowed = {"data", "weight", *marked(type(options), PER_SOURCE)}
    try:
        for key in own.keys() - allowed:
            raise OptionError(unknown("option of a source", key, allowed))
        if own.get("data") is None or isinstance(own["data"], Mapping):
            raise OptionError('It needs "data": a path, folder, pattern or URL, a list of them, or data in memory.')
        weight = own.pop("weight", None)
        return parse_options(type(options), values_of(options) | own), None if weight is None else _schedule(weight)
    except OptionError as error:
        raise OptionError(f"Source {name!r}: {error}") from None


def _schedule(weight: Any) -> Schedule:
    points = weight if isinstance(weight, list | tuple) else [(0, weight)]
    if not points or not all(
        isinstance(one, list | tuple) and len(one) == 2 and all(map(_is_amount, one)) for one in points
    ):
        raise OptionError(
            f"weight={weight!r} should be a number, 0 or more, or points [[tokens, weight], ...] of such."
        )
    positions = [tokens for tokens, _ in points]
    if positions != sorted(positions) or any(a == c for a, c in zip(positions, positions[2:], strict=False)):
        raise OptionError(
            f"The points of weight={weight!r} should be in order of tokens, and at most two at one place."
        )
    if 0 < positions[-1] <= 1:
        raise OptionError(f"The points of weight={weight!r} stand at numbers of tokens, not at fractions of the run.")
    return Schedule.of(points)


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _check_some_weight(weights: Mapping[str, Schedule]) -> None:
    points = turning_points(weights.values())
    for before_steps in (False, True):
        for tokens, total in zip(points, shares_at(weights, points, before_steps).sum(axis=0), strict=True):
            if not total:
                raise OptionError(f"All weights are 0{f' at {tokens:,.0f} tokens' if len(points) > 1 else ''}.")
