from functools import partial
from itertools import islice

import pytest
import torch
from helpers import check_resume, take, unique_documents, write_jsonl
from tiny_processors import chats, kind_of, model, processor, write_chats

from tokenloom import graphs
from tokenloom.schemas import OptionError
from tokenloom.schemas.plain import plain

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def make(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", unique_documents(2000, longest=200))
    return lambda **options: graphs.pretrain(path, seq_len=512, batch_size=8, cu_seqlens=True, **options)


@needs_gpu
@pytest.mark.parametrize("prefetch", [0, 1, 8])
@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_equal_the_cpus_while_the_compute_stream_is_busy(make, prefetch, own_stream):
    keys, copies = ["input_ids", "labels", "position_ids", "cu_seq_lens_q"], []
    work = torch.ones(4096, 4096, device="cuda")
    with (
        make(device="cuda", prefetch=prefetch) as loader,
        torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
    ):
        for batch in islice(loader, 40):
            # The copies wait behind this work while the batch is freed, so memory reused early would show.
            for _ in range(4):
                work @ work
            assert all(batch[key].is_cuda for key in keys)
            copies.append({key: batch[key].clone() for key in keys})
    torch.cuda.synchronize()
    for copy, expected in zip(copies, take(make(), 40), strict=True):
        assert all(copy[key].tolist() == expected[key] for key in keys)


@needs_gpu
def test_the_state_is_that_of_the_last_batch_handed_out(make):
    check_resume(lambda: make(device="cuda"), 5)


@needs_gpu
def test_asking_for_a_gpu_past_the_last(make):
    with pytest.raises(OptionError, match="torch sees only"):
        make(device=torch.cuda.device_count())


@needs_gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "qwen2_audio"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_chats_with_items(family, dtype, tmp_path):
    data, stock = write_chats(tmp_path, kind_of(family), chats(kind_of(family))), model(family).to("cuda", dtype)
    make = partial(graphs.sft, data, processor=processor(family), seq_len=200, batch_size=2, packing="best_fit")
    with make(device="cuda") as loader, torch.autocast("cuda", torch.bfloat16, dtype != torch.float32):
        assert "isolation" in loader.check(stock, loss=False)
        batches = list(loader)
        assert all(stock(**batch).loss.isfinite() for batch in batches)
    assert list(map(plain, batches)) == take(make())


@needs_gpu
@pytest.mark.parametrize("device", [None, "cuda"])
def test_grpo_brings_the_images_to_the_model(device, tmp_path):
    from trl import GRPOConfig

    from tokenloom.graphs.trainers.trl import LoaderGRPOTrainer

    data, stock = write_chats(tmp_path, "image", chats("image", (1, 2))), model("smolvlm")
    loader = graphs.prompts(data, processor=processor("smolvlm"), seq_len=200, batch_size=2, device=device)
    args = GRPOConfig(tmp_path, num_generations=4, max_completion_length=4, max_steps=1, learning_rate=0.01)
    trainer = LoaderGRPOTrainer(stock, lambda completion_ids, **_: list(map(sum, completion_ids)), args, loader)
    before = next(stock.model.vision_model.parameters()).clone()
    trainer.train()
    assert not torch.equal(before, next(stock.model.vision_model.parameters()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu(make):
    with pytest.raises(OptionError, match="torch sees no GPU"):
        make(device="cuda")
