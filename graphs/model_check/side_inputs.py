"""Whether the images, clips or contexts beside the ids reach the loss. A stock model takes any key, and ignores it."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from tokenloom.graphs.model_check.signature import is_stock, parameters_of
from tokenloom.graphs.model_check.sizes import Lookups
from tokenloom.graphs.model_check.trial import Trial
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form

CONTEXTS = "encoder_input_ids"
_MOST_BATCHES = 16


def side_inputs_of(form: Form) -> list[str]:
    return [modality.name for modality in form.modalities] + [CONTEXTS] * (form.contexts_in == "encoder")


def side_inputs_fault(trial: Trial, names: list[str], batches: Iterable[Any]) -> str | None:
    """Each name costs two passes, whatever this rank's data is, so that the ranks of a sharded model stay in step."""
    ignored = [name for name, batch in _first_with(names, batches).items() if _is_ignored(trial, batch, name)]
    return _ignoring(ignored) if ignored else None


def watch_first_call(model: torch.nn.Module, names: list[str]) -> None:
    """For a model that is called in the user's own way: a stock one must not be handed what it will ignore."""

    def refuse(module: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        hook.remove()
        if ignored := [name for name in names if name in kwargs and name not in parameters_of(model)]:
            raise OptionError(_ignoring(ignored))

    if names and is_stock(model):
        hook = model.register_forward_pre_hook(refuse, with_kwargs=True)


def _ignoring(names: list[str]) -> str:
    return (
        f"The model's output does not depend on {' or '.join(map(repr, names))} in the batch, so it would train on "
        "the text alone. Use a model that reads that key, or add a step that puts its content where yours reads it."
    )


def _first_with(names: list[str], batches: Iterable[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for batch in islice(batches, _MOST_BATCHES):
        found |= {name: batch for name in names if not _has(found.get(name, {}), name)}
        if all(_has(batch, name) for name, batch in found.items()):
            break
    return found


def _has(batch: Mapping[str, Any], name: str) -> bool:
    return any(map(len, batch.get(name, ())))


def _is_ignored(trial: Trial, batch: Mapping[str, Any], name: str) -> bool:
    with Lookups():
        usual = trial.output(batch)
    if is_stock(trial.model) and name in batch and name not in parameters_of(trial.model):
        return True
    spoilt: list[Any] = []
    other = {**batch, name: with_nan(batch.get(name), spoilt)}
    # Ids and raw items cannot be NaN. They are left out instead, unless the model asks for them by name.
    if not spoilt and name not in parameters_of(trial.model):
        del other[name]
    try:
        return torch.equal(trial.output(other), usual) and _has(batch, name) and bool(spoilt or name not in other)
    except OptionError:  # It misses them, so it reads them.
        return False


def with_nan(value: Any, spoilt: list[Any]) -> Any:
    """NaN also passes a gate or a projection that starts at zero, where any other change would be lost."""
    if isinstance(value, Mapping):
        return {name: with_nan(inner, spoilt) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_nan(inner, spoilt) for inner in value]
    if isinstance(value, torch.Tensor | np.ndarray) and "float" in str(value.dtype):
        spoilt.append(value)
        return value * np.nan
    return value
