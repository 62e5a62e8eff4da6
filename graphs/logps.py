"""Running a reference model over preference pairs once, so that training does not need it."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock

from tokenloom.graphs.builder.ranks import of_all_ranks
from tokenloom.graphs.builder.sources import unweighted
from tokenloom.graphs.model_check.undisturbed import evaluating
from tokenloom.graphs.prebuilt.dpo import dpo
from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.state.saved import read_header
from tokenloom.nodes.steps.chat.logps_file import LogpsFile, key_of_side
from tokenloom.nodes.steps.chat.template import DATE
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form
from tokenloom.schemas.options.chat import DpoOptions
from tokenloom.schemas.options.common import ONE_PASS
from tokenloom.schemas.options.parsing import values_of

_SIDES_ALONE = {"reference_logps": None, "consistency": None, "with_records": False, "padding_side": "right"}


def reference_logps(model: torch.nn.Module, loader: Loader, path: str | os.PathLike[str]) -> None:
    """Store the summed log-probability of each side of each pair of a `dpo` loader, for `dpo(reference_logps=path)`.

    Every rank calls it, and each runs its own share. The loader's position and the model's mode stay as they were.
    """
    if not isinstance(getattr(loader, "options", None), DpoOptions):
        raise OptionError("reference_logps needs a loader made by graphs.dpo.")
    path, day = Path(path), read_header(loader.state_dict()).kept.get(DATE, "")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _all_pairs(loader, day) as pairs, evaluating(model):
        logps = dict(side for batch in pairs for side in _scored(model, batch, pairs.assembly.form))
    if dist.is_available() and dist.is_initialized():
        _write_gathered(logps, day, path)
    else:
        _write_share(logps, day, path, loader.layout.rank, loader.layout.world_size)


def _all_pairs(loader: Loader, day: str) -> Loader:
    options = values_of(loader.options)
    options.update(ONE_PASS, shuffle=False, **_SIDES_ALONE, chat_date=day or None)
    if isinstance(options["data"], Mapping):
        options["data"] = {name: unweighted(source) for name, source in options["data"].items()}
    return dpo(**options)


def _scored(model: torch.nn.Module, batch: Batch, form: Form) -> Iterator[tuple[bytes, float]]:
    device = next(model.parameters()).device
    ids, attention, loss = (batch[name].to(device) for name in ("input_ids", "attention_mask", "loss_mask"))
    others = {name: value.to(device) for name, value in form.item_inputs(batch).items()}
    # A filler runs too: a sharded model needs every rank in every forward pass.
    logits = model(input_ids=ids, attention_mask=attention, **others).logits
    for line, (length, filler) in enumerate(zip(attention.sum(1).tolist(), batch.info.filler * 2, strict=True)):
        if not filler:
            targets = loss[line, 1:].bool()
            chances = logits[line, :-1].to(device)[targets].float()
            logp = -torch.nn.functional.cross_entropy(chances, ids[line, 1:][targets], reduction="sum")
            side = ids[line, :length].cpu().numpy(), loss[line, :length].cpu().numpy()
            yield key_of_side(*side, batch.info.items_of(line % len(batch.info.filler))), logp.item()


def _write_gathered(logps: dict[bytes, float], day: str, path: Path) -> None:
    shares = of_all_ranks(logps)
    # Each machine's first rank writes, since the machines may share no disk.
    if int(os.environ.get("LOCAL_RANK", dist.get_rank())) == 0:
        whole = {key: logp for share in shares for key, logp in share.items()}
        LogpsFile.of(whole, day, np.ones(1, np.bool_)).write(path)
    dist.barrier()


def _write_share(logps: dict[bytes, float], day: str, path: Path, rank: int, world_size: int) -> None:
    """Ranks without a process group add to one file. One that already has this rank's share is an earlier run's."""
    done = np.arange(world_size) == rank
    if world_size == 1:
        LogpsFile.of(logps, day, done).write(path)
        return
    with FileLock(path.with_name(f".{path.name}.lock")):
        old = LogpsFile.read(path) if path.exists() else None
        if old and len(old.ranks_done) == world_size and not old.ranks_done[rank]:
            logps, done = old.as_dict() | logps, done | old.ranks_done
        LogpsFile.of(logps, day, done).write(path)
