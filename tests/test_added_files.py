"""Files that join a source at a resume."""

import os
import shutil
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import change_geometry, check_layouts, check_resume, run_ranks, take, tokenizer, write_jsonl
from writers import write_mds

from tokenloom import graphs
from tokenloom.graphs.state import fingerprint
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.tools.inspect import inspect
from tokenloom.tools.plan import plan

NEW = 10_000
pretrain = partial(graphs.pretrain, seq_len=4, batch_size=10, allow_changes=["files"])


def write(path, first, count, length=4):
    records = [{"input_ids": [n] * length} for n in range(first, first + count)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=50)
    elif path.suffix == ".mds":
        write_mds(path.with_suffix(""), records, shard_rows=50)
    else:
        write_jsonl(path, records)


def tokens(batches):
    return [n for batch in batches for n, label in zip(*both(batch), strict=True) if n or label != -100]


def both(batch):
    return batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()


def records(loader, steps=None):
    return tokens(islice(loader, steps))[::4]


def resumed(make, state, **options):
    loader = make(**options)
    loader.load_state_dict(state if isinstance(state, dict) else state.state_dict())
    return loader


def assert_spread(numbers, is_new, slack=0.06):
    flags = np.array([is_new(n) for n in numbers])
    assert np.abs(flags.cumsum() / flags.sum() - np.arange(len(flags)) / len(flags)).max() < slack


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("form", ["jsonl", "jsonl.zst", "parquet", "mds"])
def test_the_epoch_holds_every_record_once_with_the_new_spread_through_it(tmp_path, form, repeat):
    make = partial(pretrain, tmp_path, repeat=repeat, shuffle_window=20_000)
    write(tmp_path / f"b.{form}", 1, 600)
    seen = records(first := make(), 25)
    write(tmp_path / f"a.{form}", NEW, 200)
    rest = records(second := resumed(make, first), 20)
    write(tmp_path / "later" / f"a.{form}", 2 * NEW, 100)
    last = records(third := resumed(make, second), 45)
    everything = [*range(1, 601), *range(NEW, NEW + 200), *range(2 * NEW, 2 * NEW + 100)]
    assert sorted(seen + rest + last) == everything
    assert 60 < sum(n >= NEW for n in rest) < 85
    assert_spread(last, lambda n: n >= 2 * NEW, 0.1)
    following = records(third, 90)
    assert sorted(following) == everything
    assert_spread(following, lambda n: n >= NEW)
    assert third.stats()["sources"]["data"]["epochs"] == pytest.approx(2)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_no_token_is_lost_where_rows_cut_records_and_the_length_changes(tmp_path, packing):
    make = partial(pretrain, tmp_path, packing=packing, repeat=False, seq_len=16, batch_size=3)
    write(tmp_path / "0.jsonl", 1, 300, 7)
    seen = tokens(islice(loader := make(), 9))
    for number, seq_len in (1, 24), (2, 10):
        write(tmp_path / f"{number}.jsonl", number * NEW, 41, 5)
        change = {"seq_len": seq_len, "allow_changes": ["files", "seq_len"]} if packing == "concat" else {}
        loader = resumed(make, loader, **change)
        seen += tokens(islice(loader, 9 if number == 1 else None))
    expected = dict.fromkeys(range(1, 301), 7) | dict.fromkeys(
        [*range(NEW, NEW + 41), *range(2 * NEW, 2 * NEW + 41)], 5
    )
    assert Counter(seen) == expected


@pytest.mark.parametrize("weights", [(3, 1), (None, None)])
def test_a_mix_in_many_lanes_goes_on_exactly_on_any_ranks(tmp_path, monkeypatch, weights):
    change_geometry(monkeypatch, share_bytes=2000, least_union_share_bytes=500)
    for part in range(4):
        write(tmp_path / "web" / f"{part}.jsonl", 1 + 200 * part, 200)
    write(tmp_path / "books" / "0.jsonl", 5000, 320)
    mix = {name: {"data": tmp_path / name, "weight": one} for name, one in zip(("web", "books"), weights, strict=True)}
    make = partial(pretrain, mix, lanes=4, filter=lambda record: record["input_ids"][0] % 50)
    before, state = run_ranks(make, 2, 8, 20)
    write(tmp_path / "web" / "4.jsonl", NEW, 400)

    def grown(**options):
        return resumed(make, state, **options)

    check_resume(partial(grown, batch_size=64), 6)
    check_layouts(grown)
    rows = before | run_ranks(make, 4, 50, 6 if weights[0] else 5, state)[0]
    numbers = [ids[0] for _, (ids, _) in sorted(rows.items())]
    assert len(set(web := [n for n in numbers if not 5000 <= n < NEW][:1000])) == len(web) == 1000
    assert_spread(numbers[320:1300], lambda n: n >= NEW)
    if weights[0]:
        assert sum(5000 <= n < NEW for n in numbers) == pytest.approx(len(numbers) / 4, abs=3)
    else:
        assert_spread(numbers[320:1300], lambda n: 5000 <= n < NEW)


def test_a_union_takes_back_a_source_that_had_ended_and_a_worker_agrees(tmp_path):
    for name, first in ("a", 1), ("b", 1000):
        write(tmp_path / name / "0.jsonl", first, 40)
    make = partial(pretrain, {name: tmp_path / name for name in "ab"}, repeat=False, shuffle=False)
    seen = records(loader := make(), 5)
    write(tmp_path / "a" / "1.jsonl", NEW, 20)
    write(tmp_path / "a" / "2.jsonl", 0, 0)
    rest = records(resumed(make, loader))
    assert seen + rest == [*range(1, 41), *range(1000, 1010), *range(NEW, NEW + 20), *range(1010, 1040)]
    assert take(in_worker := resumed(make, loader, prefetch=2), 3) == take(inline := resumed(make, loader), 3)
    assert in_worker.state_dict() == inline.state_dict()


