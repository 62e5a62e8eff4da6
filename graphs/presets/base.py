"""What a preset is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenloom.schemas.batch import Batch


class Preset(NamedTuple):
    graph: str
    options: Mapping[str, Any]
    """The paper's options. The user's replace them."""
    convert: Callable[[Batch], Any] | None = None
    """From a batch to the structure that the paper's trainer reads."""
    adjust: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Completes the call's options, `data` among them, where they depend on what the user gave."""
