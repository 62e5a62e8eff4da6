"""Ranks, meshes, gather_state and torch.distributed.checkpoint, in real gloo processes."""

import os
from functools import partial
from itertools import islice

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import unique_documents, write_jsonl
from processes import launch
from torch.distributed.device_mesh import init_device_mesh

from tokenloom import graphs
from tokenloom.schemas.errors import StateError


def rows_of(loader, steps=2):
    with loader:
        batches = list(islice(loader, steps))
    return [pair for b in batches for pair in zip(b.info.global_rows, b["input_ids"].tolist(), strict=True)]


def on_four_ranks(make, folder):
    found = {"variables": rows_of(make())}
    dist.init_process_group("gloo")
    os.environ.update(RANK="0", WORLD_SIZE="1")
    loader = make()
    found["group"], found["state"] = rows_of(loader), graphs.gather_state(loader)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    loader = make(mesh=mesh)
    found["mesh"] = rows_of(loader)
    found["mesh states"] = [graphs.gather_state(loader), graphs.gather_state(loader, mesh.get_group())]
    saving = dcp.async_save({"loader": loader}, checkpoint_id=folder)
    rows_of(loader)  # Training goes on meanwhile.
    saving.result()

    rows_of(loader, steps=dist.get_rank() // 2)
    with pytest.raises(StateError, match="steps 4 and 5"):
        graphs.gather_state(loader)
    dist.destroy_process_group()
    return found


def restored(make, folder):
    dist.init_process_group("gloo")
    with pytest.raises(StateError, match="seed"):
        dcp.load({"loader": make(seed=1)}, checkpoint_id=folder)
    loader = make()
    dcp.load({"loader": loader}, checkpoint_id=folder)
    dist.destroy_process_group()
    return rows_of(loader)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    mix = {
        name: {"data": write_jsonl(folder / f"{name}.jsonl.zst", unique_documents(60, first)), "weight": weight}
        for name, first, weight in [("web", 1, 0.7), ("books", 5000, 0.3)]
    }
    make = partial(graphs.pretrain, mix, seq_len=8, batch_size=3)
    return make, folder / "saved", rows_of(make(), 12), launch(4, on_four_ranks, make, folder / "saved")


@pytest.mark.parametrize("way", ["variables", "group"])
def test_each_rank_finds_its_place(run, way):
    _, _, stream, ranks = run
    assert [found[way] for found in ranks] == [stream[rank:24:4] for rank in range(4)]


def test_tensor_parallel_peers_get_the_same_batches(run):
    _, _, stream, ranks = run
    assert [found["mesh"] for found in ranks] == [stream[place:12:2] for place in (0, 0, 1, 1)]


def test_every_rank_gathers_a_state_that_one_process_can_load(run):
    make, _, stream, ranks = run
    for found in ranks:
        for state, row in [(found["state"], 24), *((state, 12) for state in found["mesh states"])]:
            loader = make()
            loader.load_state_dict(state)
            assert rows_of(loader) == stream[row : row + 6]


def test_a_distributed_checkpoint_of_a_mesh_loads_on_three_ranks(run):
    make, folder, stream, _ = run
    assert launch(3, restored, make, folder) == [stream[12 + rank : 30 : 3] for rank in range(3)]
