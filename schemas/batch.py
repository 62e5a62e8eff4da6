"""What a loader yields."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from tokenloom.schemas.files import Origin, Place
from tokenloom.schemas.media import BatchItem
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.position import Position

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100
FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
Objective = Literal["causal", "masked", "encoder_decoder"]
TensorName = Literal[
    "input_ids",
    "labels",
    "attention_mask",
    "position_ids",
    "shift_labels",
    "loss_mask",
    "encoder_input_ids",
    "encoder_attention_mask",
]


class Prompt(NamedTuple):
    """What comes beside a row of graphs.prompts."""

    messages: list[dict[str, Any]] | str
    """Without the answer. With chat_template=False, the text."""
    answer: Any
    """None where the record has none."""
    fields: dict[str, Any]
    """All of the record's own."""
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    """Like `tools`, those of the record alone."""


@dataclass(slots=True)
class BatchInfo:
    """What a batch holds besides the model's arguments. Lists have one entry per row."""

    step: int
    """How many batches came before this one, over all epochs."""
    epoch: int
    num_targets: int
    """The tokens with loss on this rank."""
    filler: list[bool]
    global_rows: list[int]
    """Each row's number in the stream, or -1 for a filler that has none."""
    ids: list[Any]
    """The records' own ids, where they have them."""
    metrics: dict[str, float] = field(default_factory=dict)
    places: Sequence[Sequence[Place]] = field(default_factory=list, repr=False)
    after: Position = field(default_factory=Position, repr=False)
    objective: Objective = "causal"
    """What the labels are: the next tokens, the hidden ones, or a decoder's own sequence."""
    num_tokens: int = 0
    """The tokens on this rank, without padding and fillers."""
    sealed_prompts: Sequence[bytes] = field(default=(), repr=False)
    """Pickled by the graph, so that no change to a batch's reaches the data or a later epoch."""
    items: Sequence[Sequence[BatchItem]] = field(default=(), repr=False, compare=False)
    """Each row's images and clips, in a graph that has a processor."""
    _prompts: list[Prompt] | None = field(default=None, repr=False, compare=False)

    def items_of(self, row: int) -> Sequence[BatchItem]:
        """Empty in a graph without a processor."""
        return self.items[row] if self.items else ()

    @property
    def prompts(self) -> list[Prompt]:
        """Each row's messages, answer and fields, in graphs.prompts."""
        if self._prompts is None:
            self._prompts = [Prompt(*pickle.loads(sealed)) for sealed in self.sealed_prompts]
        return self._prompts

    @property
    def origins(self) -> list[list[Origin]]:
        """The source, file and position of each record in each row."""
        return [[Origin(file.source, file.url, position, file.unit) for file, position in row] for row in self.places]

    @property
    def sources(self) -> list[str]:
        """The name of each row's source. A row that a step has made of several has theirs joined by "+"."""
        return ["+".join(Origins.from_pairs(row).sources) for row in self.places]


_name_of = cache(str)


class Batch(dict[str, Any]):
    """A dict for `model(**batch)`, with `info` beside it."""

    info: BatchInfo

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, key: TensorName, /) -> Tensor: ...
        @overload
        def __getitem__(self, key: str, /) -> Any: ...
        def __getitem__(self, key: str, /) -> Any: ...

    @classmethod
    def of(cls, values: dict[str, Any], info: BatchInfo) -> "Batch":
        batch = cls(values)
        batch.info = info
        return batch

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls._check, core_schema.is_instance_schema(cls))

    def _check(self) -> "Batch":
        if not hasattr(self, "info"):
            raise ValueError("has no info: make it with Batch.of(values, info)")
        if self.info.objective != "encoder_decoder":
            self._check_alike("input_ids", "labels", "position_ids", "attention_mask")
            self._check_offsets()
            return self
        self._check_alike("input_ids", "attention_mask")
        self._check_alike("labels", "decoder_input_ids", "decoder_attention_mask")
        if len({len(self[name]) for name in self.keys() & {"input_ids", "labels"}}) > 1:
            raise ValueError(f"labels has {len(self['labels'])} rows, but input_ids has {len(self['input_ids'])}")
        return self

    def _check_offsets(self) -> None:
        offsets, ids = self.get("cu_seq_lens_q"), self.get("input_ids")
        if not isinstance(offsets, str | None) and ids is not None and (end := offsets.tolist()[-1]) != ids.numel():
            raise ValueError(
                f"cu_seq_lens_q ends at {end}, but input_ids has {ids.numel()} ids. A step that changes the batch's "
                "shape must change the offsets too or, without flash attention, needs cu_seqlens=False"
            )

    def _check_alike(self, first: str, *others: str) -> None:
        if (ids := self.get(first)) is None:
            return
        shape, dtype = ids.shape, ids.dtype
        if _name_of(dtype) != "torch.int64":
            raise ValueError(f"{first} must be an int64 tensor, not {dtype}")
        for name in others:
            value = self.get(name)
            if name == "position_ids" and value is not None and value.shape[1:] == shape:
                continue  # They have several axes, as along an image's height and width.
            if value is not None and (value.shape != shape or value.dtype != dtype):
                hint = ". If they are a decoder's, set encoder_decoder = True in the Collate" * (name == "labels")
                found = f"{name} is {value.dtype}{list(value.shape)}"
                raise ValueError(f"{found}, but {first} is {dtype}{list(shape)}{hint}")
