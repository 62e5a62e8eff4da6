"""The items that pass between nodes, in the order of a graph. A node never changes an item that it was given.

An item that has origins may be given them as a list of pairs, which its constructor converts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, InstanceOf, NonNegativeInt, model_validator

from tokenloom.schemas.checks import CHECK_INSTANCES, Flags, Ids, Offsets
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.files import DataFile, Place
from tokenloom.schemas.origins import Origins


class Item:
    __slots__ = ()
    __pydantic_config__: ClassVar[ConfigDict] = CHECK_INSTANCES


def _one_each(origins: Sequence[Place], **columns: Sequence[Any] | None) -> None:
    for name, column in columns.items():
        if column is not None and len(column) != len(origins):
            raise ValueError(f"has {len(column)} {name} for {len(origins)} origins")


def unjoin(values: NDArray[Any], offsets: NDArray[np.int64]) -> list[NDArray[Any]]:
    """A view of each document's values."""
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def offsets_of(lengths: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    """Where each of some runs starts when they are joined, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(slots=True)
class Chunk(Item):
    """Consecutive bytes of a file."""

    data: bytes
    file: InstanceOf[DataFile]


@dataclass(slots=True, init=False)
class Places(Item):
    """A block of records that are chosen but not yet fetched."""

    origins: InstanceOf[Origins]
    epoch: NonNegativeInt = 0

    def __init__(self, origins: Sequence[Place], epoch: int = 0) -> None:
        self.origins, self.epoch = Origins.from_pairs(origins), epoch

    def take(self, indices: Sequence[int]) -> "Places":
        return Places(self.origins.take(indices), self.epoch)


@dataclass(slots=True, init=False)
class RawRecords(Item):
    """A block of records as read: `bytes` of JSON, or the values of a format that needs no parsing."""

    values: InstanceOf[list[Any]]
    origins: InstanceOf[Origins]
    sizes: InstanceOf[list[int]]
    """Each record's bytes, which count toward the shuffle window."""
    epoch: NonNegativeInt = 0

    def __init__(self, values: list[Any], origins: Sequence[Place], sizes: list[int], epoch: int = 0) -> None:
        self.values, self.origins, self.sizes, self.epoch = values, Origins.from_pairs(origins), sizes, epoch

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_each(self.origins, values=self.values, sizes=self.sizes)
        return self

    def take(self, indices: Sequence[int]) -> "RawRecords":
        values, origins, sizes = self.values, self.origins.take(indices), self.sizes
        return RawRecords([values[i] for i in indices], origins, [sizes[i] for i in indices], self.epoch)


@dataclass(slots=True, init=False)
class Records(Item):
    """A block of parsed records."""

    values: InstanceOf[list[Any]]
    origins: InstanceOf[Origins]
    epoch: NonNegativeInt = 0

    def __init__(self, values: list[Any], origins: Sequence[Place], epoch: int = 0) -> None:
        self.values, self.origins, self.epoch = values, Origins.from_pairs(origins), epoch

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_each(self.origins, values=self.values)
        return self


@dataclass(slots=True, init=False)
class Documents(Item):
    """A block of tokenized documents: document i is `ids[offsets[i]:offsets[i + 1]]`, and none is empty."""

    ids: Ids
    offsets: Offsets
    origins: InstanceOf[Origins]
    epoch: NonNegativeInt = 0
    loss: Flags | None = None
    """Whether each token is a target. None means all are."""
    extras: InstanceOf[list[dict[str, Any]]] | None = None
    """Each document's other fields, such as its "id"."""

    def __init__(
        self,
        ids: NDArray[np.int32],
        offsets: NDArray[np.int64],
        origins: Sequence[Place],
        epoch: int = 0,
        loss: NDArray[np.bool_] | None = None,
        extras: list[dict[str, Any]] | None = None,
    ) -> None:
        self.ids, self.offsets, self.origins = ids, offsets, Origins.from_pairs(origins)
        self.epoch, self.loss, self.extras = epoch, loss, extras

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_each(self.origins, extras=self.extras)
        offsets = self.offsets
        if len(offsets) != len(self.origins) + 1 or offsets[0] != 0 or offsets[-1] != len(self.ids):
            raise ValueError("offsets must run from 0 to len(ids), with one more entry than origins")
        if (offsets[1:] <= offsets[:-1]).any():
            raise ValueError("offsets must rise: no document may be empty")
        if self.loss is not None and len(self.loss) != len(self.ids):
            raise ValueError("loss must have one flag for each id")
        return self

    def split(self) -> list[NDArray[np.int32]]:
        """A view of each document's ids."""
        return unjoin(self.ids, self.offsets)

    def split_loss(self) -> list[NDArray[np.bool_]]:
        """Each document's loss flags."""
        loss = np.ones(len(self.ids), np.bool_) if self.loss is None else self.loss
        return unjoin(loss, self.offsets)

    def with_ids(
        self, documents: Sequence[NDArray[np.integer[Any]]], losses: Sequence[NDArray[np.bool_]] | None = None
    ) -> "Documents":
        """This block with other ids for each of its documents, and other loss flags."""
        if losses is None and self.loss is not None:
            remedy = "Change those of split_loss() alike, and pass both: with_ids(documents, losses)."
            raise SchemaError(f"These documents have loss flags, which other ids would not match. {remedy}")
        lengths = list(map(len, documents))
        if losses is not None and list(map(len, losses)) != lengths:
            raise SchemaError("with_ids needs one loss flag for each id of each document.")
        loss = None if losses is None else np.concatenate([np.empty(0, np.bool_), *losses]).astype(np.bool_)
        ids = np.concatenate([self.ids[:0], *documents], dtype=np.int32, casting="same_kind")
        return replace(self, ids=ids, offsets=offsets_of(lengths), loss=loss)

    def since(self, document: int) -> "Documents":
        """This block without the documents before that one."""
        start = self.offsets[document]
        return Documents(
            self.ids[start:],
            self.offsets[document:] - start,
            self.origins[document:],
            self.epoch,
            None if self.loss is None else self.loss[start:],
            None if self.extras is None else self.extras[document:],
        )

    @staticmethod
    def join(blocks: Sequence["Documents"]) -> "Documents":
        blocks = [block for block in blocks if block.origins] or blocks[:1]
        if len(blocks) == 1:
            return blocks[0]
        starts = offsets_of([len(block.ids) for block in blocks])
        offsets = [block.offsets[:-1] + start for block, start in zip(blocks, starts, strict=False)]
        flagged = any(block.loss is not None for block in blocks)
        losses = [np.ones(len(one.ids), np.bool_) if one.loss is None else one.loss for one in blocks if flagged]
        extras = [block.extras for block in blocks if block.extras is not None]
        return Documents(
            np.concatenate([block.ids for block in blocks]),
            np.concatenate([*offsets, starts[-1:]]),
            Origins.join(block.origins for block in blocks),
            blocks[0].epoch,
            np.concatenate(losses) if losses else None,
            list(chain.from_iterable(extras)) if extras else None,
        )
