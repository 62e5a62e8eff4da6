"""Mixes of very different sources, at many lanes. Every input is made of the corpus, and so follows its size."""

import os
import random
import time
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import zstandard

from tokenloom.nodes.io.read.decompress import Decompress
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.tools.benchmarks.costs import watching
from tokenloom.tools.benchmarks.inputs import decompressed, files_of, texts_of
from tokenloom.tools.benchmarks.measure import BATCH_SIZE, INLINE, SEQ_LEN, Figures, peak_mib
from tokenloom.tools.benchmarks.ours import pretrain, steps_in

_SMALL_ID = 1 << 16
"""The small source's ids start above any in a token file."""
_MOST_SECONDS = 20


def times_seen(tokens: str, records: int, weight: float | None, lanes: int) -> Figures:
    """For each token of a small source beside the token file, after a third of that file's tokens."""
    small = np.arange(records * 200).reshape(records, -1) + _SMALL_ID
    mix = {
        "large": {"data": tokens, "token_dtype": "uint16", "weight": weight and 1 - weight},
        "small": {"data": [{"input_ids": ids} for ids in small], "weight": weight, "max_epochs": 1e6},
    }
    seen = np.zeros(small.size, np.int64)
    with pretrain(mix, lanes=lanes) as loader:
        for batch in islice(loader, steps_in(tokens) // 3 + 1):
            ids = batch["input_ids"].numpy()
            seen += np.bincount(ids[ids >= _SMALL_ID] - _SMALL_ID, minlength=small.size)
    error = abs(loader.stats()["sources"]["small"]["epochs"] - seen.mean())
    return {"most": int(seen.max()), "range": int(np.ptp(seen)), "epochs_error": float(error)}


def tiny_source(corpus: str, tokenizer: str, tokens: str, weight: float) -> Figures:
    """It has the first 80 characters of 20 records. The run ends with the corpus's first epoch or before."""
    with TemporaryDirectory() as folder:
        tiny = Path(folder, "tiny.jsonl")
        tiny.write_bytes(_tiny(corpus))
        mix = {"large": {"data": corpus, "weight": 1 - weight}, "tiny": {"data": tiny, "weight": weight}}
        with pretrain(mix, tokenizer=tokenizer, max_epochs=1e9, **INLINE) as loader:
            started = time.process_time()
            steps = sum(1 for _ in islice(loader, steps_in(tokens)))
            return {"tokens": steps * BATCH_SIZE * SEQ_LEN, "cpu_seconds": time.process_time() - started}


def among_ranks(
    large: str, corpus: str, tokenizer: str, world_size: int, sizes: list[int], steps: int, suffix: str = ""
) -> Figures:
    """A step of one rank with one lane, once the small sources have been read. Each of those has a weight of 0.1.

    `sizes` are their stored bytes, or 0 for the first 80 characters of 20 records.
    """
    with TemporaryDirectory() as folder:
        mix: dict[str, Any] = {"large": {"data": large, "weight": 1 - 0.1 * len(sizes)}}
        for size in sizes:
            path = Path(folder, f"{size}.jsonl{suffix}")
            path.write_bytes(_start_of(corpus, size, suffix) if size else _tiny(corpus))
            mix[str(size)] = {"data": path, "weight": 0.1}
        place: dict[str, Any] = {"lanes": world_size, "world_size": world_size, "rank": 1}
        with pretrain(mix, tokenizer=tokenizer, max_epochs=1e12, **place, **INLINE) as loader:
            batches = iter(loader)
            while any(loader.stats()["sources"].get(str(size), {"epochs": 0})["epochs"] < 1.2 for size in sizes):
                next(batches)
            made, started = 0, time.process_time()
            while made < steps and time.process_time() < started + _MOST_SECONDS:
                made += bool(next(batches))
            return {"step_seconds": (time.process_time() - started) / made}


def _tiny(corpus: str) -> bytes:
    return _lines({"text": text[:80]} for text in texts_of(files_of(corpus)[0])[:20])


def _start_of(corpus: str, size: int, suffix: str) -> bytes:
    """So many stored bytes of the corpus, or twice the corpus if that is less."""
    stored, content = zstandard.compress if suffix else bytes, b""
    for file in files_of(corpus) * 2:
        content += decompressed(file)
        if (whole := len(stored(content))) >= size:
            break
    return bytes(stored(content[: content.rindex(b"\n", 0, size * len(content) // whole) + 1]))


def hundred_sources(out: str, corpus: str, suffix: str, files: int = 100) -> None:
    """Hard links to one file, of 30 MB as it is stored."""
    Path(f"{out}.first").write_bytes(_start_of(corpus, 30_000_000, suffix))
    for number in range(files):
        Path(out, str(number)).mkdir(parents=True)
        os.link(f"{out}.first", Path(out, str(number), f"0.jsonl{suffix}"))


def memory(data: str, tokenizer: str, steps: int, weight: float | None = 1, **options: Any) -> Figures:
    """Each folder of `data` is a source. What the process held with its tokenizer does not count."""
    encoder = Encoder(tokenizer)
    encoder.encode(["A first call loads the engine."])
    before = peak_mib()
    mix = {folder.name: {"data": str(folder), "weight": weight} for folder in sorted(Path(data).iterdir())}
    with pretrain(mix, tokenizer=encoder, **options, **INLINE) as loader:
        neighbours = Counter(
            (one.file == other.file and abs(one.position - other.position) <= 64)
            for batch in islice(loader, steps)
            for row in batch.info.origins
            for one, other in pairwise(row)
        )
        added = peak_mib() - before
        planned = loader.plan()["memory_bytes"] / 2**20
    return {"added_mib": added, "planned_mib": planned, "neighbours": neighbours[True] / max(1, neighbours.total())}


def shared_files(corpus: str, tokenizer: str) -> Figures:
    """One rank of 512, on four files that each hold the corpus twelve times, until its first batch."""
    with TemporaryDirectory() as folder:
        Path(folder, "0.jsonl.zst").write_bytes(b"".join(file.read_bytes() for file in files_of(corpus)) * 12)
        for number in range(1, 4):
            os.link(Path(folder, "0.jsonl.zst"), Path(folder, f"{number}.jsonl.zst"))
        loader = pretrain(folder, tokenizer=tokenizer, lanes=512, rank=0, world_size=512, **INLINE)
        planned = loader.plan()["sources"]["data"]["decompressed_per_byte"]
        with (
            watching(Decompress, "next", lambda chunk, _: len(chunk.data)) as made,
            watching(Interleave, "next", lambda block, _: sum(block.sizes)) as used,
        ):
            next(iter(loader))
    return {"per_byte": sum(made) / sum(used), "planned": planned}


def drift(corpus: str, tokenizer: str) -> Figures:
    """Eight files of about one size. Four hold half the corpus each, and four half as much, with noise beside it."""
    texts, chance = [text for file in files_of(corpus) for text in texts_of(file)][::2], random.Random(0)
    dense = zstandard.compress(_lines({"text": text} for text in texts))
    noise = len(dense) // len(texts)
    thin = zstandard.compress(_lines({"text": text, "id": chance.randbytes(noise).hex()} for text in texts[::2]))
    with TemporaryDirectory() as folder:
        for number in range(8):
            Path(folder, f"{number}.jsonl.zst").write_bytes(thin if number % 2 else dense)
        with pretrain(folder, tokenizer=tokenizer) as loader:
            plan = loader.plan()
            seen = {origin for batch in islice(loader, plan["steps"]) for row in batch.info.origins for origin in row}
    unseen = 1 - len(seen) / (4 * (len(texts) + len(texts[::2])))
    return {"unseen": unseen, "planned": plan["sources"]["data"]["unseen_after_an_epoch"]}


def plan_error(corpus: str, tokenizer: str, tokens: str) -> Figures:
    loader, started = pretrain(corpus, tokenizer=tokenizer), time.process_time()
    estimate = loader.plan()["sources"]["data"]["tokens"]
    return {"error": abs(estimate / (os.path.getsize(tokens) / 2) - 1), "seconds": time.process_time() - started}


def _lines(records: Any) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)
