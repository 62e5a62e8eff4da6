"""The images and clips of a graph that has a processor, on their way from a record to a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

LOADED = "loaded_items"
"""The field of a row with its list of BatchItem."""
HELD_BYTES = "held_bytes"
"""The field of a document or row that says how much memory its items take, so that a window can hold fewer."""
MOST_HELD_BYTES = 256 << 20
"""By one window."""

Size = tuple[int, ...]
"""An image's width and height, or a clip's samples."""


class Expansion(NamedTuple):
    """The text that a processor puts in place of an item's placeholder, with each run of its token written once."""

    text: str
    runs: tuple[int, ...]


class Measured(NamedTuple):
    """An item of which only the header has been read."""

    source: Any
    size: Size
    expansion: Expansion


class BatchItem(NamedTuple):
    """An image or clip of a batch."""

    kind: str
    """Either "image" or "audio"."""
    source: Any
    """As the record holds it."""
    digest: bytes
    """Of its content."""
    tokens: int
    """The positions that the model fills with it."""
    tensors: Mapping[str, Any]
    """The processor's, until they have been joined to the batch's."""
    document: int = 0
    """Its record's number in the row."""
    start: int = 0
    """Its first position in the row."""
    slices: Mapping[str, tuple[slice, ...]] = {}
    """Where it lies in each of the batch's tensors."""
