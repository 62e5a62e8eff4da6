"""The options of `multimodal`, and of each kind of item that its chats refer to by a placeholder."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.chat import ChatOptions
from tokenloom.schemas.options.common import FREE, PER_SOURCE, Paths

_Processor = Annotated[Any, WithJsonSchema({"type": ["string", "null"]})]
_Name = Annotated[str, Field(min_length=1)]
_CONFIG = ConfigDict(extra="forbid", use_attribute_docstrings=True, revalidate_instances="always")
_BATCH_KEYS = ("input_ids", "labels", "attention_mask", "task_labels", "task_mask", "num_items_in_batch")


@dataclass(frozen=True, kw_only=True)
class AudioSettings:
    """The arguments of AudioPreprocessor, as plain data."""

    __pydantic_config__: ClassVar[ConfigDict] = _CONFIG

    type: Literal["audio"] = "audio"
    processor: _Processor = None
    """A feature extractor: a hub name, a folder or a loaded one."""
    sampling_rate: PositiveInt | None = None
    """The rate that clips are brought to. By default the extractor's."""
    max_seconds: PositiveFloat | None = None
    """Keep only the start of longer clips."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Passed to each call of the extractor."""


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The arguments of ImagePreprocessor, as plain data."""

    __pydantic_config__: ClassVar[ConfigDict] = _CONFIG

    type: Literal["image"] = "image"
    processor: _Processor = None
    """An image processor: a hub name, a folder or a loaded one."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Passed to each call of the processor."""


def _kind_of(value: Any) -> Any:
    if callable(value):
        return "function"
    return value.get("type") if isinstance(value, dict) else getattr(value, "type", None)


Preprocess = Annotated[
    Annotated[AudioSettings, Tag("audio")]
    | Annotated[ImageSettings, Tag("image")]
    | Annotated[SkipJsonSchema[Callable[[Any], Any]], Tag("function")],
    Discriminator(
        _kind_of,
        custom_error_type="preprocess",
        custom_error_message='It should be a function, {"type": "audio", ...} or {"type": "image", ...}',
    ),
]


def _with_one_error(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise PydanticCustomError("token_width", 'It should be a positive int, "patches" or a function') from None


TokenWidth = Annotated[
    PositiveInt | Literal["patches"] | SkipJsonSchema[Callable[[Any], int]], WrapValidator(_with_one_error)
]


@dataclass(frozen=True, kw_only=True)
class Modality:
    """A placeholder in the chat, and the list in the record that holds one item for each time it occurs."""

    __pydantic_config__: ClassVar[ConfigDict] = _CONFIG

    name: _Name
    """The batch's key for its items."""
    token: _Name
    """The placeholder, such as "<sound>". It need not be in the vocabulary."""
    data_key: _Name
    """The record's field that lists the items."""
    token_width: TokenWidth
    """How many positions one item takes: a number, a function of the item, or "patches" to ask the image processor."""
    token_id: Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)] | None = None
    """The id at those positions. By default a negative number made from `token`."""
    preprocess: Preprocess | None = None
    """Applied to each item, in the workers. Without it, items come as the record holds them."""

    def __post_init__(self) -> None:
        if self.token_id is None:
            number = sum(pow(ord(char), position, 10_000) for position, char in enumerate(self.token)) % 10_000
            if not number:
                raise OptionError(f"No negative id can be made from {self.token!r}. Give a token_id.")
            object.__setattr__(self, "token_id", -number)


Modalities = Annotated[tuple[Modality, ...], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class MultimodalOptions(ChatOptions):
    # A state checks all of a modality but its `preprocess`, through the graph's own fingerprint.
    modalities: Annotated[tuple[Modality, ...], FREE]
    """Each a Modality or a dict of its fields: name, token, data_key, token_width, token_id and preprocess."""
    tasks: tuple[str, ...] = ()
    """Columns that become `task_labels`. Each holds numbers, or a list whose first entry names a .npy file."""
    media_root: Annotated[Paths, PER_SOURCE] = None
    """The folder at which the records' relative paths start. By default the parent of the data's file or folder."""
    overlong: Literal["drop", "truncate", "error"] = "truncate"
    """What happens to an example of more than seq_len tokens. Truncation never cuts a placeholder's run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.modalities:
            raise OptionError("modalities is empty. Give at least one, or use graphs.sft for chats of text alone.")
        for key in ("name", "token", "token_id"):
            value, uses = Counter(getattr(modality, key) for modality in self.modalities).most_common(1)[0]
            if uses > 1:
                raise OptionError(f"{uses} modalities have the {key} {value!r}. Give each its own.")
        for modality in self.modalities:
            if modality.name in _BATCH_KEYS:
                raise OptionError(f"A modality cannot be named {modality.name!r}: the batch has that key already.")
            if isinstance(modality.token_width, int) and modality.token_width >= self.seq_len:
                raise OptionError(f"The token_width of {modality.name!r} leaves no room in seq_len={self.seq_len}.")
