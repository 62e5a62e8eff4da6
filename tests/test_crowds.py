"""Sources whose shares each serve many lanes: a rank passes over the others' rows without making them."""

import json
from collections import Counter
from functools import partial
from itertools import islice

import pytest
from helpers import change_geometry, check_layouts, check_resume, run_ranks, take, unique_documents, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.nodes.stream.replay import Replay
from tokenloom.schemas import OptionError
from tokenloom.schemas.state import LANE_PREFIX

SMALL = 1_000_000
"""The small source's first id."""
LANES = 16


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    sizes = {"least_held_bytes": 2000, "most_held_bytes": 2000, "least_block_bytes": 500, "block_bytes": 2000}
    change_geometry(monkeypatch, share_bytes=10_000, crowd=4, **sizes)


def maker(folder, records, steps=None, **options):
    """3 records fill no row, 20 are one block, 150 are several, and 300 are two shares."""
    small = unique_documents(records, SMALL)
    mix = {
        "large": {"data": write_jsonl(folder / "large.jsonl", unique_documents(1500)), "weight": 1},
        "small": {"data": write_jsonl(folder / "small.jsonl", [*small, {"input_ids": []}]), "weight": 3},
    }
    steps = steps or [nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()]
    options = {"seq_len": 24, "lanes": LANES, "repeat": True, "max_epochs": 1e9, "prefetch": 0, "workers": 0} | options
    return partial(graphs.build, mix, steps=steps, **options)


def lanes_of(state):
    return {key: json.loads(text) | {"check": 0, "header": 0} for key, text in state.items() if key != "header"}


@pytest.mark.parametrize(
    ("records", "overlap", "shuffle"),
    [(3, 0, True), (20, 0, True), (20, 1, False), (150, 0, True), (150, 9, True), (300, 0, True), (300, 1, False)],
)
def test_ranks_that_pass_over_rows_end_with_the_rows_and_the_state_of_one_that_makes_all(
    tmp_path, records, overlap, shuffle
):
    steps = [nodes.Tokenize.step(), nodes.ConcatPack.step(overlap=overlap), nodes.LabelPacked.step()]
    make = maker(tmp_path, records, steps, shuffle=shuffle)
    rows, state = run_ranks(make, LANES, 1, 16)
    expected, whole = run_ranks(make, 1, LANES, 16)
    assert rows == expected
    assert lanes_of(state) == lanes_of(whole)
    assert json.loads(state["header"])["fingerprint"]["sources"]["small"]["shares"] == 1 + (records == 300)
    assert any("of" in mark for mark in json.loads(state[f"{LANE_PREFIX}0"])["cursors"]["small"]["marks"])


@pytest.mark.parametrize("records", [20, 300])
def test_such_a_rank_resumes_exactly(tmp_path, records):
    make = maker(tmp_path, records)
    check_resume(partial(make, batch_size=2, rank=5, world_size=LANES), steps=7)
    check_layouts(make, [(2, 40), (LANES, 1), (3, 7)], steps=3)


@pytest.mark.parametrize("records", [3, 20])
def test_it_makes_few_of_the_blocks(tmp_path, monkeypatch, records):
    made, original = Counter(), Replay.next
    for world_size in 1, 256:
        monkeypatch.setattr(Replay, "next", lambda node, key=world_size: made.update([key]) or original(node))
        make = maker(tmp_path, records, lanes=256)
        take(make(batch_size=256 // world_size, rank=0, world_size=world_size), 10)
    assert 0 < made[256] < made[1] / 10


def test_each_epoch_of_a_held_source_of_two_shares_has_each_token_once(tmp_path):
    with maker(tmp_path, 300)(batch_size=LANES) as loader:
        seen = Counter(token for batch in islice(loader, 80) for token in batch["input_ids"].flatten().tolist())
        stats = loader.stats()["sources"]["small"]
    size = sum(len(record["input_ids"]) for record in unique_documents(300))
    times = [seen[token] for token in range(SMALL, SMALL + size)]
    low, high = stats["epochs_spread"]
    assert low > 10
    assert int(low) <= min(times) <= max(times) <= int(high) + 1
    assert int(low) <= stats["counts"]["dropped/empty"] <= int(high) + 1


def test_all_ranks_reach_max_epochs_at_the_same_step(tmp_path):
    reached = set()
    for rank, world_size in (0, 1), (0, LANES), (13, LANES):
        loader = maker(tmp_path, 20, max_epochs=50.5)(batch_size=LANES // world_size, rank=rank, world_size=world_size)
        with pytest.raises(OptionError, match=r"'small' has reached max_epochs=50\.5"):
            take(loader, 1000)
        reached.add(loader.stats()["step"])
    assert len(reached) == 1
    assert reached.pop() > 5


class EveryOther(nodes.ConcatPack):
    def cut(self, items, skip, last):
        rows, used = super().cut(items, skip, last)
        return [row for row in rows if row.fields["input_ids"][0] % 2], used


def test_a_packer_that_leaves_out_rows_makes_them_all(tmp_path):
    make = maker(tmp_path, 20, [nodes.Tokenize.step(), EveryOther.step(), nodes.LabelPacked.step()])
    assert run_ranks(make, LANES, 1, 6)[0] == run_ranks(make, 1, LANES, 6)[0]


@pytest.mark.parametrize("older", [{"crowd": 1 << 50}, {"held_record_overhead": 0}])
def test_a_state_keeps_the_rule_by_which_its_sources_are_held(tmp_path, monkeypatch, older):
    make = partial(maker(tmp_path, 150, shuffle_window=30_000), batch_size=LANES)
    with monkeypatch.context() as patch:
        change_geometry(patch, **older | ({"held_record_overhead": 0} if "crowd" in older else {}))
        take(first := make(), 3)
        state, expected = first.state_dict(), take(first, 5)
    if "crowd" in older:
        change_geometry(monkeypatch, held_record_overhead=0)
    assert take(make(), 8)[3:] != expected
    (later := make()).load_state_dict(state)
    assert take(later, 5) == expected
