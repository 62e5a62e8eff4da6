"""Runs whose mix, row length and world size change on the way, on data in which each token is unique."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from helpers import change_geometry, run_ranks, unique_documents, write_jsonl
from writers import write_mds

from tokenloom import graphs
from tokenloom.graphs.state.saved import read_header
from tokenloom.tools.state import show

pytestmark = pytest.mark.filterwarnings("ignore:With lanes")
SPAN = 1_000_000
"""A token's source is `id // SPAN`."""


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    change_geometry(monkeypatch, share_bytes=1500, least_union_share_bytes=300, least_block_bytes=200)
    change_geometry(monkeypatch, least_held_bytes=1000, most_held_bytes=1500)


@dataclass
class Phase:
    weights: dict
    seq_len: int
    world_size: int
    batch_size: int
    steps: int


def write_source(folder, number, chance):
    records = unique_documents(chance.choice([1, 2, 9, 30, 120, 500]), 1 + number * SPAN, number)
    form = chance.choice([".jsonl", ".jsonl.zst", ".jsonl.gz", "mds"])
    if form == "mds":
        write_mds(folder, [{"input_ids": np.array(record["input_ids"])} for record in records])
    else:
        files = min(len(records), chance.randint(1, 4))
        for file in range(files):
            write_jsonl(folder / f"{file}{form}", records[file::files])
    return [record["input_ids"] for record in records]


def draw_weights(names, chance):
    def schedule():
        return [[tokens, chance.choice([0, 1, 5])] for tokens in sorted(chance.sample(range(0, 4000, 50), 3))]

    names = chance.sample(names, chance.randint(1, len(names)))
    if chance.random() < 0.35:
        return dict.fromkeys(names)
    return {name: chance.choice([0, 0.2, 3, schedule(), schedule()]) for name in names} | {names[0]: 1}


def draw_phases(names, chance):
    phases, weights, seq_len = [], draw_weights(names, chance), 8
    for _ in range(5):
        weights = draw_weights(names, chance) if chance.random() < 0.5 else weights
        seq_len = chance.choice([3, 8, 20, 64]) if chance.random() < 0.4 else seq_len
        world_size = chance.choice([1, 2, 3, 4, 6])
        phases.append(Phase(weights, seq_len, world_size, chance.randint(1, 24 // world_size), chance.randint(0, 6)))
    return phases


def run(folder, phases, **options):
    """Each global row's ids, and the last state."""
    rows, state = [], None
    for phase in phases:
        mix = {name: {"data": folder / name, "weight": weight} for name, weight in phase.weights.items()}
        make = partial(graphs.pretrain, mix, seq_len=phase.seq_len, **options)
        more, state = run_ranks(make, phase.world_size, phase.batch_size, phase.steps, state)
        assert [row for _, row in sorted(more)] == list(range(len(rows), len(rows) + len(more)))
        assert len(more) == phase.world_size * phase.batch_size * phase.steps
        rows += [ids for _, (ids, _) in sorted(more.items())]
    return rows, state


def check_one_share(tokens, documents):
    """Whole epochs of whole documents, and then the start of another."""
    by_first, size = {ids[0]: ids for ids in documents}, sum(map(len, documents))
    for start in range(0, len(tokens), size):
        epoch, at = tokens[start : start + size], 0
        assert len(set(epoch)) == len(epoch)
        while at < len(epoch):
            document = by_first[epoch[at]]
            assert epoch[at : at + len(document)] == document[: len(epoch) - at]
            at += len(document)


def check_several_shares(tokens, documents, shares, spread):
    """A token comes once in each epoch that all shares have finished, and in none that no share has begun."""
    seen = Counter(tokens)
    times = [[seen[token] for token in ids] for ids in documents]
    assert math.ceil(spread[0]) - 1 <= min(map(min, times)) and max(map(max, times)) <= int(spread[1]) + 1
    assert all(a >= b for own in times for a, b in pairwise(own))
    assert sum(own[0] - own[-1] for own in times) <= shares


@pytest.mark.parametrize("seed", range(16))
def test_no_token_is_lost_or_repeated(tmp_path, seed):
    chance = random.Random(seed)
    names = list("abcd"[: chance.randint(1, 4)])
    documents = {name: write_source(tmp_path / name, number, chance) for number, name in enumerate(names)}
    options = {
        "lanes": chance.choice([1, 4, 8, 12, 64]),
        "seed": seed,
        "shuffle": chance.random() < 0.85,
        "shuffle_window": chance.choice([600, 50_000]),
        "allow_changes": ["weights", "sources", "seq_len"],
        "workers": 0,
        "prefetch": 0,
    }
    phases = draw_phases(names, chance)
    rows, state = run(tmp_path, phases, **options)

    alone = [replace(one, world_size=1, batch_size=one.world_size * one.batch_size) for one in phases]
    assert run(tmp_path, alone, **options | {"workers": 2, "prefetch": 2})[0] == rows

    tokens = defaultdict(list)
    for row in rows:
        tokens[names[row[0] // SPAN]] += row
    shown = read_header(state).fingerprint.sources
    stats = show(state)
    assert stats["run_tokens"] == sum(map(len, rows))
    for name, own in tokens.items():
        source = stats["sources"][name]
        assert source["tokens"] == len(own)
        if shown[name].shares == 1:
            check_one_share(own, documents[name])
        else:
            check_several_shares(own, documents[name], shown[name].shares, source["epochs_spread"])
