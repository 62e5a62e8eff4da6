"""What a training loop would feel of the loader, with small torch calls in place of a GPU's launches."""

import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import Any

import torch

from tokenloom import graphs
from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.tools.benchmarks.costs import watching
from tokenloom.tools.benchmarks.measure import BATCH_SIZE, INLINE, SEQ_LEN, Figures, children_paused
from tokenloom.tools.benchmarks.ours import started

_TURN = 4


def training_loop(
    data: str, tokenizer: str, steps: int = 400, step_seconds: float = 0.05, graph: str = "pretrain", **options: Any
) -> Figures:
    """Steps with and without the loader take short turns, so that the machine's drift falls on both."""
    make = partial(getattr(graphs, graph), data, tokenizer=tokenizer, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options)
    state = _before_a_refill(make(**INLINE), steps // 4)
    fed, waits, alone = list[float](), list[float](), list[float]()
    with started(make()) as loader:
        calls = _calls_in(step_seconds)
        loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        _timed([None], calls)  # The first batch's own step.
        for _ in range(steps // _TURN):
            seconds, waited = _timed((next(batches) for _ in range(_TURN)), calls)
            fed, waits = fed + seconds, waits + waited
            with children_paused():  # Otherwise the worker would gain this time, and slow these steps too.
                alone += _timed(repeat(None, _TURN), calls)[0]
    return {
        "step_seconds": fmean(alone),
        "mean_step_ratio": fmean(fed) / fmean(alone),
        "longest_step_ratio": max(fed) / max(alone),
        "longest_wait": max(waits),
    }


def _before_a_refill(loader: graphs.Loader, steps: int) -> dict[str, str]:
    """The state from so many steps before the first lane fills its window again."""
    with loader:
        batches = iter(loader)
        next(batches)
        states = deque([loader.state_dict()], steps + 1)
        with watching(Shuffle, "cut", lambda *_: 1) as refills:
            for _batch in batches:
                states.append(loader.state_dict())
                if refills:
                    break
    return states[0]


def _calls_in(seconds: float) -> int:
    return max(1, round(1000 * seconds / min(_timed(repeat(None, 20), 1000)[0])))


def _timed(batches: Iterable[Any], calls: int) -> tuple[list[float], list[float]]:
    """Each step's seconds, and those of them that it waited for its batch."""
    values, steps, waits = torch.ones(16), [], []
    begun = time.perf_counter()
    for _batch in batches:
        waits.append(time.perf_counter() - begun)
        for _ in range(calls):
            values = values * 1.0
        # glibc puts off the work of small frees until a larger allocation, which would otherwise be the loader's.
        bytearray(8192)
        steps.append(time.perf_counter() - begun)
        begun += steps[-1]
    return steps, waits
