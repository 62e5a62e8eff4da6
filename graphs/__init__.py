"""The prebuilt graphs, the builder behind them, and the loader that they return."""

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.prebuilt.pretrain import pretrain
from tokenloom.graphs.presets import preset
from tokenloom.graphs.recipe import load
from tokenloom.graphs.state import gather_state, merge_states

__all__ = [
    "Loader",
    "build",
    "gather_state",
    "load",
    "merge_states",
    "preset",
    "pretrain",
]
