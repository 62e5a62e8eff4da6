"""Sources of any size, at any number of lanes."""

import json
from collections import Counter
from functools import partial

import pytest
from helpers import (
    change_geometry,
    check_layouts,
    check_resume,
    run_ranks,
    sentences,
    take,
    tokenizer,
    unique_documents,
    write_jsonl,
)

from tokenloom import graphs
from tokenloom.graphs import testing
from tokenloom.graphs.builder.chains import windows_of
from tokenloom.graphs.builder.fit import fit_to_union, fit_to_weights
from tokenloom.nodes import Encoder
from tokenloom.nodes.core.node import Map
from tokenloom.schemas import StateError
from tokenloom.schemas.geometry import GEOMETRY
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.common import MIB, Options
from tokenloom.schemas.rows import Row

SMALL = 1_000_000
"""The small source's first id."""
pretrain = partial(graphs.pretrain, seq_len=16, batch_size=64, prefetch=0, workers=0)


@pytest.fixture
def small_shares(monkeypatch):
    change_geometry(monkeypatch, share_bytes=4000, most_held_bytes=4000, least_union_share_bytes=2000)


def mix_of(folder, small, weights=(None, None), large=3000):
    files = (
        write_jsonl(folder / "large.jsonl", unique_documents(large)),
        write_jsonl(folder / "small.jsonl.zst", unique_documents(small, SMALL)),
    )
    return {name: {"data": file, "weight": w} for name, file, w in zip(("large", "small"), files, weights, strict=True)}


def size_of(records):
    return sum(len(record["input_ids"]) for record in unique_documents(records))


def times_seen(batches, records):
    seen = Counter(token for batch in batches for row in batch["input_ids"] for token in row)
    return [seen[token] for token in range(SMALL, SMALL + size_of(records))]


