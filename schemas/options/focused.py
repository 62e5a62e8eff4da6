"""The options of `focused`."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.options.common import PER_SOURCE, Options
from tokenloom.schemas.records.field_list import parts_of


def _known_packing(packing: str) -> str:
    if not re.fullmatch(r"linear|doc_aware(_k[1-9][0-9]*)?", packing):
        raise ValueError("Input should be 'linear', 'doc_aware' or 'doc_aware_kN', where N is 1 or more")
    return packing


@dataclass(frozen=True, kw_only=True)
class FocusedOptions(Options):
    seq_len: PositiveInt
    """Input tokens in a row."""
    packing: Annotated[str, AfterValidator(_known_packing)] = "linear"
    """One of "linear", "doc_aware" (a row goes on at the next step) and "doc_aware_kN" (so does each run of N rows)."""
    fields: Annotated[str, PER_SOURCE] = "text"
    """A document's parts, with commas between: name, a+b, {base64_ids}, <|bos|> or <|eos|>. [x] is x without loss."""
    fields_from_example: Annotated[str | None, PER_SOURCE] = None
    """The key under which each record holds its own field list, which replaces `fields`."""
    subfield_separator: Annotated[str, PER_SOURCE] = " "
    """What joins a+b."""
    prepend_text: Annotated[str, PER_SOURCE] = ""
    """Joined to the first field before tokenizing."""
    add_bos: Annotated[bool, PER_SOURCE] = True
    """Start each document with BOS, without loss."""
    add_eos: Annotated[bool, PER_SOURCE] = True
    """End each document with EOS, with loss."""
    min_length: Annotated[NonNegativeInt, PER_SOURCE] = 0
    """Drop documents with fewer tokens, special ones included and padding not."""
    pad_documents: bool = False
    """Pad each document to a multiple of the slot length, so that no slot holds two in one step."""
    pad_id: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The id that pads documents, and the last rows of a finite run."""
    repeat: bool = True
    """Endless, or else one epoch per iter()."""
    drop_last: bool = False
    """End a finite run at its last full step. Otherwise the leftover tokens follow, padded."""
    lanes: PositiveInt | None = None
    """Independent chains that make the stream: 8 when linear, endless and shuffled, else 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_documents and not self.doc_aware:
            raise OptionError('pad_documents pads to the length of a slot, so it needs packing="doc_aware".')
        if isinstance(self.batch_size, int) and self.batch_size % self.slot_rows:
            raise OptionError(
                f'packing="{self.packing}" keeps {self.slot_rows} rows together on one rank, so '
                f"batch_size={self.batch_size} must be a multiple of {self.slot_rows}."
            )
        if not self.fields_from_example:
            try:
                parts_of(self.fields, bool(self.prepend_text))
            except ValueError as error:
                raise OptionError(f"fields={self.fields!r}: {error}.") from None

    @property
    def doc_aware(self) -> bool:
        return self.packing != "linear"

    @property
    def slot_rows(self) -> int:
        """The N of "doc_aware_kN"."""
        return int(self.packing.partition("_k")[2] or 1)

    def lane_count(self, geometry: Geometry) -> int:
        return (self.lanes or 1) if self.doc_aware else super().lane_count(geometry)
