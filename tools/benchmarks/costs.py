"""tokenloom's costs other than speed: what validation takes, what one rank of many holds, what a resume reads."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tokenloom.nodes.core.node import Node
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.tokenize import Tokenize
from tokenloom.tools.benchmarks.measure import INLINE, Figures, cpu_seconds, held_mib, timed_pass
from tokenloom.tools.benchmarks.ours import import_tokenizers, pretrain, started, steps_in


@contextmanager
def watching(owner: type, method: str, measure: Any) -> Iterator[list[float]]:
    """Collects `measure(result, seconds)` for each call of a method."""
    original, seen = getattr(owner, method), []

    def watched(*arguments: Any) -> Any:
        begun = time.perf_counter()
        result = original(*arguments)
        seen.append(measure(result, time.perf_counter() - begun))
        return result

    with patch.object(owner, method, watched):
        yield seen
    if not seen:
        raise RuntimeError(f"{owner.__name__}.{method} was never called, so this job no longer measures anything.")


def validation(data: str, tokenizer: str) -> Figures:
    """Times the checks themselves: the difference between passes with and without them is lost in noise."""
    with (
        watching(Node, "checked", lambda _, seconds: seconds) as items,
        watching(Tokenize, "_contents", lambda _, seconds: seconds) as records,
    ):
        figures = timed_pass(lambda: pretrain(data, tokenizer=tokenizer, repeat=False, **INLINE))
    return {"share": sum(items + records) / figures["wall_seconds"]}


def first_batch(data: str, tokenizer: str) -> Figures:
    """CPU time from making the loader, less its tokenizer, to the first batch."""
    encoder = started(pretrain([{"text": "a"}], tokenizer=tokenizer, prefetch=1)).encoder
    before = cpu_seconds()
    with pretrain(data, tokenizer=encoder) as loader:
        next(iter(loader))
        return {"first_batch_cpu_seconds": cpu_seconds() - before}


def memory_held(data: str, tokenizer: str, steps: int, **options: Any) -> Figures:
    """The most that all the processes hold together. It pauses before each look, so that the worker is fully ahead."""
    held = []
    with pretrain(data, tokenizer=tokenizer, **options) as loader:
        for step, _ in enumerate(islice(loader, steps)):
            if step % 256 == 0:
                time.sleep(0.1)
                held.append(held_mib())
    return {"held_mib": max(held)}


def one_rank(data: str, tokenizer: str, steps: int, **place: Any) -> Figures:
    """Each folder of `data` is a source of a weighted mix."""
    import_tokenizers()
    folders = enumerate(sorted(Path(data).iterdir()), 1)
    mix = {folder.name: {"data": str(folder), "weight": weight} for weight, folder in folders}
    extra = {"open_files": 0, "state_bytes": 0}

    def batches(loader: Any) -> Iterator[Any]:
        before = len(os.listdir("/proc/self/fd"))
        for batch in islice(loader, steps):
            yield batch
            extra["open_files"] = max(extra["open_files"], len(os.listdir("/proc/self/fd")) - before)
        extra["state_bytes"] = len(json.dumps(loader.state_dict()))

    with watching(Encoder, "encode", lambda encoded, _: len(encoded[0])) as tokenized:
        figures = timed_pass(lambda: batches(pretrain(mix, tokenizer=tokenizer, **place, **INLINE)))
    return figures | extra | {"repeated_work": sum(tokenized) / figures["tokens"]}


def resume_reads(data: str, tokenizer: str, tokens: str) -> Figures:
    """The bytes read from loading a state to the first batch.

    The window is about a 300th of the corpus, so that 1% lies well past the first one, as it does in a real run.
    """
    window = os.path.getsize(tokens) // 256
    make = partial(pretrain, data, tokenizer=Encoder(tokenizer), repeat=False, shuffle_window=window, **INLINE)
    read = {}
    with make() as loader:
        for percent in (1, 50, 99):
            loader.skip(steps_in(tokens) * percent // 100 - loader.stats()["step"])
            with make() as resumed:
                before = _bytes_read()
                resumed.load_state_dict(loader.state_dict())
                next(iter(resumed))
                read[f"bytes_at_{percent}"] = _bytes_read() - before
    return read


def _bytes_read() -> float:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])