def test_the_grown_data_may_move_and_needs_no_further_permission(tmp_path):
    write(tmp_path / "here" / "day=1" / "0.jsonl", 1, 100)
    take(first := pretrain(tmp_path / "here"), 3)
    write(tmp_path / "here" / "day=0" / "0.jsonl", NEW, 50)
    take(second := resumed(partial(pretrain, tmp_path / "here"), first), 3)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    moved = resumed(partial(pretrain, tmp_path / "there"), second, allow_changes=[])
    assert records(moved, 20) == records(second, 20)
    source = plan(pretrain(tmp_path / "there"), state=first.state_dict())["sources"]["data"]
    assert (source["files"], source["added_files"], source["tokens"]) == (2, 1, 600)
    second.load_state_dict(first.state_dict())
    assert records(second, 20) == records(resumed(partial(pretrain, tmp_path / "here"), first), 20)


def test_inspect_asks_whether_they_had_joined(tmp_path):
    write(tmp_path / "0.jsonl", 1, 50)
    take(first := pretrain(tmp_path), 1)
    state, without = first.state_dict(), records(first, 1)
    write(tmp_path / "1.jsonl", NEW, 50)
    look = partial(inspect, pretrain(tmp_path), state=state)
    with pytest.raises(OptionError, match=r"--added-files.*--no-added-files"):
        look()
    for added_files, wanted in (False, without), (True, records(resumed(partial(pretrain, tmp_path), state), 1)):
        places = [row.places[0] for row in look(added_files=added_files).batches[0].rows]
        assert [int(place.split()[-1]) + (NEW - 1) * ("1.jsonl" in place) for place in places] == wanted


def test_other_changes_are_refused_by_name(tmp_path):
    for part in range(40):
        write(tmp_path / f"{part}.jsonl", 100 + 10 * part, 10)
    take(first := pretrain(tmp_path, allow_changes=[]), 3)
    write(tmp_path / "40.jsonl", NEW, 10)
    with pytest.raises(StateError, match=r'40\.jsonl is new; to go on, add "files" to allow_changes'):
        resumed(partial(pretrain, tmp_path), first, allow_changes=[])
    (tmp_path / "0.jsonl").unlink()
    write(tmp_path / "17.jsonl", 270, 11)
    with pytest.raises(StateError, match=r"0\.jsonl is gone, 17\.jsonl had 360 bytes and has 396"):
        resumed(partial(pretrain, tmp_path), first)


@pytest.mark.parametrize("name", ["00.jsonl", "99.jsonl"])
def test_a_state_without_names_finds_its_files_by_order_or_age(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fingerprint, "_MOST_FILES_LISTED", 0)
    for part in range(20):
        write(tmp_path / f"{part + 1}.jsonl", 1 + 10 * part, 10)
        os.utime(tmp_path / f"{part + 1}.jsonl", (part, part))
    make = partial(pretrain, tmp_path, repeat=False)
    seen = records(first := make(allow_changes=[]), 3)
    write(tmp_path / name, NEW, 10)
    assert sorted(seen + records(resumed(make, first))) == [*range(1, 201), *range(NEW, NEW + 10)]
    write(tmp_path / "7.jsonl", 1, 3)
    with pytest.raises(StateError, match=r"20 files of .* then, 21 of"):
        resumed(make, first)


def test_what_cannot_be_told_or_kept_even_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "alike" / "b" / "0.jsonl", 100, 50)
    take(first := pretrain(tmp_path / "alike"), 1)
    write(tmp_path / "alike" / "a" / "0.jsonl", 200, 50)
    with pytest.raises(StateError, match="both have the state's files by name and size"):
        resumed(partial(pretrain, tmp_path / "alike"), first)

    write(tmp_path / "indexed" / "0.mds", 1, 50)
    take(first := pretrain(tmp_path / "indexed"), 1)
    write(tmp_path / "indexed" / "1.jsonl", NEW, 50)
    with pytest.raises(StateError, match="have an index, and not all of these"):
        resumed(partial(pretrain, tmp_path / "indexed"), first)

    change_geometry(monkeypatch, share_bytes=2000, least_union_share_bytes=500)
    write(tmp_path / "large" / "0.jsonl", 100, 800)
    write(tmp_path / "small" / "0.jsonl", 1, 10)
    make = partial(pretrain, {name: tmp_path / name for name in ("large", "small")})
    take(first := make(), 1)
    write(tmp_path / "small" / "1.jsonl", NEW, 500)
    with pytest.raises(StateError, match=r"'small' began small.*a source of their own"):
        resumed(make, first)


def test_rows_that_are_grouped_by_length_take_files_between_epochs(tmp_path):
    def chats(first):
        return [{"prompt": "a " * (n % 9 + 1), "completion": "the", "id": n} for n in range(first, first + 20)]

    write_jsonl(tmp_path / "0.jsonl", chats(0))
    options = {"tokenizer": tokenizer(), "seq_len": 64, "batch_size": 5, "group_by_length": True}
    make = partial(graphs.sft, tmp_path, allow_changes="files", **options)
    take(midway := make(), 1)
    take(ended := make())
    write_jsonl(tmp_path / "1.jsonl", chats(20))
    with pytest.raises(StateError, match="saved at an epoch's end"):
        resumed(make, midway)
    assert sorted(n for batch in resumed(make, ended) for n in batch.info.ids) == list(range(40))