@pytest.mark.parametrize("lanes", [1, 8, 512])
def test_in_a_union_a_small_source_waits_for_the_others(tmp_path, small_shares, lanes):
    loader, steps = pretrain(mix_of(tmp_path, 20), lanes=lanes), size_of(3000) // (16 * 64)
    batches = take(loader, steps * 3 // 4)
    assert max(times_seen(batches, 20)) == 1
    assert loader.stats()["sources"]["large"]["epochs"] == pytest.approx(0.73, abs=0.05)
    assert set(times_seen(batches + take(loader, steps * 3 // 4), 20)) <= {1, 2}


def test_a_source_below_a_row_is_not_repeated_to_fill_it(tmp_path, caplog):
    loader = pretrain(mix_of(tmp_path, 1, large=300))
    assert set(times_seen(take(loader, 1), 1)) == {0}
    assert "'small' does not fill a row in one epoch" in caplog.text
    assert set(times_seen(take(loader, 5), 1)) == {2, 3}


@pytest.mark.parametrize("lanes", [8, 64, 512])
def test_in_a_weighted_mix_its_tokens_are_seen_equally_often(tmp_path, lanes):
    loader = pretrain(mix_of(tmp_path, 333, (0.9, 0.1)), lanes=lanes, batch_size=640)
    times = times_seen(take(loader, 7), 333)
    assert set(times) == {3, 4}
    small = loader.stats()["sources"]["small"]
    assert [small["epochs"], *small["epochs_spread"]] == pytest.approx([sum(times) / len(times)] * 3, abs=0.01)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("options", [{}, {"repeat": False}, {"repeat": False, "repeats": 2.5}])
def test_epochs_are_a_fraction_while_files_are_still_open(tmp_path, small_shares, suffix, options):
    for file in range(2):
        write_jsonl(tmp_path / f"{file}{suffix}", [{"input_ids": [n * 7919 % 10007] * 4} for n in range(1000)])
    loader = pretrain(tmp_path, seq_len=4, batch_size=400, shuffle_window=12_000, **options)
    batches = iter(loader)
    for step in range(1, 5):
        next(batches)
        source = loader.stats()["sources"]["data"]
        assert source["epochs"] == pytest.approx(step / 5, abs=0.02)
        assert source["epochs_spread"][0] <= source["epochs"] + 1e-9 <= source["epochs_spread"][1] + 2e-9


class Same(Map):
    takes = gives = Records

    def apply(self, item):
        return item


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_small_source_is_kept_for_its_later_epochs(tmp_path, packing):
    calls = Counter()

    def shifted(record):
        calls[record["input_ids"][0]] += 1
        record["input_ids"] = [token + 1 for token in record["input_ids"]]
        return record

    make = partial(pretrain, write_jsonl(tmp_path / "a.jsonl", unique_documents(20)), packing=packing, min_length=3)
    loader = make(transform=shifted)
    batches, source = take(loader, 4), loader.stats()["sources"]["data"]
    assert source["epochs"] > 25 and max(calls.values()) <= 6
    too_short = sum(len(record["input_ids"]) < 3 for record in unique_documents(20))
    assert source["counts"]["dropped/too_short"] / too_short == pytest.approx(source["epochs"], abs=1.1)
    # A step of the user's may differ by epoch, so it runs in each. The order is the same.
    assert take(make(transform=shifted, steps=[Same.step()]), 4) == batches
    assert max(calls.values()) > 25
    check_resume(partial(make, batch_size=5), 5)


def test_kept_records_are_not_changed_by_a_transform(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n2\n")

    def counted(record):
        record["n"] = int(record["n"]) + 10
        return {"input_ids": [record["n"]]}

    (batch,) = take(pretrain(tmp_path, transform=counted, steps=[Same.step()], batch_size=1), 1)
    assert Counter(batch["input_ids"][0]) == {11: 8, 12: 8}


def test_a_source_that_unpacks_to_more_than_its_window_is_streamed(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl.zst", [{"input_ids": [n], "id": "x" * 100_000} for n in range(16)])
    loader = pretrain(path, shuffle_window=MIB // 2, batch_size=3, workers=1)
    assert [sorted(row) for row in take(loader, 1)[0]["input_ids"]] == [list(range(16))] * 3
    assert "block" not in loader.state_dict()["lane_0"]


def test_ranks_that_share_a_cursor_and_differ_are_found_out(tmp_path):
    def make(rank, **layout):
        return pretrain(mix_of(tmp_path, 9), rank=rank, filter=lambda one: len(one["input_ids"]) != rank + 1, **layout)

    with pytest.raises(StateError, match="different states for source 'large'"):
        run_ranks(make, 2, 2, 2)


def test_a_union_that_gains_weights_needs_the_lane_that_held_a_small_source(tmp_path, small_shares):
    union = partial(pretrain, mix_of(tmp_path, 20), world_size=2)
    weighted = partial(pretrain, mix_of(tmp_path, 20, (1, 1)), world_size=2, allow_changes="weights")
    ranks = [union(rank=rank) for rank in range(2)]
    for loader in ranks:
        take(loader, 1)
    assert ranks[1].stats()["sources"]["small"]["epochs"] == pytest.approx(0.1, abs=0.03)
    weighted(rank=0).load_state_dict(ranks[0].state_dict())
    with pytest.raises(StateError, match="source 'small' whose place another rank saved"):
        weighted(rank=1).load_state_dict(ranks[1].state_dict())
    weighted(rank=1).load_state_dict(graphs.merge_states(loader.state_dict() for loader in ranks))


class AfterMix(Same):
    takes = gives = Row
    after_mix = True


def test_where_a_small_source_stays_in_every_lane_that_is_told(tmp_path, caplog):
    make = partial(pretrain, mix_of(tmp_path, 20, (9, 1), large=300), steps=[AfterMix.step()])
    take(make(), 1)
    assert sum("lanes=1" in told and "unevenly" in told for told in caplog.messages) == 1
    assert json.loads(make().state_dict()["header"])["fingerprint"]["sources"]["small"]["shares"] == 8
    check_layouts(make)


def test_shares_and_windows_follow_size_and_weight():
    sizes = {"huge": 1e12, "middle": 100e6, "tiny": 1e3}
    fit = fit_to_weights(sizes, 512, {}, GEOMETRY)
    assert fit.shares == {"huge": 512, "middle": 8, "tiny": 1}
    options = Options("data", batch_size=1, shuffle_window=4800)
    assert windows_of(options, GEOMETRY, {"huge": 5, "middle": 1, "tiny": 0}, fit) == {
        "huge": 350,
        "middle": 150,
        "tiny": 800,
    }


@pytest.mark.parametrize("sizes", [[30e6] * 100, [1e12, 1e9, 5e6, 1e3], [3e7, 3e7], [9e6] * 33, [1e5] * 500, [1]])
@pytest.mark.parametrize("lanes", [8, 61, 60, 512])
def test_the_strands_of_a_union_are_of_one_length(sizes, lanes):
    fit = fit_to_union({str(number): size for number, size in enumerate(sizes)}, lanes, {}, GEOMETRY)
    held = [
        [sizes[int(name)] / shares for name, shares in fit.shares.items() if fit.share_in(name, strand) is not None]
        for strand in range(fit.strands)
    ]
    assert lanes % fit.strands == 0 and sum(map(len, held)) == sum(fit.shares.values())
    assert max(map(sum, held)) < 1.08 * min(map(sum, held))


@pytest.mark.parametrize("weights", [(None, None), (3, 1)])
@pytest.mark.parametrize("graph", ["mlm", "focused", "sft"])
def test_other_graphs_share_cursors_exactly(tmp_path, small_shares, graph, weights):
    def records(count):
        return [
            {"prompt": text, "completion": text} if graph == "sft" else {"text": text}
            for text in sentences(count, 1, 4)
        ]

    files = (write_jsonl(tmp_path / f"{count}.jsonl", records(count)) for count in (300, 6))
    mix = {file.stem: {"data": file, "weight": weight} for file, weight in zip(files, weights, strict=True)}
    options = {"seq_len": 128 if graph == "sft" else 16, "repeat": True, "workers": 0, "prefetch": 0}
    options |= {"fields": "text"} if graph == "focused" else {}
    make = partial(getattr(graphs, graph), mix, tokenizer=Encoder(tokenizer(), special_tokens="parse"), **options)
    assert testing.check_layouts(partial(make, special_tokens="parse"), [(2, 50), (3, 30), (4, 25)])
