"""Where this process stands among the ranks, and what it may use."""

import os
from typing import Any, TypeVar

import torch.distributed as dist

from tokenloom.nodes.stream.layout import Layout
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import Options

T = TypeVar("T")
_MOST_WORKERS = 4


def rank_of(options: Options) -> tuple[int, int]:
    """The data-parallel rank and world size."""
    rank, world_size = options.rank, options.world_size
    if options.mesh is not None:
        if rank is not None or world_size is not None:
            raise OptionError("Pass either mesh, or rank and world_size.")
        if options.mesh.ndim != 1:
            raise OptionError('mesh must be the data-parallel submesh, with one dimension, such as mesh["dp"].')
        return options.mesh.get_local_rank(), options.mesh.size()
    if dist.is_available() and dist.is_initialized():
        found = dist.get_rank(), dist.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    world_size = world_size or found[1]
    if rank is None and world_size not in (1, found[1]):
        raise OptionError(f"world_size={world_size} is not the launcher's, which is {found[1]}. Pass rank too.")
    rank = found[0] % world_size if rank is None else rank
    if rank >= world_size:
        raise OptionError(f"rank={rank} must be below world_size={world_size}.")
    return rank, world_size


def check_rank(options: Options, layout: Layout) -> None:
    """A loader made before the process group took itself for the only rank, so all would read the same rows."""
    if dist.is_available() and dist.is_initialized() and rank_of(options) != (layout.rank, layout.world_size):
        raise OptionError(
            f"The loader was made as rank {layout.rank} of {layout.world_size}, but this process is now rank "
            f"{dist.get_rank()} of {dist.get_world_size()}. Make it once the process group has started, or pass rank "
            "and world_size."
        )


def of_all_ranks(own: T, group: Any = None) -> list[T]:
    """Every rank's value, on every rank. All ranks of the process group must call it."""
    values = [own]
    if dist.is_available() and dist.is_initialized():
        values *= dist.get_world_size(group)
        dist.all_gather_object(values, own, group)
    return values


def usable_cores() -> int:
    """This rank's share of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def worker_count(options: Options) -> int:
    if options.workers is not None:
        return options.workers
    # One core is left to the thread that reads, packs and batches.
    return max(0, min(_MOST_WORKERS, usable_cores() - 1))
