"""Grouping batches into optimizer steps, with one divisor for the loss of all their ranks and batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import torch
import torch.distributed as dist

from tokenloom.graphs.run.loader import Loader
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.ramp import Ramp

_DIVIDE_ROWS = {"cp", "context_parallel"}
_SHARE_ROWS = {"tp", "tensor_parallel", "pp", "pipeline_parallel"}


class OptimizerStep(list[Any]):
    """Its batches."""

    accumulate: int
    """How many it was to have. Divide each batch's loss by that."""


def optimizer_steps(
    batches: Iterable[Any],
    accumulate: int | Sequence[Sequence[float]] = 1,
    device: torch.device | str = "cpu",
    *,
    normalize: bool = True,
    context_parallel: int | None = None,
) -> Iterator[OptimizerStep]:
    """Lists of `accumulate` batches, or fewer at an epoch's end. Nothing is read beyond the list that is yielded.

    `accumulate` may be a schedule [[tokens, batches], ...]. Each list has its own value as `step.accumulate`.

    With `normalize`, each batch with labels gets `num_items_in_batch`, by which transformers divides its summed loss.
    Divide that loss by `step.accumulate`, in a short step too, and average the ranks' gradients: every target of the
    step then weighs the same. All ranks take part, with a tensor on `device`.

    `context_parallel` is the number of ranks that each compute a part of a row. By default it is the size of the
    dimension "cp" beside the loader's `mesh`.
    """
    if context_parallel is not None and context_parallel < 1:
        raise OptionError(f"context_parallel={context_parallel} should be 1 or more.")
    sizes = _sizes_of_steps(batches, Ramp.of(accumulate, "accumulate"))
    parts = context_parallel or 1
    if not context_parallel and normalize and isinstance(batches, Loader):
        parts, peers = context_parallel_size(batches) or 0, _all_ranks() // batches.layout.world_size
        if not parts:
            raise OptionError(
                f"{peers} ranks get each batch, and the gradient's size depends on what they do with it. If each "
                f"computes a part of its rows, pass context_parallel={peers} to optimizer_steps. If not, pass "
                "context_parallel=1."
            )
    iterator = iter(batches)
    while step := OptimizerStep(islice(iterator, size := next(sizes))):
        step.accumulate = size
        if normalize and isinstance(step[0], Batch) and "labels" in step[0]:
            # A Python number, since trainers cast float tensors: in float16, 65,520 is infinite.
            divisor = _mean_over_ranks(sum(batch.info.num_targets for batch in step), device) / (size * parts)
            for batch in step:
                batch["num_items_in_batch"] = divisor
        yield step


def _sizes_of_steps(batches: Iterable[Any], ramp: Ramp) -> Iterator[int]:
    if ramp.constant:
        return repeat(ramp.at(0))
    if not (isinstance(batches, Loader) and batches.budget.row_tokens):
        raise OptionError(
            "A schedule of accumulate goes by a loader's tokens. Pass the loader itself, of a graph with a seq_len, "
            "and put any progress bar or islice around optimizer_steps."
        )
    return (ramp.at(batches.position.tokens) for _ in repeat(None))


def _mean_over_ranks(count: int, device: torch.device | str) -> float:
    """Never 0, so that a step without a target has loss 0."""
    if _all_ranks() == 1:
        return float(max(1, count))
    total = torch.tensor(count, device=device)
    dist.all_reduce(total)
    return max(1, int(total)) / _all_ranks()


def context_parallel_size(loader: Loader[Any]) -> int | None:
    """None where ranks share batches, and no mesh says whether they divide the rows."""
    if _all_ranks() <= loader.layout.world_size:
        return 1
    whole = _whole_of(loader.options.mesh)
    sizes = dict(zip(whole.mesh_dim_names or (), whole.shape, strict=False)) if whole else {}
    if not sizes.keys() & (_DIVIDE_ROWS | _SHARE_ROWS):
        return None
    return next((int(size) for name, size in sizes.items() if name in _DIVIDE_ROWS), 1)


def _whole_of(mesh: Any) -> Any:
    """torch has no public way from a submesh to the whole, and its private one moved in 2.10."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    find = getattr(getattr(dist.device_mesh, "_mesh_resources", None), "get_root_mesh", None)
    return find(mesh) if find and isinstance(mesh, dist.device_mesh.DeviceMesh) else None


def _all_ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
