"""A loader's saved state: a flat dict of JSON strings, with one header and one entry for each lane."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.position import CursorPosition, Given, Marks
from tokenloom.schemas.ramp import SizeOrPoints

STATE_VERSION = 3
READING = 3
"""Raise it with each correction to what records mean, so that older states go on from a point that still holds."""
HEADER_KEY = "header"
LANE_PREFIX = "lane_"
COURSE_KEY = "course"
"""What a trainer's adapter saves beside those."""


class SourceSize(BaseModel):
    """Of one pass over a source, as its sample tells."""

    tokens: float
    exact: bool
    is_guessed: bool = False
    """Whether the sample gave no row, so that only the stored bytes tell."""
    rows: float | None = None
    """None where rows of any length are cut from a stream of tokens."""
    splits: dict[int, float] = {}
    """The tokens in those of the sample, by number, if the source is streamed."""
    per_byte: dict[str, float] = {}
    """The tokens for each stored byte of the others, by format and compression."""
    expansion: float = 1
    """The bytes of its records for each stored one."""


class SourcePrint(BaseModel):
    """What must stay the same about a source for its cursors to stay valid."""

    digest: str
    """Of its files' relative paths and sizes."""
    files: NonNegativeInt
    size: NonNegativeInt
    listing: dict[str, int] | str | None
    """Each file's size by its name, compressed if they are many, so that a resume can tell which have changed."""
    added: list[PositiveInt] = []
    """How many files each lot has that joined the run. They are the last of the listing."""
    options: dict[str, Any]
    """Those that it sets for itself."""
    weight: float | list[list[float]] | None
    shares: PositiveInt | None = None
    """Into how many it is cut."""
    sampled: SourceSize | None = None
    """Its size, if the order of the rows depends on that. It leaves out the added lots."""
    added_sizes: list[SourceSize] = []
    span: PositiveInt | None = None
    """The tokens in each record, should it be a flat token file without an EOS."""
    reading: NonNegativeInt = READING
    """That under which its cursors were saved."""
    whole_folders: bool = False
    """Whether its files are those of all splits. The records of the others are dropped."""
    active: bool = True
    """False once it has left the mix. Its cursors are kept."""


class Fingerprint(BaseModel):
    graph: str
    options: dict[str, Any]
    tokenizer: str | None
    sources: dict[str, SourcePrint]


class Header(BaseModel):
    """The same on all ranks."""

    version: int = STATE_VERSION
    geometry: Geometry
    epoch: NonNegativeInt
    step: NonNegativeInt
    row: NonNegativeInt
    epoch_row: NonNegativeInt
    tokens: NonNegativeInt = 0
    """Consumed by all ranks, counted as rows times `seq_len`."""
    global_batch: SizeOrPoints | None = None
    """The rows in a step from here on, by which `skip_steps` names rows."""
    lanes: PositiveInt
    fingerprint: Fingerprint
    kept: dict[str, Any]
    """Values that a graph works out once, such as a mean over the data."""


class Seal(BaseModel):
    """What a lane's entry has in every format."""

    header: str
    """A digest of the header that it was saved with."""
    check: str
    """A digest of the rest of this entry."""


class LaneEntry(BaseModel):
    """The fields of a `LanePosition`, and one more."""

    cursors: dict[str, CursorPosition]
    row: NonNegativeInt
    turns: dict[str, Any]
    marks: Marks
    tallies: dict[str, Given]
    tokens: NonNegativeInt
    counts: dict[str, int]
    ranks: dict[int, dict[str, int]] = {}
    """What was counted after the batcher, by rank. Rank r keeps its own in lane `r % lanes`, which it always runs."""
