"""Recipes: a graph or preset and its options, as YAML."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tokenloom.graphs.calls import Graph, build, graph_named
from tokenloom.graphs.presets import preset, preset_named
from tokenloom.graphs.run.loader import Loader
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.memory import InMemory, wrapped
from tokenloom.schemas.options.common import PATH, Options
from tokenloom.schemas.options.parsing import marked

_FOLDER_OR_HUB_NAME = ("tokenizer", "processor")
_SOURCE = object()


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key that is written twice, of which YAML would keep the last: a source would vanish from its mix."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}.")
        return node


# YAML 1.1 takes 1e6 for text.
_RecipeLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+\.?\d*[eE][-+]?\d+$"), "0123456789")


def load(recipe: str | os.PathLike[str], **overrides: Any) -> Loader[Any]:
    """The loader that a YAML file describes. Its paths are relative to the file; those in `overrides` are not."""
    return loader_of(read_recipe(recipe) | overrides)


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        recipe = yaml.load(Path(path).read_bytes(), _RecipeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise OptionError(f"Cannot read the recipe {os.fspath(path)}: {error}") from None
    if not isinstance(recipe, dict):
        raise OptionError(f"The recipe {os.fspath(path)} should be a mapping, such as `graph: pretrain` and options.")
    folder = Path(path).absolute().parent
    anchored: dict[str, Any] = _anchored(recipe, folder, marked(graph_of(recipe).options, PATH))
    return anchored


def graph_of(recipe: Mapping[str, Any]) -> Graph:
    if ("graph" in recipe) == ("preset" in recipe):
        raise OptionError("A recipe names either a `graph` or a `preset`.")
    if recipe.get("graph") == "build":
        return Graph(build, Options, None)
    return graph_named(str(recipe["graph"]) if "graph" in recipe else preset_named(str(recipe["preset"])).graph)


def loader_of(recipe: Mapping[str, Any]) -> Loader:
    graph = graph_of(recipe)
    options = {str(name): value for name, value in recipe.items() if name not in ("graph", "preset")}
    if "data" not in options:
        raise OptionError("The option data is required.")
    return preset(recipe["preset"], **options) if "preset" in recipe else graph.call(**options)


def _anchored(value: Any, folder: Path, paths: frozenset[str], key: object = None) -> Any:
    """The value under `key`, with its paths made to start at `folder`. `paths` names the options that hold some."""
    if isinstance(wrapped(value), InMemory) and key in ("data", _SOURCE):
        return value
    if isinstance(value, list):
        return [_anchored(entry, folder, paths, key) for entry in value]
    if isinstance(value, dict):
        # The keys of a mix are the user's names for its sources, each of which is data again.
        return {
            name: _anchored(entry, folder, paths, _SOURCE if key == "data" else name) for name, entry in value.items()
        }
    if not isinstance(value, str) or "://" in value:
        return value
    if key is _SOURCE or key in paths or (key in _FOLDER_OR_HUB_NAME and (folder / value).is_dir()):
        return str(folder / os.path.expanduser(value))
    return value
