"""Packed and padded rows through transformers' own dispatch of flash attention. Without a GPU the kernels are ours."""

from functools import partial
from itertools import islice

import pytest
import torch
from flash_kernels import use_kernels
from helpers import VECTORS, take, tokenizer
from tiny_models import tiny

from tokenloom import graphs, nodes
from tokenloom.schemas import Batch, OptionError, SchemaError

OPTIONS = {"tokenizer": tokenizer(), "seq_len": 128, "batch_size": 3}
texts = partial(graphs.pretrain, VECTORS / "data" / "documents.jsonl", **OPTIONS)
chats = partial(graphs.sft, VECTORS / "data" / "chats.json", **OPTIONS)


@pytest.fixture
def model(monkeypatch):
    use_kernels(monkeypatch)

    def make(family="llama", flashing=True):
        made = tiny(family, initializer_range=0.3).eval()
        if flashing:
            made.config._attn_implementation_internal = "flash_attention_2"
        return made

    return make


@pytest.mark.parametrize("make", [texts, partial(texts, packing="best_fit"), partial(chats, packing="best_fit")])
@torch.no_grad()
def test_each_packed_document_has_the_logits_that_it_has_alone(model, make):
    flashing, plain = model(), model(flashing=False)
    with make() as loader:
        assert "isolation" in loader.check(flashing)
        batch = next(iter(loader))
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    assert len(starts) > len(batch["input_ids"]) > 1
    alone = [plain(ids[None]).logits[0] for ids in batch["input_ids"].flatten().tensor_split(starts[1:])]
    assert torch.allclose(flashing(**batch).logits.flatten(0, 1), torch.cat(alone), atol=1e-4)


def test_without_the_keys_the_check_finds_the_leak(model):
    with pytest.raises(OptionError, match=r"see each other.*Pass cu_seqlens=True,"):
        texts(cu_seqlens=False).check(model())


def test_the_keys_come_in_few_sizes_unless_they_are_asked_for():
    for rounded, exact in zip(take(texts(), 20), take(texts(cu_seqlens=True), 20), strict=True):
        offsets = exact["cu_seq_lens_q"]
        assert rounded["cu_seq_lens_q"] == offsets + [3 * 128] * (-len(offsets) % 16)
        assert rounded["max_length_q"] == min(size for size in (8, 16, 32, 64, 128) if size >= exact["max_length_q"])
    for loader in (texts(isolate=False), texts(cu_seqlens=False), chats()):
        assert not [name for name in take(loader, 1)[0] if name.endswith(("_q", "_k"))]


class Crop(nodes.Map):
    takes = gives = Batch

    def apply(self, item):
        return Batch.of(item | {name: item[name][:, :8] for name in ("input_ids", "labels", "position_ids")}, item.info)


def test_a_step_that_outdates_the_offsets_is_refused():
    with pytest.raises(SchemaError, match=r"ends at 384, but input_ids has 24.*cu_seqlens=False"):
        take(texts(steps=[Crop.step()]), 1)
    assert len(take(texts(steps=[Crop.step()], cu_seqlens=False), 1)[0]["labels"][0]) == 8


@pytest.mark.parametrize("flashing", [False, True])
@pytest.mark.parametrize("make", [chats, partial(graphs.dpo, VECTORS / "data" / "pairs.json", **OPTIONS)])
@torch.no_grad()
def test_padding_on_the_left_changes_no_logit(model, make, flashing):
    learned = model("gpt2", flashing)
    for left, right in islice(zip(make(padding_side="left"), make(), strict=True), 2):
        assert not left["attention_mask"].all()
        found, true = (learned(**batch).logits[batch["attention_mask"].bool()] for batch in (left, right))
        assert torch.allclose(found, true, atol=1e-4)
