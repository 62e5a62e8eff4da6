"""From the recipe of a training run to that of what is stored for it."""

from collections.abc import Mapping
from typing import Any

from tokenloom.graphs.builder.sources import entry_of
from tokenloom.graphs.presets import preset_named
from tokenloom.graphs.recipe import graph_of
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.context import ContextOptions
from tokenloom.schemas.options.parsing import parse_options
from tokenloom.tools.prepare.parts import WRITERS

_NO_SIDE_DATA = {"retrieval": None, "distill": None}


def recipe_to_store(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """It names a graph, and asks for nothing that is made from the output afterwards."""
    graph_of(recipe)
    if "data" not in recipe:
        raise OptionError("The option data is required.")
    options = {name: value for name, value in recipe.items() if name not in ("graph", "preset")}
    preset = preset_named(recipe["preset"]) if "preset" in recipe else None
    graph = preset.graph if preset else recipe["graph"]
    if graph not in WRITERS:
        raise OptionError(f"prepare serves {' and '.join(WRITERS)}. {graph} reads its data as it is.")
    options = preset.options_for(options) if preset else options
    # Token files don't depend on the length of rows.
    return {"graph": graph, **({"seq_len": 2048} | options if graph == "pretrain" else _windows_alone(options))}


def _windows_alone(options: dict[str, Any]) -> dict[str, Any]:
    options = options | _NO_SIDE_DATA | {"contexts": "dummy"}
    if isinstance(options["data"], Mapping):
        options["data"] = {name: entry_of(entry) | _NO_SIDE_DATA for name, entry in options["data"].items()}
    sizes = {name: options[name] for name in options.keys() & {"seq_len", "num_context", "context_size", "prev_len"}}
    parsed = parse_options(ContextOptions, {"data": "", "batch_size": 1, "contexts": "dummy", **sizes})
    # The previous tokens are stored, and so not counted as cut, wherever they can serve as contexts.
    return options | ({"contexts": "previous"} if parsed.previous_tokens >= parsed.context_tokens else {})
