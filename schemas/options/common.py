"""The options of every graph."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    WrapValidator,
)
from pydantic.json_schema import SkipJsonSchema

from tokenloom.schemas.errors import DataError, OptionError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.memory import wrapped
from tokenloom.schemas.ramp import SizeOrPoints

MIB = 1 << 20
GIB = 1 << 30

FREE = "free"
"""Marks an option that does not shape the stream, so a state need not agree on it."""
PATH = "path"
"""Marks an option that holds paths, which in a recipe are relative to its file."""
PER_SOURCE = "per source"
"""Marks an option that a source of a mix may set for itself."""

ONE_PASS = {"repeat": False, "drop_last": False, "skip_steps": ()}
"""The changes by which any loader reads each record once."""
ONE_PASS |= dict.fromkeys(("lanes", "epoch_size", "max_tokens", "max_epochs"))


def _no_name_of_code(function: Any) -> Any:
    if isinstance(function, str):
        raise ValueError("A recipe never names code to run. Pass the function in Python, or name it in a flag")
    return function


def _ascending(steps: Any, validate: Callable[[Any], Any]) -> Any:
    """A range stays one, however long."""
    if not isinstance(steps, range):
        return tuple(sorted(set(validate(steps))))
    steps = steps[::-1] if steps.step < 0 else steps
    validate(steps[:1])
    return range(steps.start, min(steps.stop, sys.maxsize), steps.step)


Paths = Annotated[Any, FREE, PATH, WithJsonSchema({"type": ["string", "array", "object", "null"]})]
Probability = Annotated[float, Field(ge=0, le=1)]
RecordFunction = Annotated[
    SkipJsonSchema[Callable[[Any], Any] | None], BeforeValidator(_no_name_of_code), FREE, PER_SOURCE
]
_WITH_EXPONENT = BeforeValidator(lambda one: float(one) if isinstance(one, str) and "e" in one.lower() else one)
_ONE_OR_MANY = BeforeValidator(lambda one: one if isinstance(one, list | tuple | set) else (one,) if one else ())


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How files are found and read."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    storage_options: Annotated[dict[str, Any] | None, FREE, PER_SOURCE] = None
    """Passed to fsspec: credentials, an endpoint."""
    dataset_split: Annotated[str, PER_SOURCE] = "train"
    """The split to read, or "all": of a folder, a DatasetDict, a JSON object of splits, or by a field "split"."""
    dataset_config: Annotated[str | None, PER_SOURCE] = None
    """The config to read of a folder whose card lists several. By default the card's own choice."""
    text_unit: Annotated[Literal["line", "paragraph", "file"], PER_SOURCE] = "line"
    """What makes one record in a plain text file."""
    token_dtype: Annotated[Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"] | None, PER_SOURCE] = None
    """The type of the ids in a flat .bin file."""
    max_record_bytes: Annotated[PositiveInt, FREE] = 256 * MIB
    """The largest record."""
    max_json_depth: Annotated[int, Field(ge=1, le=800), FREE] = 128
    """The deepest nesting in a JSON record."""
    max_json_bytes: Annotated[PositiveInt, FREE] = 2 * GIB
    """The largest JSON array or object, once decompressed."""
    max_shard_bytes: Annotated[PositiveInt, FREE] = 4 * GIB
    """The largest shard, once decompressed."""
    read_timeout: Annotated[PositiveFloat, FREE] = 60.0
    """Seconds after which one remote read counts as stalled."""
    retry_seconds: Annotated[NonNegativeFloat, FREE] = 300.0
    """How long a failing read is retried."""
    cache_dir: Paths = None
    """Where remote or compressed shards are kept for random access. By default, in the user's cache folder."""
    cache_bytes: Annotated[PositiveInt, FREE] = 32 * GIB
    """The most that the cache holds."""


@dataclass(frozen=True, kw_only=True)
class Options(ReadOptions):
    """The options of every graph."""

    data: Paths = field(kw_only=False)
    """A path, folder, glob or fsspec URL; a list of them; a Dataset, a pyarrow table or a list of dicts; or a mix:
    {"web": {"data": ..., "weight": 0.7}, ...}."""
    tokenizer: Annotated[Any, FREE, WithJsonSchema({"type": ["string", "null"]})] = None
    """A hub name, a folder or a loaded tokenizer, which is never modified."""
    batch_size: Annotated[SizeOrPoints, FREE]
    """Rows per rank, or a schedule of them: [[tokens, rows], ...]."""
    seed: int = 0
    """The seed of the shuffle and of random masks."""
    shuffle: bool = True
    """Without it, files come in natural order and records in file order."""
    shuffle_window: PositiveInt = 256 * MIB
    """Raw record bytes held for shuffling, shared out over all lanes and sources."""
    repeat: bool = False
    """Endless, or else one epoch per iter()."""
    drop_last: Annotated[bool, FREE] = False
    """Drop an epoch's short last step. Otherwise a rank that it leaves with no row gets a filler."""
    holdout: Annotated[NonNegativeInt | Annotated[float, Field(gt=0, lt=1)], PER_SOURCE] = 0
    """What is kept for subset="validation": so many leading records of each file, or a fraction of the records."""
    subset: Literal["train", "validation"] = "train"
    """Which side of the holdout to read."""
    repeats: Annotated[float, Field(gt=0, le=1000, strict=True), PER_SOURCE] = 1
    """How often an epoch holds each training record: 3, or 0.25 for a seeded share. Not for a weighted mix."""
    epoch_size: PositiveInt | None = None
    """End each epoch after this many rows, over all ranks."""
    max_tokens: Annotated[PositiveInt | None, _WITH_EXPONENT, FREE] = None
    """End the run after this many tokens over all ranks, counted as rows times seq_len. A resume may raise it."""
    max_epochs: Annotated[PositiveFloat | None, FREE, PER_SOURCE] = None
    """Raise an error rather than read a source more often."""
    skip_steps: Annotated[tuple[NonNegativeInt, ...], WrapValidator(_ascending), FREE] = ()
    """Leave out the batches with these `info.step`, such as range(1000, 1010). It holds through any resume."""
    allow_changes: Annotated[tuple[Literal["weights", "sources", "seq_len", "files"], ...], _ONE_OR_MANY, FREE] = ()
    """Let a loaded state differ in these."""
    rank: Annotated[NonNegativeInt | None, FREE] = None
    """The data-parallel rank. By default from torch.distributed, else torchrun's variables, else 0."""
    world_size: Annotated[PositiveInt | None, FREE] = None
    """The number of data-parallel ranks, found as `rank` is."""
    mesh: Annotated[SkipJsonSchema[Any], FREE] = None
    """The data-parallel submesh, so that tensor- and context-parallel peers get the same batch."""
    lanes: PositiveInt | None = None
    """Independent chains that make the stream: 8 when endless and shuffled, else 1."""
    workers: Annotated[NonNegativeInt | None, FREE] = None
    """Threads of the worker that transform, tokenize and decode. By default from the cores and local ranks."""
    prefetch: Annotated[NonNegativeInt | None, FREE] = None
    """Batches that the worker holds ready: by default up to 64, or 32 MiB. 0 runs the graph inline, with no worker."""
    device: Annotated[Any, FREE, WithJsonSchema({"type": ["string", "integer", "null"]})] = None
    """Pin batches and copy them there ahead of use."""
    columns: Annotated[dict[str, str] | None, PER_SOURCE] = None
    """Our names for the data's fields, as in {"prompt": "q", "completion": "a"}. Dots reach nested fields."""
    filter: RecordFunction = None
    """Keeps the parsed records for which it is true."""
    transform: RecordFunction = None
    """Replaces each parsed record that the filter kept."""
    steps: Annotated[SkipJsonSchema[tuple[Any, ...]], _ONE_OR_MANY, FREE] = ()
    """Further nodes, each written Node.step(**keywords). What a node takes decides where it goes."""
    on_error: Annotated[Literal["raise", "skip"] | SkipJsonSchema[Callable[[DataError], object]], FREE] = "raise"
    """What a bad record does. "skip" logs and counts it. A function gets every DataError, and skips it by returning."""
    max_errors: Annotated[NonNegativeInt, FREE] = 1000
    """The most distinct bad records that one loader skips before it raises."""
    special_tokens: Literal["text", "parse"] = "text"
    """Whether a special token's spelling inside the data stays text or becomes that token."""
    engine: Annotated[Literal["auto", "reference"], FREE] = "auto"
    """With "auto", the fast engine where it gives the same ids; with "reference", Hugging Face's alone."""
    validate: Annotated[bool, FREE] = True
    """Check items against their schemas between nodes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", wrapped(self.data))
        if self.subset == "validation" and not self.holdout and not isinstance(self.data, dict):
            raise OptionError('subset="validation" reads the held-out records. Pass the holdout used for training.')
        if (self.lanes or 1) > 1 and not self.repeat:
            raise OptionError(f"lanes={self.lanes} needs repeat=True: a finite graph has one lane.")

    def skipped(self, start: int, stop: int) -> int:
        """How many of those steps `skip_steps` leaves out."""
        return bisect_left(self.skip_steps, stop) - bisect_left(self.skip_steps, start)

    @property
    def passes(self) -> float:
        """Over a source in one epoch. Held-out records are read once, whatever their share of the training is."""
        return self.repeats if self.subset == "train" else 1

    @property
    def changes_records(self) -> bool:
        return bool(self.columns or self.filter or self.transform)

    @property
    def endless(self) -> bool:
        return self.repeat and self.epoch_size is None

    def lane_count(self, geometry: Geometry) -> int:
        return self.lanes or (geometry.lanes if self.endless and self.shuffle else 1)
