"""tokenloom's timed passes. Options that aren't named here have their defaults, so shuffle and validation are on."""

import json
import os
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from tokenloom import graphs
from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, Figures, timed_pass, without_padding

pretrain = partial(graphs.pretrain, seq_len=SEQ_LEN, batch_size=BATCH_SIZE)


def import_tokenizers() -> None:
    """A graph imports them when it first needs one, but imports are no part of a start-up."""
    import_module("transformers.models.auto.tokenization_auto")
    import_module("awkward")  # gigatoken's first call does.


def started(loader: graphs.Loader) -> graphs.Loader:
    """Once the workers' server has made its imports and loaded the tokenizer, as it does while a model loads."""
    if repr(loader).startswith("Worker"):
        next(iter(graphs.pretrain([{"input_ids": [1, 2]}], seq_len=2, batch_size=1, repeat=False, prefetch=1)))
    return loader


def steps_in(tokens: str) -> int:
    return os.path.getsize(tokens) // (2 * BATCH_SIZE * SEQ_LEN)


def one_pass(data: str, graph: str = "pretrain", on_engine: str | None = None, **options: Any) -> Figures:
    """`on_engine` is the engine that the row is about: a figure from the other would be mislabelled."""
    made: list[graphs.Loader] = []
    if "tokenizer" in options:
        import_tokenizers()

    def make() -> graphs.Loader:
        sizes = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "repeat": False}
        made.append(getattr(graphs, graph)(data, **sizes | options))
        return started(made[0])

    figures, stats = timed_pass(make), made[0].stats()
    if on_engine not in (None, stats.get("engine")):
        raise ValueError(f"This job is for the {on_engine} engine, but {stats['engine_reason']}.")
    tokens = without_padding(figures, stats)
    return figures | {"tokens": tokens, "fill": tokens / figures["tokens"]}


def endless(data: str, tokenizer: str, tokens: str, passes: int = 1, state: str | None = None) -> Figures:
    """The default loader, with its lanes, for so many times the batches that `tokens` holds. 0 means one batch."""
    import_tokenizers()

    def make() -> Any:
        loader = started(pretrain(data, tokenizer=tokenizer))
        if state:
            loader.load_state_dict(json.loads(Path(state).read_text()))
        return islice(loader, passes * steps_in(tokens) or 1)

    return timed_pass(make)
