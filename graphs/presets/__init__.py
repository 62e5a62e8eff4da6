"""The papers' loaders: a graph, the paper's options, and the structure that its trainer reads."""

from collections.abc import Mapping
from typing import Any

from tokenloom.graphs.calls import graph_named
from tokenloom.graphs.presets import cepe, cream, longllama, seminat, sharedllm, sonicverse
from tokenloom.graphs.presets.base import Preset
from tokenloom.graphs.run.loader import Loader
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.memory import wrapped
from tokenloom.schemas.options.parsing import unknown

PRESETS: dict[str, Preset] = {
    name: preset
    for paper in (longllama, cepe, sharedllm, cream, seminat, sonicverse)
    for name, preset in paper.PRESETS.items()
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise OptionError(unknown("preset", name, PRESETS))
    return PRESETS[name]


def preset(name: str, data: Any, **overrides: Any) -> Loader[Any]:
    """A paper's loader on your data. `overrides` are options of its graph, `tokenizer` and `batch_size` among them."""
    chosen = preset_named(name)
    given = {"data": wrapped(data), **overrides}
    if chosen.needs and not _is_given(chosen.needs[0], given):
        raise OptionError(f"The preset {name} needs {', '.join(chosen.needs)}.")
    loader = graph_named(chosen.graph).call(**chosen.options_for(given))
    loader.convert = chosen.convert
    return loader


def _is_given(option: str, options: Mapping[str, Any]) -> bool:
    sources = options["data"].values() if isinstance(options["data"], Mapping) else ()
    return any(isinstance(entry, Mapping) and entry.get(option) for entry in (options, *sources))
