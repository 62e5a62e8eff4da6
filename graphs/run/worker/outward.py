"""Pickling what a worker needs, so that it means there what it means here."""

import json
import marshal
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from io import BytesIO
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from fsspec import AbstractFileSystem
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from tokenloom.graphs.run.worker.own_code import ImportWatch, ModuleCopy, by_value, check_lookups, own_modules
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, Options
from tokenloom.schemas.options.parsing import rebuilt

MOST_BYTES = 256 * MIB
_CACHED = type(lru_cache(abs))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL_GENERATORS = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator]


def pack(value: Any, encoder: Encoder | None = None) -> tuple[bytes, list[Any]]:
    """The pickle, and the files, classes and functions in it, which a worker sends back by their numbers.

    `encoder` is left out: the worker has it.
    """
    stream, own = _Limited(), own_modules()
    pickle.dump((sys.path, set(own)), stream)
    with by_value(own.values()):
        pickler = _Pickler(stream, encoder, own)
        pickler.dump(value)
        pickler.dump(known := list(pickler.known))
    return stream.getvalue(), known


def unpack(
    file: int, encoder: Encoder | None = None, on_own_import: Callable[[Exception], object] | None = None
) -> tuple[Any, list[Any]]:
    stream = BytesIO(os.pread(file, os.fstat(file).st_size, 0))
    sys.path[:], own = pickle.load(stream)
    if on_own_import:
        sys.meta_path.insert(0, ImportWatch(own, on_own_import))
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
    def __init__(self, stream: BytesIO, encoder: Encoder | None, own: Mapping[str, ModuleType]) -> None:
        super().__init__(stream)
        self._encoder, self._own, self.known = encoder, own, list[Any]()
        self._modules = {id(vars(module)): ModuleCopy(module) for module in own.values()}
        self.globals_ref.update({names: copy.namespace for names, copy in self._modules.items()})

    def reducer_override(self, value: Any) -> Any:
        if value is self._encoder:
            return _the_encoder, ()
        if self._encoder and self._encoder.processor and value is self._encoder.processor.loaded:
            return attrgetter("processor.loaded"), (self._encoder,)
        if type(value) is ModuleType and id(vars(value)) in self._modules:
            return self._modules[id(vars(value))].whole()
        if isinstance(value, _GENERATORS):
            if value not in _GLOBAL_GENERATORS:
                raise pickle.PicklingError("a step or function holds a random generator, which each epoch would rewind")
            return _global_generator, (_GLOBAL_GENERATORS.index(value),)
        if isinstance(value, CodeType):  # cloudpickle may leave out its file, which a traceback shows.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CACHED) and (value.__module__ in self._own or value.__module__ == "__main__"):
            return _cached, (value.__wrapped__, value.cache_parameters())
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
            if isinstance(value, FunctionType):
                check_lookups(value)
        return reduced


def _tokenizer(text: str, encode_special_tokens: bool) -> Any:
    """Its own pickle loses that flag, and the last digit of a Unigram model's scores."""
    tokenizer = Tokenizer.from_str(text)
    tokenizer.encode_special_tokens = encode_special_tokens
    if isinstance(tokenizer.model, Unigram):
        model = json.loads(text)["model"]
        tokenizer.model = Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    return tokenizer


def _global_generator(number: int) -> Any:
    return _GLOBAL_GENERATORS[number]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
