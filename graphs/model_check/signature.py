"""Which keys of a batch a model's `forward` takes."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from tokenloom.schemas.batch import FLASH_KEYS

_WRAPPING_LIBRARIES = ("torch.", "deepspeed.")


def unwrapped(model: Any) -> Any:
    """Inside DistributedDataParallel, torch.compile, PEFT and their like, which pass all arguments on."""
    if type(model).__module__.startswith(_WRAPPING_LIBRARIES):
        for name in {"module", "_orig_mod"} & model._modules.keys():
            return unwrapped(model._modules[name])
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def embedding_of(model: Any) -> Any:
    """Its table of ids, inside any wrapper, such as LoRA's. A vision tower has none."""
    for module in model.modules():
        if hasattr(module, "get_input_embeddings"):
            with suppress(NotImplementedError):
                parts: Any = getattr(module.get_input_embeddings(), "modules", tuple)()
                if tables := [one for one in parts if hasattr(one, "num_embeddings")]:
                    return tables[0]
        if isinstance(module, torch.nn.Embedding):
            return module
    return None


def is_stock(model: Any) -> bool:
    return bool(type(unwrapped(model)).forward.__module__.startswith("transformers"))


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(model).forward).parameters


def untaken(model: Any, keys: Iterable[str]) -> set[str]:
    parameters = parameters_of(model)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return set() if takes_all else set(keys) - parameters.keys()


def keys_fault(keys: set[str]) -> str | None:
    if not keys:
        return None
    remedy = "Make the loader with cu_seqlens=False" if keys <= {*FLASH_KEYS} else "Leave those out of the call"
    return f"The model's forward does not take {', '.join(sorted(keys))}. {remedy}, or give forward **kwargs."
