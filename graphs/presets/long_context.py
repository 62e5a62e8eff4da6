"""The presets of the long-context graphs."""

from tokenloom.graphs.presets.base import Preset

PRESETS: dict[str, Preset] = {}
