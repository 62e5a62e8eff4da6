"""Pickling what a worker sends back. Tensors stay out of the pickle, and what a run's batches share goes once."""

import ctypes
import pickle
from collections.abc import Callable
from dataclasses import fields
from io import BytesIO
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch

from tokenloom.graphs.run.worker.channel import Kind, Message
from tokenloom.graphs.run.worker.errors import reduce_error
from tokenloom.nodes.core.tensors import new_tensor
from tokenloom.schemas.batch import BatchInfo
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.lazy import Lazy

# Pickle's own ways with these are slow.
_NAMES = {dtype: name for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
_FIELDS = attrgetter(*(one.name for one in fields(BatchInfo)))


class Packer:
    """`known` has the worker's copies of the files, classes and functions that it was sent."""

    def __init__(self, known: list[Any]) -> None:
        self._known, self._numbers = known, {id(value): number for number, value in enumerate(known)}
        self._shared: dict[type, Any] = {}

    def pack(self, kind: Kind, value: Any) -> Message:
        """Items come from one thread. Other values share nothing with them."""
        stream = BytesIO()
        pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
        pickler.packer, pickler.tensors = self, [] if kind is Kind.ITEM else None
        pickler.dump(value)
        return Message(kind, stream.getvalue(), pickler.tensors or ())

    def reduce_known(self, value: Any) -> Any:
        if (number := self._numbers.get(id(value))) is None:
            return NotImplemented
        # A reader may find that a file's positions count something else.
        return (Unpacker.file, (number, value.unit)) if type(value) is DataFile else (Unpacker.known, (number,))

    def reduce_lazy(self, value: Lazy[Any]) -> Any:
        kind, (work_out, *arguments) = type(value), value.parts()
        is_new, self._shared[kind] = self._shared.get(kind) is not work_out, work_out
        return Unpacker.lazy, (kind, self.pack(Kind.EVENT, work_out).pickled if is_new else None, *arguments)


class _Pickler(pickle.Pickler):
    packer: Packer
    tensors: list[torch.Tensor] | None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or kind is DataFile or isinstance(value, type):
            return self.packer.reduce_known(value)
        if self.tensors is not None:
            if kind is torch.Tensor and value.is_cpu and _is_plain(value):
                self.tensors.append(value.contiguous())
                return Unpacker.tensor, (_NAMES[value.dtype], *value.shape)
            if kind is BatchInfo:
                return BatchInfo, _FIELDS(value)
            if Lazy in kind.__bases__:
                return self.packer.reduce_lazy(value)
        return reduce_error(value) if isinstance(value, BaseException) else NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its type, shape and bytes say all about it."""
    is_marked = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not is_marked


class Unpacker:
    """A pickle calls these methods by their names. `known` has the originals."""

    def __init__(self, known: list[Any], pinned: bool = False) -> None:
        self._known, self._pinned = known, pinned
        self._shared: dict[type, _Parcel] = {}

    def unpack(self, pickled: bytes, address: int = 0) -> Any:
        self._address = address
        unpickler = _Unpickler(BytesIO(pickled))
        unpickler.unpacker = self
        return unpickler.load()

    def known(self, number: int) -> Any:
        return self._known[number]

    def file(self, number: int, unit: str) -> Any:
        self._known[number].unit = unit
        return self._known[number]

    def tensor(self, dtype: str, *shape: int) -> torch.Tensor:
        """A copy, which the user may keep or change."""
        kind = getattr(torch, dtype)
        tensor = (
            torch.empty(shape, dtype=kind, device="cpu", pin_memory=True) if self._pinned else new_tensor(shape, kind)
        )
        ctypes.memmove(tensor.data_ptr(), self._address, size := tensor.nbytes)
        self._address += size
        return tensor

    def lazy(self, kind: Callable[..., Any], pickled: bytes | None, *arguments: Any) -> Any:
        if pickled:
            self._shared[kind] = _Parcel(pickled, self._known)  # type: ignore[index]
        return kind(self._shared[kind], *arguments)  # type: ignore[index]


class _Unpickler(pickle.Unpickler):
    unpacker: Unpacker

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            return getattr(self.unpacker, name.removeprefix("Unpacker."))
        return super().find_class(module, name)


class _Parcel:
    """A function that is unpickled only if it is called."""

    def __init__(self, pickled: bytes, known: list[Any]) -> None:
        self._pickled, self._known = pickled, known
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, argument: Any) -> Any:
        if self._function is None:
            self._function = Unpacker(self._known).unpack(self._pickled)
        return self._function(argument)
