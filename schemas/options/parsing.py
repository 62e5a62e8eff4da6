"""Checking the options of a call, with messages that say what would be right."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields, make_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import PositiveInt, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import PER_SOURCE, Options, ReadOptions

OptionsT = TypeVar("OptionsT", bound=ReadOptions)


adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parse_options(schema: type[OptionsT], given: Mapping[str, Any]) -> OptionsT:
    try:
        options: OptionsT = adapter(schema).validate_python(dict(given))
    except ValidationError as error:
        faults = error.errors()
        if isinstance(cause := faults[0].get("ctx", {}).get("error"), OptionError) and not faults[0]["loc"]:
            raise cause from None
        # A misspelt name also shows up as a missing one, which would only confuse.
        misspelt = [fault for fault in faults if fault["type"] == "unexpected_keyword_argument"]
        first_of_each = {fault["loc"][:1]: fault for fault in reversed(misspelt or faults)}
        raise OptionError(" ".join(_explain(schema, fault) for fault in reversed(first_of_each.values()))) from None
    return options


def values_of(options: ReadOptions) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(options)}


def marked(schema: type[ReadOptions], mark: str) -> frozenset[str]:
    """The names of the options that carry this mark."""
    return frozenset(field.name for field in fields(schema) if mark in getattr(field.type, "__metadata__", ()))


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """A message for a misspelt name that lists the right ones."""
    names = sorted(known)
    guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), names, n=1))
    return f"Unknown {what} {name!r}.{guess} Choose from: {', '.join(names)}."


def _explain(schema: type[ReadOptions], fault: ErrorDetails) -> str:
    # Pydantic also puts the members of a union in the path, spelled with brackets.
    name = ".".join(part for part in map(str, fault["loc"]) if "[" not in part)
    if fault["type"] == "unexpected_keyword_argument" and len(fault["loc"]) == 1:
        return unknown("option", name, (field.name for field in fields(schema)))
    if fault["type"] == "missing":
        return f"The option {name} is required."
    message = fault["msg"].removeprefix("Value error, ")
    return f"{name}={fault['input']!r}: {message.rstrip('.')}." if name else message


@cache
def options_with(names: tuple[str, ...]) -> type[Options]:
    """Those of every graph, and these."""
    more = [
        (name, PositiveInt | None if name == "seq_len" else Annotated[Any, PER_SOURCE], field(default=None))
        for name in names
    ]
    if not more:
        return Options
    return make_dataclass("Options", more, bases=(Options,), namespace={"_added": names}, frozen=True, kw_only=True)


def rebuilt(options: Options, **changes: Any) -> tuple[Any, ...]:
    """What pickle needs for a copy with these changes. It could not find a class that `options_with` has made."""
    return _empty, (getattr(options, "_added", type(options)),), vars(options) | changes


def _empty(kind: type[Options] | tuple[str, ...]) -> Options:
    return object.__new__(options_with(kind) if isinstance(kind, tuple) else kind)
