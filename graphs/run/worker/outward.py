"""Pickling what a worker needs, so that it means there what it means here."""

import json
import marshal
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from fsspec import AbstractFileSystem
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, Options
from tokenloom.schemas.options.parsing import rebuilt

MOST_BYTES = 256 * MIB
_LIBRARIES = {"tokenloom", "datasets", "fsspec", "gcsfs", "huggingface_hub", "numpy", "PIL", "pyarrow", "pydantic"}
_LIBRARIES |= {"cloudpickle", "s3fs", "tokenizers", "torch", "torchdata", "torchvision", "transformers"}
"""They are not the user's own code, even where they are installed from a clone."""


def pack(value: Any, encoder: Encoder | None = None) -> tuple[bytes, list[Any]]:
    """The pickle, and the files, classes and functions in it, which a worker sends back by their numbers.

    `encoder` is left out: the worker has it.
    """
    stream = _Limited()
    pickle.dump(sys.path, stream)
    with _own_code_by_value():
        pickler = _Pickler(stream, encoder)
        pickler.dump(value)
        pickler.dump(known := list(pickler.known))
    return stream.getvalue(), known


def unpack(file: int, encoder: Encoder | None = None) -> tuple[Any, list[Any]]:
    stream = BytesIO(os.pread(file, MOST_BYTES, 0))
    sys.path[:] = pickle.load(stream)
    unpickler = _Unpickler(stream)
    unpickler.encoder = encoder
    return unpickler.load(), unpickler.load()


class _Limited(BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise pickle.PicklingError(f"its data in memory and its functions take more than {MOST_BYTES // MIB} MiB")
        return super().write(data)


class _Unpickler(pickle.Unpickler):
    encoder: Encoder | None

    def find_class(self, module: str, name: str) -> Any:
        is_encoder = (module, name) == (__name__, _the_encoder.__name__)
        return (lambda: self.encoder) if is_encoder else super().find_class(module, name)


def _the_encoder() -> None:
    """Stands for it in a pickle."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: BytesIO, encoder: Encoder | None) -> None:
        super().__init__(stream)
        self._encoder, self.known = encoder, list[Any]()

    def reducer_override(self, value: Any) -> Any:
        if value is self._encoder:
            return _the_encoder, ()
        if isinstance(value, CodeType):  # cloudpickle may leave out its file, which a traceback shows.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Options):
            on_error = value.on_error if isinstance(value.on_error, str) else "skip"
            return rebuilt(value, tokenizer=None, mesh=None, device=None, on_error=on_error)
        if type(value) is Tokenizer:
            return _tokenizer, (value.to_str(), value.encode_special_tokens)
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise pickle.PicklingError(f"a step or function holds a tensor on {value.device}")
        if isinstance(value, AbstractFileSystem) and "memory" in (value.protocol, *value.storage_options.values()):
            raise pickle.PicklingError("files at memory:// are in this process alone")
        reduced = super().reducer_override(value)
        if isinstance(value, DataFile) or (isinstance(value, type | FunctionType) and reduced is not NotImplemented):
            self.known.append(value)
        return reduced


def _tokenizer(text: str, encode_special_tokens: bool) -> Any:
    """Its own pickle loses that flag, and the last digit of a Unigram model's scores."""
    tokenizer = Tokenizer.from_str(text)
    tokenizer.encode_special_tokens = encode_special_tokens
    if isinstance(tokenizer.model, Unigram):
        model = json.loads(text)["model"]
        tokenizer.model = Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    return tokenizer


@contextmanager
def _own_code_by_value() -> Iterator[None]:
    """A fresh import would lose what the program has set in a module, and would read a file that may have changed."""
    before = cloudpickle.list_registry_pickle_by_value()
    standard = sysconfig.get_path("stdlib") + os.sep
    own = [
        module for name, module in list(sys.modules.items()) if name not in before and _is_own(name, module, standard)
    ]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for module in own:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: Any, standard: str) -> bool:
    if type(module) is not ModuleType or name.partition(".")[0] in _LIBRARIES or vars(module).get("__name__") != name:
        return False
    file = str(vars(module).get("__file__"))
    return file.endswith(".py") and not file.startswith(standard) and "-packages/" not in file
