"""How a graph's batches are laid out, for the tools and the trainers that read them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.options.multimodal import Modality

Kind = Literal["chats", "pairs", "verdicts", "prompts"]


@dataclass(frozen=True, kw_only=True)
class Form:
    """Each step declares the part that it decides. With `|`, what a later one sets wins."""

    seq_len: int | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    """The id that ends a document, if it is not the tokenizer's."""
    ignore_index: int = IGNORE_INDEX
    width_multiple: int | None = None
    """Of a batch that is padded to its longest row. None where all batches have one width."""
    pads_left: bool = False
    isolates: bool = False
    """Whether the documents of a packed row are to be kept apart."""
    needs_offsets: bool = False
    """Whether the user asked for the keys of flash attention."""
    has_answers: bool = False
    """Whether the loss is on the answers to prompts."""
    chat_template: str | Literal[False] | None = False
    """None for the tokenizer's own."""
    rows_are: Kind | None = None
    """Set where the model's own loss is not the one to train with. Each row then weighs the same."""
    has_consistency: bool = False
    has_reference_logps: bool = False
    contexts_in: Literal["encoder", "decoder", "replug"] | None = None
    modalities: tuple[Modality, ...] = ()
    processor: Any = None
    """The graph's, as the nodes have it."""

    def item_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What the processor has added to that batch."""
        return {name: batch[name] for name in self.processor.keys if name in batch} if self.processor else {}

    def __or__(self, later: "Form") -> "Form":
        values = ((one, getattr(later, one.name)) for one in fields(later))
        return replace(self, **{one.name: value for one, value in values if value != one.default})
