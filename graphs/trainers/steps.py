"""Grouping batches into optimizer steps, with one divisor for the loss of all their ranks and batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError


def optimizer_steps(
    batches: Iterable[Any], accumulate: int = 1, device: torch.device | str = "cpu", *, normalize: bool = True
) -> Iterator[list[Any]]:
    """Lists of `accumulate` batches, or fewer at an epoch's end. Nothing is read beyond the list that is yielded.

    With `normalize`, each batch with labels gets `num_items_in_batch`, by which transformers divides its summed loss.
    Divide that loss by `accumulate`, in a short step too, and average the ranks' gradients: every target of the step
    then weighs the same. All ranks take part, with a tensor on `device`.
    """
    if accumulate < 1:
        raise OptionError(f"accumulate={accumulate} should be 1 or more.")
    iterator = iter(batches)
    while step := list(islice(iterator, accumulate)):
        if normalize and isinstance(step[0], Batch) and "labels" in step[0]:
            divisor = _mean_over_ranks(sum(batch.info.num_targets for batch in step), device) / accumulate
            for batch in step:
                batch["num_items_in_batch"] = divisor
        yield step


def _mean_over_ranks(targets: int, device: torch.device | str) -> torch.Tensor:
    """Never 0, so that a step without a target has loss 0."""
    total, ranks = torch.tensor(targets, device=device), 1
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(total)
        ranks = dist.get_world_size()
    return total.clamp(min=1) / ranks
