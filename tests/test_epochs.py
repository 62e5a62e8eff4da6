"""Which records an epoch holds, and how evenly, follows from the data and not from how it is stored or listed."""

import random
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import change_geometry, check_resume, sentences, take, tokenizer, write_jsonl

from tokenloom import graphs
from tokenloom.graphs.builder import lanes, sample
from tokenloom.graphs.state.saved import read_header
from tokenloom.schemas import OptionError

pretrain = partial(graphs.pretrain, seq_len=4, batch_size=100, prefetch=0, workers=0)


def rows(count, first=0, noise=0):
    """Each record is one row, which its first id tells from the others."""
    chance = random.Random(first)
    return [{"input_ids": [first + n] * 4, "id": chance.randbytes(noise).hex()} for n in range(count)]


def firsts(loader, steps=None):
    return [row[0] for batch in take(loader, steps) for row in batch["input_ids"]]


@pytest.mark.parametrize("form", ["jsonl", "jsonl.zst", "parquet"])
def test_the_same_records_are_held_out_however_the_data_is_listed(tmp_path, form):
    for first, name in enumerate(["books/a", "books/old/b", "new/a"]):
        path = write_jsonl(tmp_path / f"{name}.{form}", records := rows(203, first * 1000))
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
    make = partial(pretrain, holdout=0.1, repeat=False)
    held_out = set(firsts(make(tmp_path / "books", subset="validation")))
    books = {record["input_ids"][0] for record in rows(203) + rows(203, 1000)}
    assert len(held_out) > 20
    for data in (
        [tmp_path / "books", tmp_path / "new"],
        tmp_path,
        tmp_path / f"**/*.{form}",
        {"a": tmp_path / f"books/a.{form}", "b": tmp_path / "books/old"},
    ):
        assert set(firsts(make(data))) & books == books - held_out


def test_partitions_of_like_names_give_their_part(tmp_path):
    for day in range(100):
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.Table.from_pylist(rows(10, day * 10)), tmp_path / f"day={day}" / "part-0.parquet")
    make = partial(pretrain, holdout=0.05, subset="validation", repeat=False)
    held_out = firsts(make(tmp_path))
    assert 35 < len(held_out) < 65 and firsts(make(tmp_path / f"day={held_out[0] // 10}")) == held_out[:1]


def test_a_run_gives_the_loaders_of_what_it_holds_out(tmp_path):
    a, b = (write_jsonl(tmp_path / f"{first}.jsonl", rows(200, first)) for first in (0, 1000))
    mix = {"a": {"data": a, "weight": 1, "holdout": 0.1}, "b": {"data": b, "weight": 1}}
    loader = pretrain(mix, max_tokens=4000)
    ((name, held_out),) = loader.validation().items()
    assert (name, sorted(firsts(held_out))) == ("a", sorted(set(range(200)) - set(firsts(loader))))
    with pytest.raises(OptionError, match=r"holdout=0\.001"):
        pretrain(a).validation()


@pytest.fixture
def halves(tmp_path, monkeypatch):
    """They are larger than their sample."""
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 0)
    texts = [{"text": text} for text in sentences(12_000, longest=60)]
    return {"a": write_jsonl(tmp_path / "a.jsonl", texts[::2]), "b": write_jsonl(tmp_path / "b.jsonl.zst", texts[1::2])}


def test_a_union_is_even_through_its_epoch_as_planned(halves):
    make = partial(pretrain, halves, tokenizer=tokenizer(), seq_len=512, batch_size=32)
    with make(repeat=False) as loader:
        plan, names = loader.plan(), [row[0].source for batch in loader for row in batch.info.origins]
    tenth = len(names) // 10
    assert not plan["sources"]["b"]["exact"] and plan["sources"]["a"]["share"] == pytest.approx(0.5, abs=0.01)
    for start in range(0, 10 * tenth, tenth):
        assert Counter(names[start : start + tenth])["a"] / tenth == pytest.approx(0.5, abs=0.1)
    with make(max_tokens=256 * len(names), max_epochs=0.55) as half:
        assert sum(len(batch["input_ids"]) for batch in half) >= len(names) / 2
    with pytest.raises(OptionError, match="would be read"):
        next(iter(make(max_tokens=256 * len(names), max_epochs=0.4)))


def test_a_state_brings_its_sizes(halves, monkeypatch):
    make = partial(pretrain, halves, tokenizer=tokenizer(), seq_len=64, batch_size=8)
    take(loader := make(), 2)
    state, plan, expected = loader.state_dict(), loader.plan(), take(loader, 3)
    assert state["header"] != (start := make().state_dict()["header"])
    assert start == make(rank=1, world_size=2, batch_size=4).state_dict()["header"]
    with monkeypatch.context() as patch:
        patch.delattr(lanes, "sample_of")
        (loader := make()).load_state_dict(state)
        assert take(loader, 3) == expected
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1 << 24)
    assert loader.plan() == plan != make().plan()


def test_files_of_unequal_density_are_seen_evenly(tmp_path, monkeypatch):
    change_geometry(monkeypatch, share_bytes=2000, most_held_bytes=2000, least_union_share_bytes=2000)
    for file in range(16):
        size, noise = ((800, 20), (400, 42), (200, 86), (100, 174))[file // 4]
        write_jsonl(tmp_path / f"{file}.jsonl.zst", rows(size, file * 1000, noise))
    loader = pretrain(tmp_path, batch_size=6000)
    assert loader.plan()["sources"]["data"]["unseen_after_an_epoch"] < 0.02
    assert len(set(firsts(loader, 1))) > 0.98 * 6000
    check_resume(partial(pretrain, tmp_path), steps=2)


def test_the_sample_does_not_grow_with_the_files(tmp_path, monkeypatch):
    change_geometry(monkeypatch, share_bytes=2000, most_held_bytes=2000, least_union_share_bytes=2000)
    for file in range(600):
        write_jsonl(tmp_path / f"{file}.jsonl", rows(2, file * 2))
    size = read_header(pretrain(tmp_path).state_dict()).fingerprint.sources["data"].sampled
    assert len(size.splits) == 256 and size.tokens == pytest.approx(4800, rel=0.02)


def test_a_source_whose_sample_gives_no_row_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 0)
    late = write_jsonl(tmp_path / "late.jsonl.gz", rows(9000, noise=100))
    mix = {"late": {"data": late, "filter": lambda record: record["input_ids"][0] == 8999}, "all": rows(3)}
    assert sorted(firsts(pretrain(mix, repeat=False))) == [0, 1, 2, 8999]
