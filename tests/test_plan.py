"""A plan says what the run then does."""

import json
import random
import warnings
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import VECTORS, change_geometry, sentences, take, tokenizer, unique_documents, write_jsonl
from writers import write_mds

from tokenloom import graphs
from tokenloom.graphs.builder import sample
from tokenloom.graphs.plan.course import sizes_of
from tokenloom.schemas import DataError, FileError, RecordError
from tokenloom.tools.cli import main
from tokenloom.tools.validate import validate

pretrain = partial(graphs.pretrain, seq_len=16, batch_size=50, prefetch=0, workers=0)


def share_bytes(monkeypatch, size):
    change_geometry(monkeypatch, share_bytes=size, most_held_bytes=size, least_union_share_bytes=size)


def source(folder, name, records, **options):
    return {"data": write_jsonl(folder / f"{name}.jsonl.zst", unique_documents(records)), **options}


def check_against_the_run(loader):
    plan = loader.plan()
    assert len(take(loader)) == plan["steps"]
    for name, found in loader.stats()["sources"].items():
        planned = plan["sources"][name]
        assert planned["exact"]
        assert planned["epochs"] == pytest.approx(found["epochs"], rel=0.03)
        assert planned["run_tokens"] == pytest.approx(found["tokens"], rel=0.03)
        assert planned["share"] == pytest.approx(found["tokens"] / plan["tokens"], abs=0.01)
    return plan


def test_a_schedule(tmp_path):
    mix = {
        "web": source(tmp_path, "web", 2000, weight=[[10_000, 7], [20_000, 1]], min_length=5),
        "tiny": source(tmp_path, "tiny", 1, weight=[[15_000, 0], [15_000, 2]]),
    }
    plan = check_against_the_run(pretrain(mix, max_tokens=20_000))
    lengths = [len(record["input_ids"]) for record in unique_documents(2000)]
    assert plan["sources"]["web"]["tokens"] == sum(length for length in lengths if length >= 5)
    assert [warning[:21] for warning in plan["warnings"]] == ["Source 'tiny' is read"]
    assert "schedule goes on to 20,000 tokens" in pretrain(mix).plan()["warnings"][0]


@pytest.mark.parametrize("options", [{"repeat": False}, {"max_tokens": 2 * 13_000}, {"repeat": False, "holdout": 50}])
def test_a_union_with_repeats(tmp_path, options):
    mix = {"a": source(tmp_path, "a", 1000), "b": source(tmp_path, "b", 333, repeats=3)}
    sources = check_against_the_run(pretrain(mix, **options))["sources"]
    assert sources["b"]["epochs"] == pytest.approx(3 * sources["a"]["epochs"])


def test_one_epoch_is_within_a_limit_of_one():
    plan = pretrain([{"input_ids": [1] * 40}], repeat=False, max_epochs=1).plan()
    assert (plan["sources"]["data"]["epochs"], plan["tokens"], plan["warnings"]) == (1, 48, [])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("epochs", [{"repeat": False}, {"epoch_size": 3}])
def test_each_epoch_of_a_budget_has_its_own_last_step(epochs, drop_last):
    loader = pretrain([{"input_ids": [1] * 16 * 3}], batch_size=2, max_tokens=16 * 12, drop_last=drop_last, **epochs)
    assert loader.plan()["steps"] == sum(len(take(loader)) for _ in range(9))


def test_rows_that_are_not_full(tmp_path):
    chats = [{"prompt": text, "completion": text} for text in sentences(90, longest=5)]
    mix = {"a": {"data": chats[:60], "weight": 1}, "b": {"data": chats[60:], "weight": 1}}
    plan = graphs.sft(mix, tokenizer=tokenizer(), seq_len=256, batch_size=10, repeat=True, max_tokens=256 * 120).plan()
    assert ([one["epochs"] for one in plan["sources"].values()], plan["steps"]) == (pytest.approx([1, 2]), 12)


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet", "mds"])
def test_a_sample_is_within_five_percent(tmp_path, monkeypatch, form):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1 << 19)
    chance = np.random.default_rng(0)
    lengths = chance.lognormal(5.5, 0.8, 1500).astype(int) + 1
    records = [{"input_ids": chance.integers(0, 50_000, length)} for length in lengths]
    if form == "mds":
        write_mds(tmp_path, records)
    for file in range(0 if form == "mds" else 3):
        own = [{"input_ids": record["input_ids"].tolist()} for record in records[file::3]]
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(own), tmp_path / f"{file}.parquet")
        else:
            write_jsonl(tmp_path / f"{file}.{form}", own)
    (size,) = sizes_of(pretrain(tmp_path, seq_len=512).assembly.lane_maker, ["data"]).values()
    assert not size.exact and size.tokens == pytest.approx(lengths.sum(), rel=0.05)


def test_a_source_without_rows_is_named(tmp_path):
    with pytest.raises(DataError, match=r"source 'data'.*too_short"):
        pretrain(source(tmp_path, "a", 9)["data"], min_length=99).plan()


def three_of_four_bad(path, times):
    if path.suffix == ".csv":
        path.write_text("text,n\n" + "a,1\nbbb\nc,,\nddd\n" * times)
    else:
        path.write_text('{"text": "a stone"}\n{"text": 1}\n{broken\n{}\n' * times)
    return partial(pretrain, path, tokenizer=tokenizer(), repeat=False, shuffle=False)


