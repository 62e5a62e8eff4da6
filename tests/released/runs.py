"""Running a pinned case, in the same way for the record and for the test."""

import json
import re
from hashlib import sha256
from itertools import chain, islice, repeat

import torch
from helpers import tokenizer

FLASH_KEYS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
GLOBAL_BATCH = 48
SAVED_ON, RESUMED_ON, STEPS_AFTER = 4, 2, 2
"""World sizes, and how many batches of each rank are compared after a resume."""


def batches_of(loader, steps):
    """On through epochs' ends."""
    return islice(chain.from_iterable(repeat(loader)), steps)


def as_released(batch, options):
    """Without the keys that batches have gained since, which other tests pin."""
    gained = set() if getattr(options, "cu_seqlens", None) else {*FLASH_KEYS}
    gained |= {"position_ids"} if getattr(options, "padding_side", None) == "left" else set()
    return {name: value for name, value in batch.items() if name not in gained}


def digest_of(loader, steps):
    digest = sha256()
    with loader:
        for batch in batches_of(loader, steps):
            for name, value in sorted(as_released(batch, loader.options).items()):
                is_tensor = isinstance(value, torch.Tensor)
                digest.update(repr((name, (str(value.dtype), tuple(value.shape)) if is_tensor else value)).encode())
                digest.update(value.numpy().tobytes() if is_tensor else b"")
            info = batch.info
            origins = [[(at.source, at.file.rpartition("/")[2], at.position) for at in row] for row in info.origins]
            about = [info.step, info.epoch, info.num_targets, info.filler, info.global_rows, info.ids, info.metrics]
            digest.update(json.dumps([about, origins], sort_keys=True).encode())
    totals = {name: [source["rows"], source["tokens"]] for name, source in loader.stats()["sources"].items()}
    digest.update(json.dumps(totals, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def on_ranks(make, world_size):
    batch_size = GLOBAL_BATCH // world_size
    return [make(rank=rank, world_size=world_size, batch_size=batch_size) for rank in range(world_size)]


def after_resuming(make, state):
    digests = []
    for loader in on_ranks(make, RESUMED_ON):
        loader.load_state_dict(state)
        digests.append(digest_of(loader, STEPS_AFTER))
    return digests


class Trained:
    """The numbers of the marked records in some batches. A mark may be cut between two rows, so their ends are kept."""

    def __init__(self, by_slot, ends=None):
        self.numbers, self.ends, self._by_slot = [], dict(ends or {}), by_slot

    def add(self, batch):
        for slot, ids in enumerate(batch["input_tokens" if self._by_slot else "input_ids"].tolist()):
            if not batch.info.filler[slot]:
                key = str(slot * self._by_slot)
                text = self.ends.get(key, "") + tokenizer().decode(ids)
                self.numbers += map(int, re.findall(r"#(\d+);", text))
                self.ends[key] = "".join(re.findall(r"#\d*$", text))
