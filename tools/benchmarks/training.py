"""A Llama's step time when the loader feeds it, and when its batches are already on the device."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tokenloom.tools.benchmarks.measure import Figures
from tokenloom.tools.benchmarks.ours import pretrain

LLAMA_125M = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}


def step_time(
    data: str, tokenizer: str, device: str = "cuda", sizes: dict[str, int] = LLAMA_125M, steps: int = 100, **more: Any
) -> Figures:
    """Both feeds give the same batches. The first tenth of the steps warms up, and is not timed."""
    loader, warm_up = pretrain(data, tokenizer=tokenizer, device=device, **more), 1 + steps // 10
    assert loader.encoder
    config = LlamaConfig.from_dict(sizes | {"vocab_size": loader.encoder.vocab_size, "tie_word_embeddings": True})
    model: torch.nn.Module = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4, fused=True)

    def train(batches: Iterator[Any], count: int) -> float:
        started = time.perf_counter()
        for batch in islice(batches, count):
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for the device, once, so that the host may run ahead as it does in training.
        return (time.perf_counter() - started) / count

    def timed(batches: Iterator[Any]) -> float:
        train(batches, warm_up)
        return train(batches, steps)

    with loader:
        fed = timed(iter(loader))
    with pretrain(data, tokenizer=tokenizer, device=device, **more) as again:
        resident = list(islice(again, warm_up + steps))
    return {"fed_step_seconds": fed, "resident_step_seconds": timed(iter(resident))}
