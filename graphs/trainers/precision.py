"""Keeping a loss's inputs out of a trainer's cast to half precision."""

from collections.abc import MutableMapping
from typing import Any, TypeVar, cast

import torch

_FOR_THE_LOSS = {"ref_chosen_logps", "ref_rejected_logps", "consistency", "distill_prob", "context_scores"}
T = TypeVar("T")


class _FullPrecision(torch.Tensor):
    """`to` moves it, but never narrows it. Lightning, FSDP and DeepSpeed all cast that way. Results are plain."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().to(*args, **kwargs)
        if result.dtype in (torch.float16, torch.bfloat16):
            result = super().to(result.device)
        return cast(torch.Tensor, result.as_subclass(_FullPrecision))


def in_full_precision(batch: T) -> T:
    """Boundaries them in place. In bfloat16, a log-probability of -500 would be off by up to 1."""
    if isinstance(batch, MutableMapping):
        for name, value in batch.items():
            if name in _FOR_THE_LOSS and isinstance(value, torch.Tensor):
                batch[name] = value.as_subclass(_FullPrecision)
            else:
                in_full_precision(value)
    return batch
