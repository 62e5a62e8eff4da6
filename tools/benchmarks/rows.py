"""What is compared, and the target for each comparison."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tokenloom.tools.benchmarks.jobs import JOBS, WORKER_COUNTS
from tokenloom.tools.benchmarks.measure import Figures, per_cpu_second, per_second


class Row(NamedTuple):
    group: str
    """The name by which --only picks it."""
    what: str
    jobs: str
    """Their names, with spaces between."""
    value: Callable[..., float]
    """Of the jobs' median figures, in that order."""
    form: str = "{:.2f}×"
    least: float = -math.inf
    most: float = math.inf


def _over_best(rate: Callable[[Figures], float]) -> Callable[..., float]:
    return lambda ours, *others: rate(ours) / max(map(rate, others))


def _figure(name: str) -> Callable[..., float]:
    """Its largest value among the jobs."""
    return lambda *jobs: max(figures[name] for figures in jobs)


def _ratio(name: str, other: str) -> Callable[..., float]:
    """The first job's `name` over the last job's `other`."""
    return lambda *jobs: jobs[0][name] / jobs[-1][other]


def _wait_beyond(ours: Figures, window: Figures) -> float:
    return ours["startup_seconds"] + ours["first_batch_seconds"] - window["wall_seconds"]


_CPU, _WALL = _over_best(per_cpu_second), _over_best(per_second)
_ROWS_PER_SECOND = _over_best(lambda figures: figures["rows"] / figures["wall_seconds"])
_READS = _ratio("bytes_at_99", "bytes_at_1")
_STEP = _ratio("fed_step_seconds", "resident_step_seconds")
_RANKS = " ".join(name for name in JOBS if name.startswith("rank_"))
_SECONDS, _SHARE, _MIB = "{:.2f} s", "{:.1%}", "{:,.0f} MiB"

# fmt: off
ROWS = [
    Row("raw", "Raw .jsonl.zst, against datasets streaming", "raw datasets", _CPU, least=40),
    Row("raw", "Raw .jsonl.zst, against mosaicml-streaming on ready tokens", "raw mosaic", _CPU, least=2),
    Row("raw", "Raw .jsonl.zst, against a bare loop", "raw bare", _CPU, least=0.8),
    Row("raw", "The same with tokenloom on one core, as the bare loop is", "raw_one_core bare", _CPU),
    Row("raw", "The endless default with 8 lanes, against one pass", "endless raw", _CPU),
    Row("tokens", "Token files, against the faster of litdata and grain", "ready litdata litdata_workers grain", _CPU,
        least=2),
    Row("tokens", "The same without threads", "ready_inline litdata grain", _CPU),
    Row("refused", "A tokenizer that the fast engine refuses, against datasets", "refused datasets_refused", _CPU,
        least=1),
    Row("cores", "Two cores against one, per wall second", "raw raw_one_core", _WALL, least=1.6),
    Row("validation", "Schema validation, share of the time", "validation", _figure("share"), _SHARE, most=0.03),
    Row("start", "Start-up and first batch, beyond reading a window", "fresh window", _wait_beyond, _SECONDS, most=2),
    Row("start", "The same after a resume", "resumed window", _wait_beyond, _SECONDS, most=2),
    Row("tenfold", "Ten times the corpus in new words: time per token, against once", "onefold tenfold", _CPU,
        most=1.1),
    Row("tenfold", "Its peak memory, against that after half of it", "tenfold", _ratio("peak_mib", "halfway_mib"),
        most=1.1),
    Row("tenfold", "Its peak memory, as one pass or with the endless default", "tenfold tenfold_endless",
        _figure("peak_mib"), _MIB, most=2e9 / 2**20),
    Row("tenfold", "The endless default against one pass, on ten times the corpus", "tenfold_endless tenfold", _CPU),
    Row("ranks", "Start-up of the slowest sample rank", _RANKS, _figure("startup_seconds"), _SECONDS),
    Row("resume", "Bytes read by a resume at 99%, against at 1%: .jsonl", "reads_plain", _READS, most=1),
    Row("resume", "The same for .jsonl.zst, which cannot seek", "reads_zstd", _READS),
    Row("context", "context on MDS, rows per wall second against mosaicml-streaming",
        "context mosaic_context mosaic_workers", _ROWS_PER_SECOND, least=3),
    Row("context", "The same with neither threads nor workers", "context_inline mosaic_context", _ROWS_PER_SECOND),
    Row("focused", "focused with doc_aware_k4, against pretrain", "focused raw", _CPU, least=0.6),
    Row("sft", "sft, against datasets.map over apply_chat_template", "sft datasets_chats", _CPU, least=5),
    Row("sft", "The same on the reference engine", "sft_reference datasets_chats", _CPU, least=1),
    Row("sft", "How full its best-fit rows are", "sft", _figure("fill"), _SHARE, least=0.99),
    Row("gpu", "A 125M Llama's step from raw files, against batches on the GPU", "llama", _STEP, "{:.3f}×", most=1.02),
    *(
        Row("gpu", f"{count} workers against one, per wall second", f"workers_{count} workers_1", _WALL)
        for count in WORKER_COUNTS[1:]
    ),
]
# fmt: on
GROUPS = list(dict.fromkeys(row.group for row in ROWS))
