"""The options of `long_instruct`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from tokenloom.schemas.errors import IdleOptionError
from tokenloom.schemas.options.chat import IgnoreFields
from tokenloom.schemas.options.common import PER_SOURCE, Options


@dataclass(frozen=True, kw_only=True)
class LongInstructOptions(Options):
    seq_len: PositiveInt
    """The decoder's tokens. With split="encoder_first" a decoder may have more."""
    num_context: PositiveInt
    """The most contexts in the encoder."""
    context_size: PositiveInt
    """Tokens in a context."""
    split: Literal["encoder_first", "decoder_first", "head"] = "encoder_first"
    """Which side is filled first. "head" keeps only the last seq_len tokens, and gives their head to the encoder."""
    partial_context: Literal["pad", "drop"] = "pad"
    """What split="decoder_first" does with a last context that is not full, unless it is the only one."""
    train_on: Annotated[Literal["answer", "all"], PER_SOURCE] = "answer"
    """Which of the decoder's tokens have loss."""
    add_eos: Annotated[bool, PER_SOURCE] = True
    """End each example with EOS."""
    min_length: Annotated[NonNegativeInt, PER_SOURCE] = 0
    """Drop examples with fewer tokens, special ones included."""
    special_tokens: Literal["text", "parse"] = "parse"
    """Whether a special token's spelling inside the data stays text or becomes that token."""
    ignore_fields: IgnoreFields = ()
    """Fields that are left out without a warning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partial_context == "drop" and self.split != "decoder_first":
            problem = f'partial_context="drop" does not apply with split="{self.split}", whose contexts are all full'
            raise IdleOptionError(f"{problem}. Leave it out.")
