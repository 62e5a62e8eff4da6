"""What the tests of every node and graph share."""

import dataclasses
import gzip
import json
import random
from collections.abc import Mapping
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import zstandard

from tokenloom import graphs
from tokenloom.schemas import Batch
from tokenloom.schemas.files import DataFile

ROOT = Path(__file__).parent.parent
VECTORS = Path(__file__).parent / "vectors"
WORDS = ["stone", "maple", "pencil", "naïve", "1999", "42", "violet", "東京", "harbor", "the", "a", "café", "river"]


@cache
def tokenizer(name=str(VECTORS / "tokenizer")):
    """By default a byte-level BPE of 371 ids, with <s> 1, </s> 2, <pad> 3, <mask> 4 and a ChatML template."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def write_jsonl(path, records):
    """Compresses as the name says."""
    data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    compress = {".zst": zstandard.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(data))
    return path


def sentences(count, seed=0, longest=30):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


def unique_documents(count, first=1, seed=0, longest=12):
    """Records of ids in which no id occurs twice."""
    chance, records = random.Random(seed), []
    for _ in range(count):
        length = chance.randint(1, longest)
        records.append({"input_ids": list(range(first, first + length))})
        first += length
    return records


def plain(value):
    """An item or batch as lists and dicts, which `==` can compare."""
    if isinstance(value, Batch):
        info = value.info
        about = [info.step, info.epoch, info.num_targets, info.filler, info.global_rows, info.ids, info.metrics]
        return plain({**value, "info": [*about, info.origins]})
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, DataFile):
        return value.path
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(inner) for name, inner in value.items()}
    return [plain(inner) for inner in value] if isinstance(value, list | tuple) else value


def take(loader, steps=None):
    """The next batches, or the rest of the epoch, in plain form. It closes the loader."""
    with loader:
        return [plain(batch) for batch in islice(loader, steps)]


def _run(subject, steps):
    """Each item, with the state and counts after it. A loader runs on through its epochs' ends."""
    if not isinstance(subject, graphs.Loader):
        return [(plain(item), subject.state_dict(), None) for item in islice(subject, steps)]
    run = []
    with subject:
        while len(run) < steps:
            for batch in islice(subject, steps - len(run)):
                run.append((plain(batch), subject.state_dict(), subject.stats()["sources"]))
    return run


def _restored(make, state):
    subject = make()
    fresh = subject.state_dict()  # torch.distributed.checkpoint asks for a state before it loads one.
    state = json.loads(json.dumps(state))
    if isinstance(subject, graphs.Loader):
        assert fresh.keys() == state.keys()
        subject.load_state_dict(state)
        assert subject.state_dict() == state
    else:
        subject.reset(state)
    return subject


def check_resume(make, steps=12):
    """Resumes the loader or node that `make` returns after every step, and compares all that follows.

    Each resume starts from a state that the resume before it gave. Choose `steps` to pass an epoch's end.
    """
    first = make()
    state = first.state_dict()
    unbroken = _run(first, steps)
    assert len(unbroken) > 1, "too few steps to test a resume"
    expected = [(item, counts) for item, _, counts in unbroken]
    for step in range(len(unbroken)):
        resumed = _run(_restored(make, state), steps - step)
        assert [(item, counts) for item, _, counts in resumed] == expected[step:], f"resumed after {step} steps"
        state = resumed[0][1]
        assert json.dumps(state, sort_keys=True) == json.dumps(unbroken[step][1], sort_keys=True)
    if len(unbroken) < steps:
        assert _run(_restored(make, state), 1) == []
    return [item for item, _ in expected]


def ids_and_origins(batch):
    """Each row's `input_ids` without padding, and its origins."""
    ids, masks = batch["input_ids"], batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return [
        (row[mask.bool()].tolist(), origins) for row, mask, origins in zip(ids, masks, batch.info.origins, strict=False)
    ]


def run_ranks(make, world_size, batch_size, steps, state=None, rows_of=ids_and_origins):
    """The rows of all ranks by (epoch, global row), and the merged state. It stops early at an epoch's end."""
    rows, states, step_counts = {}, [], set()
    for rank in range(world_size):
        with make(rank=rank, world_size=world_size, batch_size=batch_size) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches = list(islice(loader, steps))
            states.append(loader.state_dict())
        step_counts.add(len(batches))
        for batch in batches:
            for number, row in zip(batch.info.global_rows, rows_of(batch), strict=True):
                if number >= 0:
                    assert (batch.info.epoch, number) not in rows
                    rows[batch.info.epoch, number] = plain(row)
    assert len(step_counts) == 1, "the ranks gave unequal numbers of steps"
    return rows, graphs.merge_states(states)


def check_layouts(make, layouts=((2, 2), (3, 1), (1, 5), (4, 1), (6, 2)), steps=2, rows_of=ids_and_origins):
    """Resumes on each (world size, batch size) in turn, and compares the global rows with those of one rank.

    `make` takes rank, world_size and batch_size. `rows_of` gives what must be the same about each row of a batch.
    """
    rows, state = {}, None
    for world_size, batch_size in layouts:
        more, state = run_ranks(make, world_size, batch_size, steps, state, rows_of)
        assert not rows.keys() & more.keys()
        rows |= more
    unbroken, state, batch_size = {}, None, layouts[0][0] * layouts[0][1]
    while len(unbroken) < len(rows):
        more, state = run_ranks(make, 1, batch_size, -(-len(rows) // batch_size), state, rows_of)
        unbroken |= more
    assert sorted(rows.items()) == sorted(unbroken.items())[: len(rows)]
    return rows


def vector_cases(*prefixes):
    return sorted(path.stem for path in (VECTORS / "cases").glob("*.json") if path.stem.startswith(prefixes))


def check_vector(name):
    """Compares a graph's batches with those that the paper's own loader gave."""
    case = json.loads((VECTORS / "cases" / f"{name}.json").read_text())
    options = {key: VECTORS / v if key in ("retrieval", "distill") else v for key, v in case["options"].items()}
    with getattr(graphs, case["graph"])(VECTORS / case["data"], tokenizer=VECTORS / "tokenizer", **options) as loader:
        batches = list(islice(loader, len(case["batches"]) + case["complete"]))
    assert len(batches) == len(case["batches"])
    for batch, expected in zip(batches, case["batches"], strict=True):
        _assert_close({key: plain(batch[key]) for key in expected}, expected)
    if "metrics" in case:
        _assert_close([batch.info.metrics for batch in batches], case["metrics"])
    if "ids" in case:
        assert [batch.info.ids for batch in batches] == case["ids"]


def _assert_close(found, expected, where=()):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key, inner in expected.items():
            _assert_close(found[key], inner, (*where, key))
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, inner in enumerate(expected):
            _assert_close(found[index], inner, (*where, index))
    else:
        assert found == expected or abs(found - expected) <= 1e-6, where
