"""The options of `pretrain`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from tokenloom.schemas.options.common import FREE, PER_SOURCE, Options


@dataclass(frozen=True, kw_only=True)
class PackedBatchOptions(Options):
    """How packed rows become a batch."""

    isolate: bool = True
    """Positions restart at each document, which keeps documents apart in most models: try `loader.check`."""
    cu_seqlens: Annotated[bool | None, FREE] = None
    """Add flash attention's keys. By default they come with `isolate`, in rounded sizes. True gives exact ones."""
    seq_idx: Annotated[bool, FREE] = False
    """Add each token's document number, by which some models' convolutions keep documents apart."""
    shift_labels: Annotated[bool, FREE] = False
    """Add that key, which context parallelism can slice without losing a target."""


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(PackedBatchOptions):
    seq_len: PositiveInt
    """Tokens in a row."""
    packing: Literal["concat", "best_fit"] = "concat"
    """Join documents and cut them into rows, or never split a document that fits in a row."""
    text_field: Annotated[str, PER_SOURCE] = "text"
    """The field that holds the text. Dots reach nested fields. A record without it may hold "input_ids"."""
    add_bos: Annotated[bool | None, PER_SOURCE] = None
    """Start each document with BOS. By default text gets it if the tokenizer adds one itself, and ready ids don't."""
    add_eos: Annotated[bool | None, PER_SOURCE] = None
    """End each document with EOS. By default text gets it, and ready ids don't."""
    eos_id: NonNegativeInt | None = None
    """The id that ends documents, in place of the tokenizer's. Without a tokenizer it also pads rows."""
    min_length: Annotated[NonNegativeInt, PER_SOURCE] = 0
    """Drop documents with fewer tokens, special ones included."""
    repeat: bool = True
    """Endless, or else one epoch per iter()."""
