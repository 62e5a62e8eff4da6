"""Files, their parts, and places in them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from msgspec import Meta, Struct

T = TypeVar("T")
Means = TypeVar("Means")
Count = Annotated[int, Meta(ge=0, lt=1 << 48)]
Inside = Annotated[str, Meta(pattern=r"(?s)^(?!/)(?!(.*/)?\.\.(/|$))[^\x00]+$")]
"""A relative path that cannot leave the dataset's folder."""

MANIFEST = ".tokenloom.json"
"""Describes a prepared folder. It is hidden, so that no loader takes it for data."""


class MdsFile(Struct):
    basename: Inside
    bytes: Count
    hashes: dict[str, str] = {}


class MdsShard(Struct):
    """What we read of a shard's entry in index.json."""

    samples: Count
    raw_data: MdsFile
    format: str = "mds"
    """The other writers of mosaicml-streaming give "json", "csv", "tsv" or "xsv", and a file of offsets."""
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[Count | None] = []
    raw_meta: MdsFile | None = None
    zip_meta: MdsFile | None = None
    zip_data: MdsFile | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        if self.format != "mds":
            return
        if not 0 < len(self.column_names) == len(self.column_encodings) == len(self.column_sizes):
            raise ValueError("the columns' names, encodings and sizes are absent or differ in number")
        if 4 * self.samples > self.raw_data.bytes:
            raise ValueError("a shard has more samples than its bytes can hold")

    @property
    def names(self) -> list[str]:
        return [file.basename for file in (self.raw_data, self.zip_data) if file]


@runtime_checkable  # Pydantic asks that of every class that an item's fields lead to.
class RowsInMemory(Protocol):
    count: int
    columns: Sequence[str]

    def records(self, rows: Sequence[int], columns: list[str] | None) -> list[Any]: ...

    def content(self, rows: range) -> bytes:
        """Equal for equal values, however they are laid out."""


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
    line_at: Callable[[int], int | None] | None = None
    """Finds the line at a byte, where that is worth the reading."""

    revision: str | None = None
    """The commit that it is read at, on the Hub."""
    query: str = ""
    """That of its URL, which may be secret."""
    seekable: bool = True
    """False where a server ignores Range."""
    pieces: object = None
    """What fetches ahead of the readers of a remote file. `pieces_of` gives it with its type."""

    split: str | None = None
    """The split that it was chosen as."""
    folder: str | None = None
    """That of the dataset whose list of files names it."""
    saved_as: str | None = None
    """The folder that was given to `save_to_disk`."""
    separator: str | None = None
    """A CSV's, by its card."""
    records_key: str | None = None
    """The key of a JSON object that holds the records, by its card."""
    index: "DataFile | None" = None
    """Megatron's .idx."""
    shard: MdsShard | None = None
    rows: RowsInMemory | None = None

    answers: dict[Hashable, object] = field(default_factory=dict)
    """Only `learn` writes to it. A copy of the file shares it."""

    def learn(self, look: Callable[["DataFile", Means], T], means: Means, *given: Hashable) -> T:
        """What `look` finds in the content, as a frozen value. It looks once for each `given`, unless it raises.

        So `given` must hold every option by which the answer could differ.
        """
        if (key := (look, *given) if given else look) not in self.answers:
            self.answers[key] = look(self, means)
        return cast(T, self.answers[key])

    def learnt(self, look: Callable[["DataFile", Any], T], *given: Hashable) -> T | None:
        """That answer if it is there. It reads nothing."""
        return cast(T | None, self.answers.get((look, *given) if given else look))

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
