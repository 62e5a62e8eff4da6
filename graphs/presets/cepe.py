"""Not built yet."""

from tokenloom.graphs.presets.base import Preset

PRESETS: dict[str, Preset] = {}
