"""Files, their parts, and places in them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MANIFEST = ".tokenloom.json"
"""Describes a prepared folder. It is hidden, so that no loader takes it for data."""


@dataclass(eq=False, repr=False)
class DataFile:
    """One file of a source."""

    fs: Any
    """The fsspec file system."""
    path: str
    """The path inside `fs`."""
    url: str
    """How messages name it."""
    size: int
    format: str
    compression: str | None = None
    stamp: str | None = None
    """What storage said of its version when it was listed, such as an ETag or a time."""
    name: str = ""
    """The path below the source's common folder, which stays the same when the data moves."""
    source: str = "data"
    left_out: bool = False
    """Whether it is of another split, and is listed only to keep the order of a run that began with it."""
    unit: str = "line"
    """What a position in it counts: "line" or "record" from 1, or "row", "token" or "byte" from 0."""
    meta: dict[str, Any] = field(default_factory=dict)
    """What the format learnt while the folder was listed."""
    line_at: Callable[[int], int | None] | None = None
    """Finds the line at a byte, where that is worth the reading."""

    @property
    def revision(self) -> str | None:
        return self.meta.get("revision")

    @property
    def saved_as(self) -> str | None:
        return self.meta.get("saved_as")

    def locate(self, position: int) -> tuple[str, int]:
        """The unit and number by which a person finds this position."""
        line = self.line_at(position) if self.line_at else None
        return (self.unit, position) if line is None else ("line", line)

    def describe(self, position: int) -> str:
        unit, number = self.locate(position)
        return f"{self.url}, {unit} {number:,}"

    def __repr__(self) -> str:
        return f"DataFile({self.url!r})"


class FileGroup(NamedTuple):
    """Files that were found together, and that are all read or all left out."""

    folder: str
    """The folder or pattern that led to them."""
    config: str | None
    split: str | None
    """None for files that are read as named and, where they are left out, for those in no split or of no format."""
    is_read: bool
    urls: list[str]


Place = tuple[DataFile, int]
"""A record's file and its position there. A plain tuple, because one is made for every record."""


class Split(NamedTuple):
    """The records of a file that start in a range of its stored bytes."""

    file: DataFile
    start: int
    stop: int


class Origin(NamedTuple):
    """Where a record of a batch came from."""

    source: str
    file: str
    position: int
    unit: str
