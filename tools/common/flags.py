"""From the words of a command line, or the arguments of a Python call, to a recipe."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Union

import typer
import yaml
from pydantic import TypeAdapter, ValidationError

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.memory import wrapped
from tokenloom.schemas.options.parsing import unknown

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

Target = Union[str, os.PathLike[str], Mapping[str, Any], "Loader[Any]"]
"""A recipe's path, a graph's or preset's name, a recipe as a dict, or a loader, which is left as it is."""

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="WHAT",
        help="A recipe's YAML file, or a graph's or preset's name and then its data. Every option of the graph is a "
        "flag, as in: pretrain data/ --tokenizer openai-community/gpt2 --seq-len 2048 --batch-size 8 --no-shuffle",
    ),
]
"""The type of a command's first parameter, `words`, which takes all that the command's own options don't."""

Accumulate = Annotated[
    Any,
    typer.Option(parser=yaml.safe_load, metavar="N", help="The batches in an optimizer step, or [[tokens, N], ...]."),
]

TAKES_FLAGS = {"ignore_unknown_options": True}
"""The `context_settings` of a command that takes `Words`."""

_NOT_PLAIN_TEXT = re.compile(r"-?[\d._]+|true|false|null|[\[{].*", re.DOTALL)


def recipe_of(target: Target, data: Any = None, **options: Any) -> dict[str, Any]:
    """The recipe that `graphs.recipe.loader_of` takes. `data` and `options` replace the target's own."""
    if isinstance(target, str | os.PathLike):
        recipe = _named(os.fspath(target))
    else:
        recipe = dict(target) if isinstance(target, Mapping) else _recipe_behind(target)
    recipe = recipe | ({} if data is None else {"data": data}) | options
    return recipe | {"data": wrapped(recipe["data"])} if "data" in recipe else recipe


def recipe_from_words(words: Sequence[str]) -> dict[str, Any]:
    """Reads `pretrain a.jsonl b.jsonl --seq-len 128 --no-shuffle` and `recipe.yaml --seed=1`."""
    from tokenloom.graphs.recipe import graph_of

    if words[0].startswith("--"):
        raise OptionError(f"Name a recipe, a graph or a preset before {words[0]}.")
    recipe, rest, paths = recipe_of(words[0]), list(words[1:]), []
    types = {field.name: field.type for field in fields(graph_of(recipe).options)}
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            paths.append(word)
            continue
        flag, has_value, text = word[2:].partition("=")
        name = flag.replace("-", "_")
        negated = name not in types and name.startswith("no_")
        name = name.removeprefix("no_") if negated else name
        if name not in types:
            raise OptionError(unknown("option", f"--{flag}", (f"--{known.replace('_', '-')}" for known in types)))
        if not has_value:
            text = "false" if negated else _next_value(flag, rest, types[name])
        if name in ("filter", "transform"):
            recipe[name] = _function_named(flag, text)
        elif name == "columns" and "=" in text and not text.startswith("{"):
            recipe[name] = (recipe.get(name) or {}) | _pairs(text)
        else:
            recipe[name] = _value(text, types[name])
    return recipe_of(recipe, paths[0] if len(paths) == 1 else paths or None)


def _recipe_behind(loader: Any) -> dict[str, Any]:
    if not hasattr(loader, "blueprint"):
        raise OptionError(f"Pass a recipe, a graph's name or a loader, not {loader!r:.80}.")
    layout = {"rank": loader.layout.rank, "world_size": loader.layout.world_size, "mesh": None}
    return {**loader.blueprint.recipe, **layout, "tokenizer": loader.encoder}


def _named(name: str) -> dict[str, Any]:
    from tokenloom.graphs.calls import GRAPHS
    from tokenloom.graphs.presets import PRESETS
    from tokenloom.graphs.recipe import read_recipe

    if name in (*GRAPHS, *PRESETS, "build"):
        return {"preset" if name in PRESETS else "graph": name}
    if Path(name).suffix in (".yaml", ".yml", ".json"):
        return read_recipe(name)
    raise OptionError(f"{unknown('graph or preset', name, [*GRAPHS, *PRESETS])} Or name a recipe's .yaml file.")


def _next_value(flag: str, rest: list[str], annotation: Any) -> str:
    is_switch = _fits(True, annotation, strict=True) and not _fits("", annotation, strict=True)
    if is_switch:
        return rest.pop(0).lower() if rest and rest[0].lower() in ("true", "false", "null") else "true"
    if not rest or rest[0].startswith("--"):
        raise OptionError(f"--{flag} needs a value.")
    return rest.pop(0)


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(ours and theirs for ours, _, theirs in pairs):
        raise OptionError(f"--columns {text} should read like prompt=q,completion=a.")
    return {ours.strip(): theirs.strip() for ours, _, theirs in pairs}


def _value(text: str, annotation: Any) -> Any:
    """What the text means in YAML, unless the option wants the text itself, as in `--fields [question]`."""
    if not _NOT_PLAIN_TEXT.fullmatch(text):
        return text
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return text if _fits(text, annotation) and not _fits(value, annotation) else value


def _fits(value: Any, annotation: Any, strict: bool = False) -> bool:
    try:
        TypeAdapter(annotation).validate_python(value, strict=strict)
    except ValidationError:
        return False
    return True


def _function_named(flag: str, name: str) -> Callable[[Any], Any]:
    """Only a command line may name code: a recipe or a data file never does."""
    remedy = "Write module:function, for a module in this folder or an installed one."
    if ":" not in name:
        raise OptionError(f"--{flag} {name} names no function. {remedy}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: Callable[[Any], Any] = pkgutil.resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"--{flag} {name}: {error}. {remedy}") from None
    if not callable(function):
        raise OptionError(f"--{flag} {name} is a {type(function).__name__}. {remedy}")
    return function
