"""Rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import InstanceOf, NonNegativeInt

from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Item
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.position import Position


@dataclass(slots=True, init=False)
class Row(Item):
    """What will be one row of a batch. Its arrays may be views of a block, so they must not be changed."""

    fields: InstanceOf[dict[str, Any]]
    """Unpadded arrays and other values by name. "id", if present, goes to `batch.info.ids`."""
    origins: InstanceOf[Origins]
    tokens: NonNegativeInt = 0
    """How many tokens it adds to its source's count."""
    epoch: NonNegativeInt = 0
    offset: NonNegativeInt = 0
    """Where it starts in its first record, which tells apart the rows of one record."""
    filler: bool = False
    """Whether it only keeps the ranks in step, and so has no loss."""
    documents: NonNegativeInt = 0
    """How many documents the packer took for it, where a graph reports that."""

    def __init__(
        self,
        fields: dict[str, Any],
        origins: Sequence[Place],
        tokens: int = 0,
        epoch: int = 0,
        offset: int = 0,
        filler: bool = False,
        documents: int = 0,
    ) -> None:
        # The test spares every row a call.
        self.origins = origins if type(origins) is Origins else Origins.from_pairs(origins)
        self.fields, self.tokens, self.epoch = fields, tokens, epoch
        self.offset, self.filler, self.documents = offset, filler, documents

    def with_fields(self, fields: dict[str, Any]) -> "Row":
        return Row(fields, self.origins, self.tokens, self.epoch, self.offset, self.filler, self.documents)

    def as_filler(self) -> "Row":
        return replace(self, filler=True)


@dataclass(slots=True)
class RowBlock(Item):
    """A block of rows, from a node that makes rows of records without packing them."""

    rows: list[Row]
    epoch: NonNegativeInt = 0


@dataclass(slots=True)
class Step(Item):
    """One rank's rows of one global batch."""

    rows: InstanceOf[list[Row]]
    global_rows: InstanceOf[list[int]]
    """Each row's number in the stream, or -1 for a filler that has none."""
    number: NonNegativeInt
    epoch: NonNegativeInt
    after: InstanceOf[Position]
    """Where the stream stands once this step is consumed."""

    def with_rows(self, rows: list[Row]) -> "Step":
        return Step(rows, self.global_rows, self.number, self.epoch, self.after)
