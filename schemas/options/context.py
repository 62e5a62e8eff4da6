"""The options of `context` and `mlm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import PER_SOURCE, Options, Paths, Probability

Contexts = Literal["previous", "duplicate", "dummy", "retrieved"]
Placement = Literal["encoder", "decoder", "replug"]
RetrievalMode = Literal["no_neighbor", "joint", "separate"]
MaskScheme = Literal["always", "bert"]


@dataclass(frozen=True, kw_only=True)
class DomainOptions(Options):
    """Ready rows of "token_ids" in folders by domain, or else raw documents."""

    seq_len: PositiveInt
    """Tokens in a row, contexts aside."""
    domains: Annotated[str | list[str] | list[list[str]] | None, PER_SOURCE] = None
    """The subfolders to read, in order: one list for all roots, one for each, or "a,b;c". By default all."""
    text_field: Annotated[str, PER_SOURCE] = "text"
    """The field that holds a raw document's text. Dots reach nested fields."""
    min_length: Annotated[NonNegativeInt, PER_SOURCE] = 0
    """Drop raw documents with fewer tokens, special ones included."""


@dataclass(frozen=True, kw_only=True)
class MlmOptions(DomainOptions):
    mask_prob: Probability = 0.15
    """The chance that a token is chosen. Padding and special tokens never are."""
    mask_scheme: MaskScheme = "always"
    """Write the mask token over every chosen token, or over 80% of them and a random token over 10%."""


@dataclass(frozen=True, kw_only=True)
class ContextOptions(DomainOptions):
    num_context: NonNegativeInt
    """Contexts in a row."""
    context_size: PositiveInt = 256
    """Tokens in a context."""
    contexts: Contexts = "previous"
    """What they hold: the text before the decoder's, the start of the decoder's, EOS, or retrieved passages."""
    placement: Placement = "encoder"
    """Where they go: to the encoder, all before the decoder's ids, or each before its own copy of those."""
    retrieval: Annotated[Paths, PER_SOURCE] = None
    """The passages for contexts="retrieved": a dataset with the roots, domains and rows of `data`."""
    retrieval_mode: RetrievalMode = "no_neighbor"
    """Leave out each passage's neighbour, append it to the passage, or make it a context of its own."""
    distill: Annotated[Paths, PER_SOURCE] = None
    """A teacher's top probabilities: a dataset with the roots, domains and rows of `data`."""
    mask_prob: Probability = 0.0
    """The chance that a context is hidden, whole or in part."""
    mask_seq_prob: Probability = 0.0
    """The share of those contexts that are hidden whole."""
    loss_len: PositiveInt | None = None
    """Only this many tokens at the end of a row have loss."""
    loss_on_context: bool = False
    """With placement="decoder", the contexts have loss too."""
    windows: Annotated[Literal["filter", "concat"], PER_SOURCE] = "filter"
    """Cut raw text into windows inside single documents, or over the joined documents."""
    prev_len: NonNegativeInt | None = None
    """Tokens before the decoder's in a window of raw text. By default as many as the contexts hold."""
    stride: PositiveInt | None = None
    """Tokens from one window of raw text to the next. The decoder takes the first seq_len, by default all."""
    add_bos: Annotated[bool | None, PER_SOURCE] = None
    """Start each raw document with BOS. By default text gets it if the tokenizer has one, and "input_ids" don't."""
    add_eos: Annotated[bool | None, PER_SOURCE] = None
    """End each raw document with EOS. By default text gets it, and "input_ids" don't."""

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = f"num_context * context_size = {self.context_tokens:,}"
        if self.filled_with == "previous" and self.previous_tokens < self.context_tokens:
            raise OptionError(f"prev_len={self.prev_len} is too little previous text for {needed} tokens.")
        if self.window_stride < self.seq_len:
            raise OptionError(f"stride={self.stride} is too little for the decoder's seq_len={self.seq_len} tokens.")
        if self.retrieval is not None and self.contexts != "retrieved":
            raise OptionError('retrieval is read only with contexts="retrieved". Pass that too.')
        # The sources of a mix may each name their own, and are checked one by one.
        if self.filled_with == "retrieved" and self.retrieval is None and not isinstance(self.data, Mapping):
            raise OptionError('contexts="retrieved" needs retrieval, the path of the passages.')

    @property
    def filled_with(self) -> str | None:
        """`contexts`, or None where there are none."""
        return self.contexts if self.num_context else None

    @property
    def context_tokens(self) -> int:
        return self.num_context * self.context_size

    @property
    def previous_tokens(self) -> int:
        return self.context_tokens if self.prev_len is None else self.prev_len

    @property
    def window_stride(self) -> int:
        return self.stride or self.seq_len

    @property
    def has_teacher(self) -> bool:
        sources = self.data.values() if isinstance(self.data, Mapping) else ()
        own = [source.get("distill") for source in sources if isinstance(source, Mapping)]
        return any(path is not None for path in (self.distill, *own))
