"""The keywords of nodes' constructors."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from inspect import Parameter, signature
from typing import Any, TypeVar, cast

import numpy as np
from pydantic import ConfigDict, ValidationError, validate_call

from tokenloom.schemas.errors import OptionError

T = TypeVar("T")
Init = TypeVar("Init", bound=Callable[..., None])


@cache
def keywords_of(node: type, method: str = "__init__") -> Mapping[str, Parameter]:
    """Its named parameters, but for the source. Where it takes `**others`, those of its base too."""
    found: dict[str, Parameter] = {}
    for base in (base for base in node.__mro__[:-1] if method in vars(base)):
        parameters = list(signature(getattr(base, method)).parameters.values())
        own = parameters[2:] if method == "__init__" else parameters
        found = {one.name: one for one in own if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)} | found
        if not parameters or parameters[-1].kind is not Parameter.VAR_KEYWORD:
            break
    return found


def checks_keywords(init: Init) -> Init:
    """Has Pydantic check a constructor's arguments by their annotations, and notes them in the node's `arguments`.

    An optional one that a subclass does not pass on is taken from what the builder has `offered`.
    """
    parameters = list(signature(init).parameters.values())[1:]
    defaults = {one.name: one.default for one in parameters if one.default is not Parameter.empty}
    in_order = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]

    @wraps(init)
    def checked(node: Any, /, *arguments: Any, **keywords: Any) -> None:
        given = dict(zip(in_order[1:], arguments[1:], strict=False))
        keywords = {name: node.offered[name] for name in (defaults.keys() & node.offered) - given.keys()} | keywords
        node.arguments = {**node.arguments, **defaults, **given, **keywords}
        checked_call(type(node), init, node, *arguments, **keywords)

    return cast(Init, checked)


def checked_call(owner: type, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    try:
        named = {name: _exact(value) for name, value in keywords.items()}
        return cast(T, _validating(function)(*map(_exact, arguments), **named))
    except ValidationError as error:
        if error.title != function.__qualname__:  # It is from the function's body.
            raise
        fault, names = error.errors()[0], list(signature(function).parameters)
    name = names[min(place, len(names) - 1)] if isinstance(place := fault["loc"][0], int) else place
    if fault["type"] == "missing_argument":
        raise OptionError(f"{owner.__name__} needs {name}.")
    raise OptionError(f"{owner.__name__} has {name}={fault['input']!r}: {fault['msg']}.")


def _exact(value: Any) -> Any:
    """Pydantic would take a numpy integer through a float."""
    return int(value) if isinstance(value, np.integer) else value


@cache
def _validating(function: Callable[..., Any]) -> Callable[..., Any]:
    return validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
