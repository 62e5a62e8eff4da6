"""What users of the first release rely on. If one of these fails, a change has broken their programs or checkpoints.

The files in tests/formats/released were written by that release, and never change.
"""

import json
import shutil
from dataclasses import fields
from functools import partial

import pytest
import torch.distributed.checkpoint as dcp
from helpers import change_stream
from released import names
from released.cases import CASES, OF_BOTH_RELEASES, new_encoders
from released.data import PINS, pinned, write_all
from released.record import as_released
from released.runs import GLOBAL_BATCH, after_resuming, digest_of, on_ranks

from tokenloom.graphs.registry import GRAPHS
from tokenloom.schemas import StateError
from tokenloom.schemas.stream import STREAM_VERSIONS, StreamVersion
from tokenloom.tools import state as states

PUBLIC = json.loads((PINS / "public.json").read_bytes())
NO_THREADS = {"workers": 0, "prefetch": 0}
pytestmark = pytest.mark.filterwarnings("ignore:With lanes=")


@pytest.fixture(scope="module")
def maker(tmp_path_factory):
    folder, encoders = write_all(tmp_path_factory.mktemp("released")), new_encoders()
    yield lambda name, **options: partial(as_released(name, encoders["text"]).loader, folder, encoders, **options)
    shutil.rmtree(folder)


def run_of(maker, name):
    return digest_of(maker(name, **NO_THREADS)(batch_size=GLOBAL_BATCH, stream_version=1), CASES[name].steps)


def test_every_graph_is_pinned():
    assert {case.graph for case in CASES.values()} == {*GRAPHS, "build"}


@pytest.mark.parametrize("name", OF_BOTH_RELEASES)
def test_a_whole_run(maker, name):
    assert run_of(maker, name) == pinned(1, name)["run"]


@pytest.mark.parametrize("name", OF_BOTH_RELEASES)
def test_states_from_four_ranks_resume_on_two(maker, name):
    for resume, threads in zip(pinned(1, name)["resumes"], (NO_THREADS, {}), strict=True):
        assert after_resuming(maker(name, **threads), resume["state"]) == resume["batches"]


@pytest.mark.parametrize("name", CASES)
def test_the_second_release(maker, name):
    assert digest_of(maker(name, **NO_THREADS)(batch_size=GLOBAL_BATCH), CASES[name].steps) == pinned(2, name)["run"]
    for resume in pinned(2, name)["resumes"]:
        assert after_resuming(maker(name), resume["state"]) == resume["batches"]


CAUGHT_BY = {
    "jsonl": "lanes open_splits turns_per_split record_overhead",
    "jsonl_default_window": "block_bytes",
    "jsonl_large": "most_split_bytes",
    "jsonl_small_window": "most_splits",
    "jsonl_tiny_window": "least_split_bytes least_turn_bytes",
    "jsonl_many_lanes": "splits_per_lane",
    "context_flat": "flat_record_tokens",
    "parquet_in_turns": "parquet_rows_at_once",
    "parquet_few_splits": "parquet_fewest_splits",
    "parquet_uncut": "parquet_fewest_splits",
    "context_one_domain": "largest_sorted_permutation",
    "megatron_large": "megatron_shard_bytes",
    "mds_zstd": "windows_per_group",
    "mds_zstd_small_window": "fewest_shards_in_group",
    "context": "indices_at_once largest_sorted_permutation",
    "best_fit_finite": "best_fit_rows",
    "sft_grouped": "length_window_rows length_chunk_rows",
    "context_text": "cut_rows_bytes_per_token",
    "context_text_concat": "fewest_cut_rows",
    "context_text_default_window": "most_cut_rows",
}


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("constant", [field.name for field in fields(StreamVersion) if field.type is int])
def test_changing_a_constant_of_the_stream_fails_a_pin(maker, monkeypatch, constant, factor):
    change_stream(monkeypatch, **{constant: int(getattr(STREAM_VERSIONS[1], constant) * factor)})
    assert not all(holds(maker, name) for name, constants in CAUGHT_BY.items() if constant in constants.split())


def holds(maker, name):
    resume = pinned(1, name)["resumes"][1]
    try:
        resumes = after_resuming(maker(name, **NO_THREADS), resume["state"]) == resume["batches"]
    except StateError:
        return False
    return resumes and run_of(maker, name) == pinned(1, name)["run"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(maker):
    expected = pinned(1, "mix")["resumes"][1]
    for loader, digest in zip(on_ranks(maker("mix"), 2), expected["batches"], strict=True):
        dcp.load({"loader": loader}, checkpoint_id=PINS / "distributed")
        assert digest_of(loader, 2) == digest
    assert states.show(PINS / "distributed")["step"] == 126


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in PUBLIC["names"]}))
def test_every_released_call_is_still_one(module):
    for name, released in PUBLIC["names"].items():
        if name.startswith(f"{module}:"):
            found = names.resolve(name)
            if released is not None:
                check_takes_the_same_calls(name, released, names.parameters_of(found))


def check_takes_the_same_calls(name, released, now):
    def positional(parameters):
        return [one for one, kind, _ in parameters if "POSITIONAL" in kind]

    assert positional(now)[: len(positional(released))] == positional(released), name
    before, after = ({one: default for one, _, default in side} for side in (released, now))
    for parameter, default in before.items():
        assert parameter in after, (name, parameter)
        assert default in ("required", after[parameter]), (name, parameter)
    added = [one for one, kind, default in now if one not in before and default == "required" and "VAR" not in kind]
    assert added == [], name


def test_the_flags_and_presets():
    flags, presets = names.flags(), names.presets()
    assert {command: sorted({*flags[command]} & {*own}) for command, own in PUBLIC["flags"].items()} == PUBLIC["flags"]
    assert {name: presets[name] for name in PUBLIC["presets"]} == PUBLIC["presets"]
