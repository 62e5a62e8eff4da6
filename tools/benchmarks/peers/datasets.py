"""Hugging Face datasets, with the batched maps that its documentation advises."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from datasets import load_dataset
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, Figures, timed_pass


def stream(data: str, tokenizer: str) -> Figures:
    """Streaming, with a shuffle buffer and one map that tokenizes and packs. The tokenizer uses every core itself."""

    def make() -> Any:
        encode: Any = AutoTokenizer.from_pretrained(tokenizer)
        end = [] if encode.eos_token_id is None else [encode.eos_token_id]

        def pack(texts: list[str]) -> dict[str, Any]:
            documents = encode(texts, return_attention_mask=False, return_token_type_ids=False)["input_ids"]
            ids = np.fromiter(chain.from_iterable(document + end for document in documents), np.int64)
            return {"input_ids": list(ids[: len(ids) - len(ids) % SEQ_LEN].reshape(-1, SEQ_LEN))}

        records = load_dataset("json", data_files=f"{data}/*.jsonl.zst", split="train", streaming=True)
        records = records.select_columns("text").shuffle(seed=0)
        rows = records.map(pack, batched=True, input_columns="text", remove_columns="text")
        return DataLoader(rows, batch_size=BATCH_SIZE)

    return timed_pass(make)


def map_chats(data: str, tokenizer: str) -> Figures:
    """Only the map is timed: not the conversion to Arrow before it, nor any masking, packing or batching after it."""

    def make() -> Iterator[Any]:
        template: Any = AutoTokenizer.from_pretrained(tokenizer)
        chats = load_dataset("json", data_files=data, split="train")

        def encode(messages: list[Any]) -> dict[str, Any]:
            return {"input_ids": template.apply_chat_template(messages)["input_ids"]}

        def ids() -> Iterator[Any]:
            options = {"input_columns": "messages", "remove_columns": "messages", "load_from_cache_file": False}
            for chunk in chats.map(encode, batched=True, keep_in_memory=True, **options).data["input_ids"].chunks:
                yield chunk.flatten().to_numpy().reshape(1, -1)

        return ids()

    return timed_pass(make)
