"""The presets of the chat graphs."""

from tokenloom.graphs.presets.base import Preset

PRESETS: dict[str, Preset] = {}
