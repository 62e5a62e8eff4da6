"""One stream on any number of ranks."""

import os
import random
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
from helpers import check_layouts, run_ranks, take, unique_documents, write_jsonl
from processes import launch
from writers import write_mds

from tokenloom import graphs
from tokenloom.schemas import OptionError


def numbered(folder, sizes, suffix=".jsonl", length=4):
    """Files of so many records. Each record is one row of its own number."""
    first = 1
    for file, size in enumerate(sizes):
        write_jsonl(folder / f"part-{file}{suffix}", [{"input_ids": [n] * length} for n in range(first, first + size)])
        first += size
    return folder


def numbers(batches):
    return [row[0] for batch in batches for row in batch["input_ids"]]


@pytest.mark.filterwarnings("ignore:With lanes")
@pytest.mark.parametrize("seed", range(14))
def test_the_same_rows_through_resumes_that_each_change_the_layout(tmp_path, seed):
    chance = random.Random(seed)
    for source in "ab":
        for file in range(chance.randint(1, 4)):
            records = unique_documents(chance.choice([1, 7, 40, 300]), first=1 + 10_000 * file, seed=seed)
            write_jsonl(tmp_path / source / f"{file}.jsonl{chance.choice(['', '.zst', '.gz'])}", records)
    repeat = seed % 3 > 0
    weights = [0.7, 0.3] if repeat and seed % 2 else [None, None]
    options = {
        "repeat": repeat,
        "lanes": chance.choice([1, 2, 3, 8, 12]) if repeat else 1,
        "packing": chance.choice(["concat", "best_fit"]),
        "shuffle": chance.random() < 0.8,
        "shuffle_window": chance.choice([500, 20_000]),
        "workers": 0,
        "prefetch": 0,
    }
    mix = {name: {"data": tmp_path / name, "weight": weight} for name, weight in zip("ab", weights, strict=True)}
    layouts = [(world_size, chance.randint(1, 3)) for world_size in chance.sample([1, 2, 3, 4, 6, 16], 6)]
    assert check_layouts(partial(graphs.pretrain, mix, seq_len=8, seed=seed, **options), layouts)


@pytest.mark.parametrize("sizes", [(1, 7, 100), (108,), (3,)])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_finite_epoch_gives_equal_steps_and_each_record_once(tmp_path, sizes, batch_size):
    make = partial(graphs.pretrain, numbered(tmp_path, sizes), seq_len=4, repeat=False)
    rows, _ = run_ranks(make, 5, batch_size, None)
    assert sorted(ids[0] for ids, _ in rows.values()) == list(range(1, sum(sizes) + 1))


def test_a_rank_without_a_row_gets_a_filler_without_loss(tmp_path):
    (batch,) = graphs.pretrain(numbered(tmp_path, [3]), seq_len=4, batch_size=2, repeat=False, rank=4, world_size=5)
    assert (batch.info.filler, batch.info.num_targets, batch["num_items_in_batch"]) == ([True], 0, 1)
    assert batch["labels"].tolist() == [[-100] * 4]
    assert batch["input_ids"][0, 0] in (1, 2, 3)


def test_a_rank_runs_only_its_lanes_and_is_warned_of_repeated_work(tmp_path, monkeypatch):
    make = partial(graphs.pretrain, numbered(tmp_path, [50]), seq_len=4, batch_size=2)
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert list(make().state_dict()) == ["header", "lane_1", "lane_3", "lane_5", "lane_7"]
    with pytest.warns(UserWarning, match="by 64 ranks.*lanes=512"):
        make(rank=0, world_size=512)
    with warnings.catch_warnings(action="error"):
        make(rank=0, world_size=512, lanes=512)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.zst"])
def test_the_holdout_is_each_files_first_records_whatever_the_seed(tmp_path, suffix):
    make = partial(graphs.pretrain, numbered(tmp_path, [300, 2, 200], suffix), seq_len=4, batch_size=50, holdout=60)
    held_out = {*range(1, 61), 301, 302, *range(303, 363)}
    for seed in (0, 1):
        validation = take(make(seed=seed, subset="validation", repeat=False, shuffle_window=2000))
        train = take(make(seed=seed, repeat=False, shuffle_window=2000))
        assert sorted(numbers(validation)) == sorted(held_out)
        assert sorted(numbers(train)) == sorted(set(range(1, 503)) - held_out)
    assert not held_out & set(numbers(take(make(shuffle_window=2000), 20)))


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.zst"])
@pytest.mark.parametrize("seed", range(3))
def test_one_epochs_worth_of_tokens_sees_nearly_every_document(tmp_path, suffix, seed):
    sizes, chance = [5, 20, 60, 150, 400, 900, 2500, 8000], random.Random(0)
    first = 100_000
    for file, size in enumerate(sizes):
        records = [{"input_ids": [n] * 4, "noise": chance.randbytes(40).hex()} for n in range(first, first + size)]
        write_jsonl(tmp_path / f"{file}{suffix}", records)
        first += size
    loader = graphs.pretrain(tmp_path, seq_len=4, batch_size=sum(sizes) // 5, seed=seed, shuffle_window=200_000)
    assert len(set(numbers(take(loader, 5)))) >= 0.95 * sum(sizes)


@pytest.mark.parametrize(("sizes", "suffix"), [([1000] * 16, ".jsonl.zst"), ([16_000], ".jsonl")])
@pytest.mark.parametrize("repeat", [False, True])
def test_a_corpus_sorted_by_topic_is_mixed_from_the_first_batches(tmp_path, sizes, suffix, repeat):
    loader = graphs.pretrain(
        numbered(tmp_path, sizes, suffix), seq_len=4, batch_size=64, repeat=repeat, shuffle_window=60_000
    )
    topics = Counter((number - 1) // 1000 for number in numbers(take(loader, 3)))
    assert len(topics) >= 12
    assert max(topics.values()) < 0.25 * 192


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_index_with_fewer_rows_than_lanes_feeds_them_all(tmp_path, shuffle):
    write_mds(tmp_path, [{"input_ids": np.full(4, n)} for n in range(3)])
    make = partial(graphs.pretrain, tmp_path, seq_len=4, lanes=8, shuffle=shuffle)
    seen = Counter(numbers(take(make(batch_size=8), 30)))
    assert sorted(seen) == [0, 1, 2] and max(seen.values()) - min(seen.values()) <= 8
    check_layouts(make)


@pytest.mark.parametrize("options", [{"holdout": 300}, {"filter": lambda record: record["input_ids"][0] > 300}])
def test_a_lane_whose_unshuffled_share_gives_nothing_takes_another(tmp_path, options):
    data = numbered(tmp_path, [400])
    loader = graphs.pretrain(data, seq_len=4, batch_size=50, shuffle=False, lanes=4, shuffle_window=4000, **options)
    assert set(numbers(take(loader, 8))) == set(range(301, 401))


def test_a_loader_made_before_the_process_group_is_refused(tmp_path):
    assert launch(2, _made_too_early, numbered(tmp_path, [20])) == [[0, 1]] * 2


def _made_too_early(data):
    place = {"rank": int(os.environ.pop("RANK")), "world_size": int(os.environ.pop("WORLD_SIZE"))}
    early, alone = (graphs.pretrain(data, seq_len=4, batch_size=2, world_size=size) for size in (None, 1))
    dist.init_process_group("gloo", **place)
    with pytest.raises(OptionError, match=r"made as rank 0 of 1, but this process is now rank \d of 2"):
        take(early, 1)
    rows = next(iter(alone)).info.global_rows
    dist.barrier()
    dist.destroy_process_group()
    return rows
