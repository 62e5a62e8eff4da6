"""Chats about photographs, through tokenloom and through TRL's collator, with the same processor."""

import json
import os
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from tokenloom import graphs
from tokenloom.tools.benchmarks.inputs import files_of, texts_of
from tokenloom.tools.benchmarks.measure import BATCH_SIZE, Figures, timed_pass, without_padding
from tokenloom.tools.benchmarks.ours import import_tokenizers, started

_SEQ_LEN = 4096
_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def qwen(out: str, tokenizer: str) -> None:
    """Qwen2.5-VL's processor, with at most 1,280 tokens for an image, around that tokenizer."""
    import transformers as hf

    words: Any = hf.AutoTokenizer.from_pretrained(tokenizer, eos_token="<|im_end|>", pad_token="<|im_start|>")
    words.add_tokens(_SPECIAL, special_tokens=True)
    pixels = hf.Qwen2VLImageProcessor(size={"shortest_edge": 4 * 28**2, "longest_edge": 1280 * 28**2})
    hf.Qwen2_5_VLProcessor(pixels, words, hf.Qwen2VLVideoProcessor(), chat_template=_TEMPLATE).save_pretrained(out)


def chats(out: str, corpus: str, photos: str, every: int = 1) -> None:
    """Each has one photograph, a question of 100 characters, and an answer of 100 to 700."""
    paths = sorted(one for one in Path(photos).rglob("*") if one.suffix.lower() in (".jpg", ".jpeg"))[::every]
    texts = cycle(text for text in texts_of(files_of(corpus)[0]) if len(text) > 800)
    Path(out).mkdir()
    with open(f"{out}/chats.jsonl", "w") as stream:
        for number, (path, text) in enumerate(zip(paths, texts, strict=False)):
            turns = {"user": text[:100], "assistant": text[100 : 200 + number % 7 * 100]}
            messages = [{"role": role, "content": words} for role, words in turns.items()]
            stream.write(json.dumps({"messages": messages, "images": [os.fspath(path)]}) + "\n")


def _records(data: str) -> list[Any]:
    return list(map(json.loads, Path(data).read_text().splitlines()))


def ours(data: str, processor: str, **options: Any) -> Figures:
    import_tokenizers()
    sizes: dict[str, Any] = {"seq_len": _SEQ_LEN, "batch_size": 1 if "packing" in options else BATCH_SIZE}
    loader = graphs.sft(data, processor=processor, overlong="error", **sizes | options)
    if repr(started(loader)).startswith("Worker"):  # Its server has then made the processor's imports too.
        with graphs.sft(_records(data)[:1], processor=processor, **sizes) as first:
            next(iter(first))
    figures = timed_pass(lambda: loader)
    tokens = without_padding(figures, loader.stats())
    return figures | {"tokens": tokens, "fill": tokens / figures["tokens"], "images": len(_records(data))}


def trl(data: str, processor: str, workers: int = 0) -> Figures:
    """On a list of records, since a Dataset would add to its time."""
    from PIL import Image
    from transformers import AutoProcessor
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    theirs, tokens = DataCollatorForVisionLanguageModeling(AutoProcessor.from_pretrained(processor)), list[int]()
    records: Any = _records(data)

    def collate(own: list[Any]) -> Any:
        return dict(theirs([record | {"images": list(map(Image.open, record["images"]))} for record in own]))

    def batches() -> Iterator[Any]:
        for batch in DataLoader(records, BATCH_SIZE, collate_fn=collate, num_workers=workers):
            tokens.append(int(batch["attention_mask"].sum()))
            yield batch

    collate(records[:1])  # For its first call's imports.
    return timed_pass(batches) | {"tokens": sum(tokens), "images": len(records)}
