"""A wrong state is refused, with the cause."""

import copy
import io
import json
import shutil

import pytest
import torch
from helpers import run_ranks, sentences, take, tokenizer, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.nodes.io.read import read
from tokenloom.schemas import StateError
from tokenloom.tools.state import show


@pytest.fixture
def make(tmp_path):
    for number in range(2):
        write_jsonl(tmp_path / "data" / f"{number}.jsonl", [{"text": text} for text in sentences(80, number)])
    defaults = {"data": tmp_path / "data", "tokenizer": tokenizer(), "seq_len": 16, "batch_size": 8}
    return lambda **options: graphs.pretrain(**defaults | options)


@pytest.fixture
def state(make):
    loader = make()
    take(loader, 3)
    return loader.state_dict()


def test_a_state_is_flat_strings_and_survives_torch_and_a_move(make, state, tmp_path):
    assert all(isinstance(value, str) for value in state.values())
    expected = take(make(), 5)[3:]
    file = io.BytesIO()
    torch.save(state, file)
    shutil.move(tmp_path / "data", tmp_path / "moved")
    loader = make(data=tmp_path / "moved" / "*.jsonl", on_error="skip", workers=1)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [batch["input_ids"] for batch in take(loader, 2)] == [batch["input_ids"] for batch in expected]


@pytest.mark.parametrize(
    "change", [{"seq_len": 8}, {"seed": 1}, {"lanes": 4}, {"shuffle_window": 99}, {"add_eos": False}, {"holdout": 1}]
)
def test_other_options(make, state, change):
    ((name, value),) = change.items()
    with pytest.raises(StateError, match=f"{name} was .* and is {value}"):
        make(**change).load_state_dict(state)


def test_another_tokenizer(make, state):
    other = copy.deepcopy(tokenizer())
    other.add_tokens(["maple stone"])
    with pytest.raises(StateError, match="the tokenizer is another"):
        make(tokenizer=other).load_state_dict(state)


def test_other_files(make, state, tmp_path):
    write_jsonl(tmp_path / "data" / "1.jsonl", [{"text": "a"}])
    write_jsonl(tmp_path / "data" / "2.jsonl", [{"text": "a"}])
    with pytest.raises(StateError, match=r"1\.jsonl had [\d,]+ bytes and has 14, 2\.jsonl is new"):
        make(allow_changes="sources").load_state_dict(state)


def test_other_content_of_the_same_size_and_other_functions(make, state, tmp_path):
    def refused(loader):
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="Source 'data': The data at the saved position is not what it was"):
            take(loader, 1)

    refused(make(transform=lambda record: {"text": record["text"].title()}))
    for path in (tmp_path / "data").iterdir():
        path.write_bytes(path.read_bytes().replace(b"stone", b"stoke"))
    refused(make())


def test_missing_mismatched_and_damaged_parts(make, state):
    half = make(rank=0, world_size=2).state_dict()
    with pytest.raises(StateError, match=r"lacks lane 1 of 8.*merge_states"):
        make().load_state_dict(half)
    with pytest.raises(StateError, match="lacks lane 1"):
        graphs.merge_states([half])
    with pytest.raises(StateError, match="steps 0 and 3"):
        graphs.merge_states([half, state])
    with pytest.raises(StateError, match="Lane 2 was saved at another step"):
        make().load_state_dict(state | {"lane_2": half["lane_2"]})
    with pytest.raises(StateError, match="lane_2 is damaged"):
        make().load_state_dict(state | {"lane_2": state["lane_2"][:-9]})
    with pytest.raises(StateError, match=r"lane_2 is damaged.*checksum"):
        make().load_state_dict(state | {"lane_2": state["lane_2"].replace("cursors", "cursorz")})
    with pytest.raises(StateError, match=r"format 99.*Upgrade"):
        make().load_state_dict(state | {"header": json.dumps({"version": 99})})
    with pytest.raises(StateError, match="not a loader's state"):
        make().load_state_dict([state])


def test_a_damaged_header_is_refused_before_its_values_are_used(make, state):
    for old, new in ('"lanes":8,"f', f'"lanes":{2**70},"f'), ('"weight":null', '"weight":[[1]]'):
        damaged = state | {"header": state["header"].replace(old, new)}
        for use in make().load_state_dict, lambda state: graphs.merge_states([state]):
            with pytest.raises(StateError, match="header is damaged"):
                use(damaged)


def test_ranks_that_read_different_rows_are_found_out(make):
    def by_rank(rank, **layout):
        return make(rank=rank, lanes=1, filter=lambda record: len(record["text"]) % 2 == rank, **layout)

    with pytest.raises(StateError, match="different states for lane_0"):
        run_ranks(by_rank, 2, 2, 2)


def test_a_fresh_state_reads_nothing_and_a_late_resume_no_more_than_an_early_one(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [n] * 4, "pad": "x" * 900} for n in range(10_000)])
    sizes, read_range = [], read.read_range

    def counted(*arguments):
        data = read_range(*arguments)
        sizes.append(len(data))
        return data

    def make():
        return graphs.pretrain(
            path, seq_len=4, batch_size=100, repeat=False, shuffle_window=100_000, prefetch=0, workers=0
        )

    def cost_of_resuming(step):
        first, second = make(), make()
        first.skip(step)
        sizes.clear()
        second.load_state_dict(first.state_dict())
        assert not sizes
        take(second, 1)
        return sum(sizes)

    monkeypatch.setattr(read, "read_range", counted)
    assert 0 < cost_of_resuming(99) <= cost_of_resuming(1) < path.stat().st_size / 3


class Counting(nodes.EachRow):
    def fields_of(self, row):
        nodes.count("rows_seen")
        return row.fields


@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_what_is_counted_after_the_batcher_outlasts_resumes_on_any_ranks(make, lanes):
    state, rows = None, 0
    for world_size in (2, 2, 3, 1, 4):
        loaders = [
            make(steps=[Counting.step()], lanes=lanes, rank=rank, world_size=world_size, batch_size=2)
            for rank in range(world_size)
        ]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            take(loader, 2)
        state, rows = graphs.merge_states(loader.state_dict() for loader in loaders), rows + 4 * world_size
        assert sum(loader.stats()["counts"]["rows_seen"] for loader in loaders) == rows
        assert show(state)["counts"]["rows_seen"] == rows