@pytest.mark.parametrize(("name", "line"), [("a.jsonl", 2), ("a.csv", 3)])
def test_bad_records_do_to_a_plan_what_they_do_to_the_run(tmp_path, capsys, name, line):
    make = three_of_four_bad(tmp_path / name, 10)
    for options in {}, {"on_error": "skip", "max_errors": 29}:
        with pytest.raises(RecordError):
            take(make(**options))
        with pytest.raises(RecordError, match=f"{name}, line {line}: .*{'max_errors=29' * bool(options)}"):
            make(**options).plan()
    loader, met = make(on_error="skip", max_errors=30), []
    assert "about 30 bad records" in loader.plan()["warnings"][0]
    assert take(loader) and make(on_error=met.append).plan() and len(met) == 30
    assert main(["plan", "pretrain", str(tmp_path / name), "--tokenizer", str(VECTORS / "tokenizer"), "--seq-len", "8"])
    assert f"line {line}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_bad_records_beyond_the_sample_are_estimated(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1 << 17)
    make = partial(three_of_four_bad(tmp_path / name, 100_000), on_error="skip", max_errors=1000)
    with pytest.raises(RecordError, match=r"about (2[89]|3[01])\d,\d{3} bad records.*max_errors=1000"):
        make().plan()
    assert "and fails past max_errors=100000" in make(max_errors=100_000).plan()["warnings"][0], "only an estimate"
    if name == "a.jsonl":  # A short run meets few of them.
        assert make(max_tokens=1600, max_errors=100_000).plan()["warnings"]


def test_a_damaged_file_among_others_fails_a_plan_that_skips_records(tmp_path):
    source(tmp_path, "a", 50)
    path = source(tmp_path, "b", 50)["data"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileError, match=r"b\.jsonl\.zst"):
        pretrain(tmp_path, on_error="skip").plan()


def test_a_sample_of_tiny_records_is_bounded_in_records(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1 << 18)
    (tmp_path / "a.txt").write_text("the\n" * 1_000_000)
    seen = []
    plan = pretrain(tmp_path, tokenizer=tokenizer(), filter=lambda record: not seen.append(1)).plan()
    assert plan["sources"]["data"]["tokens"] == pytest.approx(1e6 * (len(tokenizer().encode("the")) + 1), rel=0.01)
    assert len(seen) < 10_000


def test_drift_between_lanes_that_go_by_bytes_is_foreseen(tmp_path, monkeypatch):
    share_bytes(monkeypatch, 2000)
    change_geometry(monkeypatch, sizes_in_tokens=False)
    chance = random.Random(0)
    for file in range(8):
        size, noise = ((400, 40), (200, 84))[file % 2]
        records = [{"input_ids": [file * 1000 + n] * 4, "id": chance.randbytes(noise).hex()} for n in range(size)]
        write_jsonl(tmp_path / f"{file}.jsonl.zst", records)
    loader = pretrain(tmp_path, seq_len=4, batch_size=2400)
    plan = loader.plan()
    unseen = 1 - len({row[0] for row in take(loader, 1)[0]["input_ids"]}) / 2400
    assert unseen > 0.1 and plan["sources"]["data"]["unseen_after_an_epoch"] == pytest.approx(unseen, abs=0.02)
    assert "is unseen" in plan["warnings"][0] and "prepare" in plan["warnings"][0]


def test_few_compressed_files_are_warned_of(tmp_path, monkeypatch):
    share_bytes(monkeypatch, 100)
    for file in range(4):
        write_jsonl(tmp_path / f"{file}.jsonl.zst", unique_documents(1500, seed=file))
    with pytest.warns(UserWarning, match="17 bytes are decompressed for each.*at least 64 files"):
        pretrain(tmp_path, lanes=64)
    with warnings.catch_warnings(action="error"):
        plan = pretrain(tmp_path, lanes=4, shuffle_window=9000).plan()
    assert plan["sources"]["data"]["window_reach"] < 0.03 and "sorted inside" in plan["warnings"][0]


def test_a_loader_that_needs_much_memory_says_so_when_it_is_made(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(20 << 30)
    make = partial(pretrain, tmp_path, token_dtype="uint16", lanes=512)
    with pytest.warns(UserWarning, match=r"runs 512 of them, and needs about \d\d\.\d GiB"):
        make()
    with warnings.catch_warnings(action="error"):
        make(rank=0, world_size=64)


def test_the_command(tmp_path, capsys, monkeypatch):
    share_bytes(monkeypatch, 100)
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in sentences(200)])
    name = "<script>\x1b"
    mix = {"web": {"data": "a.jsonl", "weight": [[0, 3], [9000, 1]]}, name: {"data": "a.jsonl", "weight": 1}}
    recipe = {"graph": "pretrain", "data": mix, "tokenizer": str(VECTORS / "tokenizer"), "seq_len": 10, "batch_size": 5}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(recipe))
    words = ["plan", str(tmp_path / "run.yaml"), "--world-size", "6", "--max-tokens", "9e3"]
    assert main([*words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [plan[key] for key in ("steps", "lanes", "good_lanes", "repeated_work")] == pytest.approx([30, 8, 12, 3])
    assert main([*words, "--html", str(tmp_path / "plan.html")]) == 0
    printed, page = capsys.readouterr().out, (tmp_path / "plan.html").read_text("utf-8")
    assert "65.3%" in printed and "\x1b" not in printed + page and "<script" not in page
    assert page.count("<polygon") == page.count("<polyline") == 2


def test_validate_reads_all_whatever_the_budget_and_the_limits(tmp_path):
    mix = {
        "a": source(tmp_path, "a", 300, weight=[[0, 0], [9, 1]], max_epochs=0.1),
        "b": source(tmp_path, "b", 9, weight=1),
    }
    report = validate("pretrain", mix, seq_len=16, max_tokens=32, max_epochs=0.5)
    sizes = [sum(len(record["input_ids"]) for record in unique_documents(count)) for count in (300, 9)]
    assert [one.tokens for one in report.sources.values()] == sizes
