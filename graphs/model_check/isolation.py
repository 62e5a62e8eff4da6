"""Whether packed documents see each other."""

from contextlib import suppress
from typing import Any

import torch

from tokenloom.graphs.model_check.items import differs_from_alone
from tokenloom.graphs.model_check.trial import Ids, Trial
from tokenloom.schemas.errors import OptionError

_TRIES, _LENGTH = 6, 5
_MARGIN = 3
_LEAST_CHANGE = 1e-5
"""As a share of the logits' size. Less is the rounding of float32."""
_MOST_ROUNDING = 0.1
"""More is no rounding in any precision: the model sees what follows, too."""
_REMEDIES: list[dict[str, Any]] = [
    {"cu_seqlens": True},
    {"cu_seqlens": True, "seq_idx": True},
    {"cu_seqlens": True, "seq_idx": True, "batch_size": 1},
]
_WITH_A_PROCESSOR: list[dict[str, Any]] = [{"batch_size": 1}, {"cu_seqlens": None, "batch_size": 1}, *_REMEDIES]


def isolation_fault(trial: Trial) -> str | None:
    try:
        if not (found := _fault(trial)):
            return None
    except OptionError as error:  # The kernels of linear attention take offsets in one row only.
        found = str(error)
    for options in _WITH_A_PROCESSOR if trial.assembly.form.processor else _REMEDIES:
        with suppress(OptionError):
            if not _fault(trial, **options):
                given = " and ".join(f"{name}={value}" for name, value in options.items())
                return f"{found} Pass {given}, which kept the documents apart in this trial."
    return f"{found} Use unpacked rows (sft without packing), or pass isolate=False to train on whole rows."


def _fault(trial: Trial, **options: Any) -> str | None:
    leaks, differs = _leaks(trial, **options), trial.assembly.form.processor and differs_from_alone(trial, **options)
    if leaks:
        return "Packed documents see each other in this model: changing one changed the next one's logits."
    return "In this model, a packed chat with an image or clip has other logits than it has alone." if differs else None


def _leaks(trial: Trial, **options: Any) -> bool:
    """Compares changes before a document with changes after it, which a causal model cannot see.

    Those show what rounding alone does: in a mixture of experts, any other token changes the shapes of the products.
    The number of passes is fixed, so that the ranks of a sharded model stay in step.
    """
    before, middle, after = (trial.ids(_LENGTH) for _ in range(3))

    def logits(first: Ids, last: Ids) -> torch.Tensor:
        return trial.seen_at(trial.batch([first, middle, last], **options), slice(-2 * _LENGTH, -_LENGTH))

    usual = logits(before, after)
    changes = [float((logits(trial.other_than(before), after) - usual).norm()) for _ in range(_TRIES)]
    rounding = [float((logits(before, trial.other_than(after)) - usual).norm()) for _ in range(_TRIES)]
    size = float(usual.norm())
    if min(changes + rounding) > _MOST_ROUNDING * size:
        return True
    return min(changes) > max(_MARGIN * max(rounding), _LEAST_CHANGE * size)
