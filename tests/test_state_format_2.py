"""States of format 2 and stream version 2 load, and go on as they did. These files never change."""

import json
from functools import partial

import pytest
from helpers import ROOT, unique_documents, write_jsonl
from released.runs import after_resuming

from tokenloom import graphs

PINS = ROOT / "tests" / "formats" / "state-v2"
WEIGHTS = {
    "schedule": {"large": [[0, 6], [20_000, 2]], "small": 3, "tiny": 1},
    "union": dict.fromkeys(["large", "small"]),
}


def write_sources(folder):
    """The large one has two shares, and the tiny one is in memory by the time of the state."""
    write_jsonl(folder / "large.jsonl", [record | {"id": "x" * 4200} for record in unique_documents(4000)])
    write_jsonl(folder / "small.jsonl", unique_documents(300, 100_000))
    write_jsonl(folder / "tiny.jsonl", unique_documents(5, 200_000))
    return folder


def maker(folder, name, **options):
    mix = {source: {"data": folder / f"{source}.jsonl", "weight": weight} for source, weight in WEIGHTS[name].items()}
    return partial(graphs.pretrain, mix, shuffle_window=4 << 20, allow_changes="seq_len", **options)


def batches_after(folder, name, state):
    return {str(length): after_resuming(maker(folder, name, seq_len=length), state) for length in (16, 100)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_state_from_four_ranks_resumes_on_two(folder, name):
    pinned = json.loads((PINS / f"{name}.json").read_bytes())
    header = json.loads(pinned["state"]["header"])
    assert (header["version"], header["stream_version"]) == (2, 2)
    assert batches_after(folder, name, pinned["state"]) == pinned["batches"]
