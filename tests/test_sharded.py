"""Sharded models on gloo must get the gradient of one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import VECTORS, tokenizer
from processes import launch
from tiny_models import gradient_of, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AttentionInterface

from tokenloom import graphs
from tokenloom.graphs.trainers import optimizer_steps
from tokenloom.schemas import OptionError

ROWS, ACCUMULATE = 8, 2
SLICEABLE = {"shift_labels": True, "cu_seqlens": False}
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


def make(**options):
    chats = {"tokenizer": tokenizer(), "seq_len": 128, "packing": "best_fit", "repeat": True}
    return graphs.sft(VECTORS / "data" / "chats.json", **chats | options)


def sharded(model, mesh, **settings):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **settings)
    return model


def step(model, loader, forward=lambda model, batch: model(**batch), **settings):
    with loader:
        for batch in next(optimizer_steps(loader, ACCUMULATE, **settings)):
            (forward(model, batch).loss / ACCUMULATE).backward()
    return gradient_of(model)


def on_a_part_of_each_row(mesh, model, batch):
    """torch's own ring attention needs a GPU. This one gathers the keys and values instead."""
    documents, places = (batch["position_ids"] == 0).cumsum(1), torch.arange(128)
    own = places.chunk(mesh.size())[mesh.get_local_rank()]
    mask = (documents[:, own, None] == documents[:, None]) & (own[:, None] >= places)

    def attend(module, query, key, value, *_, **__):
        room = 0, 0, int(own[0]), 127 - int(own[-1])
        key, value = (all_reduce(torch.nn.functional.pad(part, room), group=mesh.get_group()) for part in (key, value))
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None]).transpose(1, 2), None

    AttentionInterface.register("gathering", attend)
    model.config._attn_implementation = "gathering"
    return model(**{name: value[:, own] if torch.is_tensor(value) else value for name, value in batch.items()})


def gloo_sums_for_a_mean():
    """It does in torch 2.7, so FSDP2's gradients on CPUs are too large by the number of shards."""
    mean = torch.empty(1)
    dist.reduce_scatter_tensor(mean, torch.ones(dist.get_world_size()), dist.ReduceOp.AVG)
    return mean.item() > 1


def gradients():
    dist.init_process_group("gloo")
    world, found = init_device_mesh("cpu", (4,)), {}

    model, loader = sharded(tiny(), world), make(batch_size=1)
    parameters = list(model.parameters())
    assert "isolation" in loader.check(model)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    found["FSDP2"] = step(model, loader)
    found["bf16"] = step(sharded(tiny(), world, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), make(batch_size=1))

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), tiny()
    for layer in model.model.layers:
        rows = dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
        parallelize_module(layer, mesh["tp"], dict.fromkeys(COLUMNS, ColwiseParallel()) | rows)
    found["tensor parallel"] = step(sharded(model, mesh["dp"]), make(batch_size=2, mesh=mesh["dp"]))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    forward, sliceable = partial(on_a_part_of_each_row, mesh["cp"]), partial(make, batch_size=2, **SLICEABLE)
    found["context parallel"] = step(sharded(tiny(), world), sliceable(mesh=mesh["dp"]), forward)
    by_hand = partial(sliceable, rank=dist.get_rank() // 2, world_size=2)
    found["without a mesh"] = step(sharded(tiny(), world), by_hand(), forward, context_parallel=2)
    with pytest.raises(OptionError, match="pass context_parallel=2"):
        next(optimizer_steps(by_hand()))
    if gloo_sums_for_a_mean():
        return {name: gradient / (2 if name == "tensor parallel" else 4) for name, gradient in found.items()}
    return found


def test_fsdp2_tensor_and_context_parallelism_give_the_true_gradient():
    model = tiny()
    with make(batch_size=ROWS) as loader:
        model(**next(iter(loader))).loss.backward()
    true = gradient_of(model)
    for found in launch(4, gradients):
        errors = {name: float((gradient - true).norm() / true.norm()) for name, gradient in found.items()}
        assert errors.pop("bf16") < 0.03
        assert max(errors.values()) < 1e-5, errors
