"""The items that pass between nodes, in the order of a graph. A node never changes an item that it was given.

An item that has origins may be given them as a list of pairs, which its constructor converts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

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
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


class Packed(Sequence[Any]):
    """Records that lie end to end in one buffer. It reads as a list, which is made only if someone looks.

    They are `bytes` or, with a `dtype`, dicts with "input_ids". `lengths` counts bytes.
    """

    def __init__(self, data: bytes, lengths: NDArray[np.int64], dtype: np.dtype[Any] | None = None) -> None:
        self.data, self.lengths, self.dtype = data, lengths, dtype

    def arrays(self) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """All the bytes or ids, and the offsets of the records among them."""
        values = np.frombuffer(self.data, self.dtype or np.uint8)
        return values, offsets_of(self.lengths // values.itemsize)

    @cached_property
    def _records(self) -> list[Any]:
        if self.dtype:
            return [{"input_ids": ids} for ids in unjoin(*self.arrays())]
        return list(map(BytesIO(self.data).read, self.lengths.tolist()))

    @property
    def is_unseen(self) -> bool:
        """Whoever has seen the records may have changed them."""
        return "_records" not in vars(self)

    def take(self, indices: Sequence[int]) -> "Packed":
        chosen = np.asarray(indices, np.intp)
        starts, lengths = offsets_of(self.lengths)[chosen], self.lengths[chosen]
        spans = map(slice, starts.tolist(), (starts + lengths).tolist())
        return Packed(b"".join(map(memoryview(self.data).__getitem__, spans)), lengths, self.dtype)

    def tolist(self) -> list[Any]:
        """As an array's, it holds no arrays."""
        return [{"input_ids": one["input_ids"].tolist()} for one in self] if self.dtype else list(self)

    def __len__(self) -> int:
        return len(self.lengths)

    def __eq__(self, other: object) -> bool:
        return self._records == list(other) if isinstance(other, Packed | list) else NotImplemented

    def __getitem__(self, key: Any) -> Any:
        return self._records[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records)

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self._records)


if TYPE_CHECKING:
    _Values = list[Any]
else:
    _Values = InstanceOf[list] | InstanceOf[Packed]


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

    values: _Values
    origins: InstanceOf[Origins]
    sizes: InstanceOf[list[int]]
    """Each record's bytes, which count toward the shuffle window."""
    epoch: NonNegativeInt = 0

    def __init__(self, values: Sequence[Any], origins: Sequence[Place], sizes: list[int], epoch: int = 0) -> None:
        self.values, self.origins = cast(_Values, values), Origins.from_pairs(origins)
        self.sizes, self.epoch = sizes, epoch

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_each(self.origins, values=self.values, sizes=self.sizes)
        return self

    def take(self, indices: Sequence[int]) -> "RawRecords":
        values, origins, sizes = self.values, self.origins.take(indices), self.sizes
        taken = values.take(indices) if isinstance(values, Packed) else [values[i] for i in indices]
        return RawRecords(taken, origins, [sizes[i] for i in indices], self.epoch)


@dataclass(slots=True, init=False)
class Records(Item):
    """A block of parsed records."""

    values: _Values
    origins: InstanceOf[Origins]
    epoch: NonNegativeInt = 0

    def __init__(self, values: Sequence[Any], origins: Sequence[Place], epoch: int = 0) -> None:
        self.values, self.origins, self.epoch = cast(_Values, values), Origins.from_pairs(origins), epoch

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
        return unjoin(self.all_loss(), self.offsets)

    def all_loss(self) -> NDArray[np.bool_]:
        return np.ones(len(self.ids), np.bool_) if self.loss is None else self.loss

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
        losses = [one.all_loss() for one in blocks if flagged]
        extras = [block.extras for block in blocks if block.extras is not None]
        return Documents(
            np.concatenate([block.ids for block in blocks]),
            np.concatenate([*offsets, starts[-1:]]),
            Origins.join(block.origins for block in blocks),
            blocks[0].epoch,
            np.concatenate(losses) if losses else None,
            list(chain.from_iterable(extras)) if extras else None,
        )
