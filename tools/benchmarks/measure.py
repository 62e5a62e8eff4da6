"""The one stopwatch, for tokenloom and its peers alike. It needs only the standard library."""

import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SEQ_LEN, BATCH_SIZE = 2048, 8
INLINE: dict[str, Any] = {"prefetch": 0, "workers": 0}
"""Then nothing runs ahead, and all the work that is counted belongs to the batches that were taken."""

Figures = dict[str, float]


def _of_process(process: int, name: str) -> str:
    """Empty once it has ended, and on other systems than Linux."""
    try:
        return Path(f"/proc/{process}/{name}").read_text()
    except OSError:
        return ""


def _below(process: int) -> list[int]:
    children = list(map(int, _of_process(process, f"task/{process}/children").split()))
    return [one for child in children for one in (child, *_below(child))]


@contextmanager
def children_paused() -> Iterator[None]:
    def send(number: int) -> None:
        for one in _below(os.getpid()):
            with suppress(ProcessLookupError):
                os.kill(one, number)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)


def _mib(process: int, name: str, key: str) -> float:
    return sum(map(int, re.findall(rf"^{key}:\s*(\d+) kB", _of_process(process, name), re.MULTILINE))) / 1024


def cpu_seconds() -> float:
    """Of this process and of all below it, whether they still run or not."""
    import resource  # Only Unix has it, and every command imports this module.

    while True:
        below = _below(os.getpid())
        ticks = [tick for one in below for tick in _of_process(one, "stat").rpartition(")")[2].split()[11:15]]
        usages = list(map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
        if below == _below(os.getpid()):  # Otherwise one's time may just have passed to its parent.
            return sum(one.ru_utime + one.ru_stime for one in usages) + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def peak_mib() -> float:
    """Of this process, and of the largest that runs below it. A worker's includes what it shares with its server."""
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return peak + max((_mib(one, "status", "VmHWM") for one in _below(os.getpid())), default=0)


def held_mib() -> float:
    """By this process and all below it now, with each shared page counted once. It takes milliseconds."""
    return sum(_mib(one, "smaps_rollup", "Pss") for one in (os.getpid(), *_below(os.getpid())))


def timed_pass(make: Callable[[], Iterable[Any]]) -> Figures:
    """Times `make`, which is the start-up, and apart from that a pass over its batches.

    The pass includes the wait for the first batch: a loader that fills a window does much of its work there.
    """
    begun = time.perf_counter()
    batches = make()
    started, cpu, own = time.perf_counter(), cpu_seconds(), time.process_time()
    rows, tokens, first, peaks = 0, 0, math.nan, []
    for step, batch in enumerate(batches):
        if not step:
            first = time.perf_counter() - started
        if step % 256 == 0:
            peaks.append(peak_mib())
        ids = batch.get("input_ids", batch.get("input_tokens")) if isinstance(batch, Mapping) else batch
        rows, tokens = rows + len(ids), tokens + math.prod(ids.shape)
    if not rows:
        raise ValueError("The pass gave no batch: the data is too small.")
    return {
        "rows": rows,
        "tokens": tokens,
        "wall_seconds": time.perf_counter() - started,
        "cpu_seconds": cpu_seconds() - cpu,
        "own_cpu_seconds": time.process_time() - own,
        "startup_seconds": started - begun,
        "first_batch_seconds": first,
        "peak_mib": max(peak_mib(), *peaks),
        "halfway_mib": peaks[len(peaks) // 2],
    }


def without_padding(figures: Figures, stats: Mapping[str, Any], share: float = 1) -> int:
    """A loader's tokens in a pass, if its rank keeps that share of its lanes' rows. A packer may still hold some."""
    return round(min(figures["tokens"], share * sum(source["tokens"] for source in stats["sources"].values())))


def per_cpu_second(figures: Figures) -> float:
    return figures["tokens"] / figures["cpu_seconds"]


def per_second(figures: Figures) -> float:
    return figures["tokens"] / figures["wall_seconds"]
