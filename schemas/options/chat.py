"""The options of the graphs that read chats."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt, WithJsonSchema

from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.options.common import FREE, PER_SOURCE, Options, Paths
from tokenloom.schemas.options.pretrain import PackedBatchOptions

TrainOn = Literal["assistant", "last", "after_prompt", "all"]
RoleNames = Annotated[dict[str, str] | None, FREE, PER_SOURCE]
IgnoreFields = Annotated[tuple[str, ...], FREE, PER_SOURCE]


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    """How a chat becomes ids."""

    seq_len: PositiveInt
    """The most tokens in an example."""
    chat_template: Annotated[str | Literal[False] | None, FREE] = None
    """Jinja text that replaces the tokenizer's template, or the name of one of its templates. False joins texts."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, such as enable_thinking."""
    chat_date: date | None = None
    """The date for a template that prints today's. By default 26 July 2024."""
    min_length: Annotated[NonNegativeInt, PER_SOURCE] = 0
    """Drop examples with fewer tokens, special ones included."""
    special_tokens: Literal["text", "parse"] = "parse"
    """Whether a special token's spelling inside a message becomes that token. Those of turns always stay text."""
    roles: RoleNames = None
    """What the data's other roles are, as in {"agent": "assistant"}."""
    ignore_fields: IgnoreFields = ()
    """Fields, or keys of messages as "messages.<key>", that are left out without a warning."""


@dataclass(frozen=True, kw_only=True)
class ProcessorOptions(TemplateOptions):
    """How the images and clips of chats reach a stock model."""

    processor: Annotated[Any, FREE, WithJsonSchema({"type": ["string", "null"]})] = None
    """In place of `tokenizer`, for a model that reads images or audio: a hub name, a folder or a loaded processor."""
    media_root: Annotated[Paths, PER_SOURCE] = None
    """The folder at which the records' relative paths start. By default that of each record's file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.processor is None and self.media_root is not None:
            raise OptionError("media_root is for the images and clips of a processor. Pass processor, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(ProcessorOptions):
    overlong: Literal["drop", "error"] = "drop"
    """What happens to a prompt of more than seq_len tokens. None is ever cut."""
    pad_to_multiple_of: Annotated[PositiveInt | None, FREE] = None
    """Round the batch's width up to a multiple of this."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions(TemplateOptions):
    """How a chat gets its loss mask."""

    train_on: Annotated[TrainOn, PER_SOURCE] = "assistant"
    """Loss on each assistant turn, on the last, on all that follows the messages before the last, or on everything."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What happens to an example of more than seq_len tokens."""


@dataclass(frozen=True, kw_only=True)
class PaddedChatOptions(ChatOptions, ProcessorOptions):
    """How examples become a padded batch."""

    ignore_index: Annotated[int, FREE] = IGNORE_INDEX
    """The label of padding and of tokens without loss."""
    padding_side: Annotated[Literal["right", "left"], FREE] = "right"
    """Where the padding goes. On the left it brings `position_ids`, which skip it."""
    pad_to_multiple_of: Annotated[PositiveInt | None, FREE] = None
    """Round the batch's width up to a multiple of this."""
    with_records: Annotated[bool, FREE] = False
    """Add "records", the list of each row's record. Take it out before calling a model."""


@dataclass(frozen=True, kw_only=True)
class SftOptions(PaddedChatOptions, PackedBatchOptions):
    packing: Literal["best_fit"] | None = None
    """Fill rows of seq_len with whole chats. The batch is then that of pretrain."""
    group_by_length: bool = False
    """Put chats of like length next to each other, so that batches need little padding."""
    split_turns: bool = False
    """Make one example of each user turn, which keeps the reasoning that a template strips from earlier turns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        padded_only = {
            "group_by_length": self.group_by_length,
            "padding_side": self.padding_side == "left",
            "pad_to_multiple_of": self.seq_len % (self.pad_to_multiple_of or 1),
            "with_records": self.with_records,
        }
        packed_only = {"isolate": not self.isolate, "cu_seqlens": self.cu_seqlens, "shift_labels": self.shift_labels}
        packed_only["seq_idx"] = self.seq_idx
        for name, given in (padded_only if self.packing else packed_only).items():
            if given:
                raise OptionError(f"{name} does not apply with packing={self.packing!r}. Change one of the two.")
        if self.group_by_length and (self.lanes or 1) > 1:
            raise OptionError("group_by_length needs lanes=1: several lanes would interleave its groups.")

    def lane_count(self, geometry: Geometry) -> int:
        return self.lanes or (1 if self.group_by_length else super().lane_count(geometry))


@dataclass(frozen=True, kw_only=True)
class DpoOptions(PaddedChatOptions):
    train_on: Annotated[TrainOn, PER_SOURCE] = "last"
    """Loss on the last answer and any since the sides parted, on each, on all after the prompt, or on everything."""
    consistency: Literal["per_pair", "mean"] | None = None
    """Add each pair's "consistency", with the mean for those that have none, or give every pair the mean."""
    reference_logps: Paths = None
    """A file written by graphs.reference_logps. Adds ref_chosen_logps and ref_rejected_logps."""


@dataclass(frozen=True, kw_only=True)
class KtoOptions(PaddedChatOptions):
    train_on: Annotated[Literal["last", "assistant", "after_prompt"], PER_SOURCE] = "last"
    """Loss on the answer that is judged, on each of the chat's, or on all that follows the prompt."""
