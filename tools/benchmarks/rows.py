"""What is compared, and the target for each comparison."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tokenloom.tools.benchmarks.jobs import JOBS, LATENCY, SMALL_FILES, WORKER_COUNTS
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


def _to_first_batch(figures: Figures) -> float:
    return figures["startup_seconds"] + figures["first_batch_seconds"]


_CPU, _WALL = _over_best(per_cpu_second), _over_best(per_second)
_ROWS_PER_SECOND = _over_best(lambda figures: figures["rows"] / figures["wall_seconds"])
_IMAGES = _over_best(lambda figures: figures["images"] / figures["cpu_seconds"])
_READS = _ratio("bytes_at_99", "bytes_at_1")
_FIRST = _ratio("first_batch_seconds", "first_batch_seconds")
_STEP = _ratio("fed_step_seconds", "resident_step_seconds")
_AMONG = _ratio("step_seconds", "step_seconds")
_ADDED = _figure("added_mib")
_RANKS = " ".join(name for name in JOBS if name.startswith("rank_"))
_LOOPS = {"loop": "pretrain", "loop_sft": "packed sft", "loop_sft_of_8": "packed sft, as one rank of 8"}
_SECONDS, _SHARE, _MIB = "{:.2f} s", "{:.1%}", "{:,.0f} MiB"

# fmt: off
ROWS = [
    Row("floor", "Raw .jsonl.zst, against the floor", "raw floor", _CPU, least=0.85),
    Row("floor", "The same in its worker", "worker floor", _CPU, least=0.7),
    Row("floor", "That per wall second", "worker floor", _WALL, least=1),
    Row("worker", "The share of the CPU time that stays in the training process", "worker",
        _ratio("own_cpu_seconds", "cpu_seconds"), _SHARE, most=0.15),
    Row("worker", "Memory that the worker adds", "held_worker held_inline",
        lambda worker, inline: worker["held_mib"] - inline["held_mib"], _MIB, most=400),
    Row("worker", "The time that it adds from making the loader to its first batch, with no model to load",
        "worker raw", lambda *jobs: _to_first_batch(jobs[0]) - _to_first_batch(jobs[1]), _SECONDS),
    Row("floor", "The wait for the first batch, against the floor's", "raw floor", _FIRST, most=1.5),
    Row("raw", "Raw .jsonl.zst, against datasets streaming", "raw datasets", _CPU, least=50),
    Row("raw", "Raw .jsonl.zst, against mosaicml-streaming on ready tokens", "raw mosaic", _CPU, least=2),
    Row("zephon", "Raw .jsonl.zst, against Zephon as shipped", "raw zephon", _CPU, least=30),
    Row("zephon", "The same with gigatoken passed in to Zephon", "raw zephon_fast", _CPU, least=2),
    *(
        row
        for job, of in _LOOPS.items()
        for row in (
            Row("loop", f"A training loop's mean step, against that without a loader: {of}", job,
                _figure("mean_step_ratio"), "{:.3f}×", most=1.02),
            Row("loop", "Its longest step, against the longest without", job, _figure("longest_step_ratio")),
            Row("loop", "Its longest wait for a batch", job, _figure("longest_wait"), "{:.4f} s", most=0.002),
        )
    ),
    Row("tokens", "A token file, against its floor", "ready floor_ready", _CPU, least=0.3),
    Row("tokens", "A token file, against the faster of litdata and grain", "ready litdata litdata_workers grain", _CPU,
        least=1),
    Row("files", f"CPU time to the first batch from {SMALL_FILES:,} small files", "small_files",
        _figure("first_batch_cpu_seconds"), _SECONDS, most=5.3),
    Row("remote", f".jsonl.zst over HTTP with {LATENCY * 1e3:.0f} ms of latency, against local, per wall second",
        "remote_corpus local_corpus", _WALL, least=0.8),
    Row("remote", "The same for Parquet", "remote_parquet local_parquet", _WALL, least=0.8),
    Row("remote", "The same for MDS", "remote_mds_texts local_mds_texts", _WALL, least=0.8),
    Row("refused", "A tokenizer that the fast engine refuses, against datasets", "refused datasets_refused", _CPU,
        least=1),
    Row("cores", "In its worker against inline, per wall second", "worker raw", _WALL),
    Row("validation", "Schema validation, share of the time", "validation", _figure("share"), _SHARE, most=0.03),
    Row("start", "The first batch after a resume, against a fresh start's", "resumed fresh", _FIRST),
    Row("tenfold", "Ten times the corpus in new words: time per token, against once", "onefold tenfold", _CPU,
        most=1.1),
    Row("tenfold", "Its peak memory, against that after half of it", "tenfold", _ratio("peak_mib", "halfway_mib"),
        most=1.1),
    Row("tenfold", "Its peak memory", "tenfold", _figure("peak_mib"), _MIB, most=2e9 / 2**20),
    Row("ranks", "Start-up of the slowest sample rank", _RANKS, _figure("startup_seconds"), _SECONDS),
    Row("crowds", "A step of one rank among 512 against among 8, beside a source of 20 records",
        "tiny_among_512 tiny_among_8", _AMONG, most=5),
    Row("crowds", "The same beside sources of 12 and 30 MB, once they have been read", "small_among_512 small_among_8",
        _AMONG, most=5),
    Row("crowds", "The same if those are their sizes as .jsonl.zst", "small_zstd_among_512 small_zstd_among_8", _AMONG,
        most=5),
    Row("lanes", "Most times seen of a 20-record source, a third through a union, at 8 or 512 lanes",
        "union_8 union_512", _figure("most"), "{:.0f}", most=1),
    Row("lanes", "Most less fewest times seen of 333 records at weight 0.1, at 64 lanes", "weighted_64",
        _figure("range"), "{:.0f}", most=1),
    Row("lanes", "The error of their epochs in stats()", "union_8 union_512 weighted_64", _figure("epochs_error"),
        "{:.3f}"),
    Row("lanes", "Time per token with 20 short records at weight 0.5, against without", "tiny_absent tiny_heavy", _CPU,
        most=2),
    Row("lanes", "Memory that 100 sources of 30 MB add on one rank: .jsonl", "hundred", _ADDED, _MIB, most=1536),
    Row("lanes", "The same for .jsonl.zst, weighted or as a union", "hundred_zstd hundred_union", _ADDED, _MIB,
        most=1536),
    Row("lanes", "Memory that one rank of 64 adds, with 512 lanes and 10 sources", "one_of_64", _ADDED, _MIB,
        most=1024),
    Row("lanes", "The same, against plan's estimate", "one_of_64", _ratio("added_mib", "planned_mib")),
    Row("lanes", "Its packed neighbours that are near in their file, against with 8 lanes", "one_of_64 eight_lanes",
        lambda many, few: many["neighbours"] / max(few["neighbours"], 1e-9), most=1.1),
    Row("lanes", "Bytes decompressed per byte used: four large .zst files, 512 lanes", "shared_files",
        _figure("per_byte"), "{:.0f}"),
    Row("lanes", "The same as plan gives it", "shared_files", _figure("planned"), "{:.0f}"),
    Row("lanes", "Records unseen after an epoch's tokens: 8 files, twofold in tokens per byte", "drift",
        _figure("unseen"), _SHARE),
    Row("lanes", "The same as plan gives it, in tokens", "drift", _figure("planned"), _SHARE),
    Row("lanes", "The error of plan's estimate of the corpus's tokens", "plan", _figure("error"), _SHARE, most=0.05),
    Row("lanes", "Its CPU time", "plan", _figure("seconds"), _SECONDS),
    Row("resume", "Bytes read by a resume at 99%, against at 1%: .jsonl", "reads_plain", _READS, most=1),
    Row("resume", "The same for .jsonl.zst, which cannot seek", "reads_zstd", _READS),
    Row("context", "context on MDS, rows per wall second against mosaicml-streaming",
        "context mosaic_context mosaic_workers", _ROWS_PER_SECOND, least=3),
    Row("focused", "focused with doc_aware_k4, against pretrain", "focused raw", _CPU, least=0.6),
    Row("sft", "sft, against datasets.map over apply_chat_template", "sft datasets_chats", _CPU, least=14),
    Row("sft", "The same on the reference engine", "sft_reference datasets_chats", _CPU, least=1),
    Row("sft", "How full its best-fit rows are", "sft", _figure("fill"), _SHARE, least=0.99),
    Row("rewards", "kto on pairs, against dpo", "kto_pairs dpo", _CPU, least=1),
    Row("rewards", "kto on single answers, against dpo", "kto dpo", _CPU, least=1),
    Row("rewards", "prompts, against dpo", "prompts dpo", _CPU, least=1),
    *(
        Row("images", f"Images against TRL's collator: {name}, {how}", f"{name}_{how} {name}_trl", _IMAGES, least=1)
        for name in ("qwen", "smolvlm") for how in ("inline", "worker", "packed")
    ),
    *(
        Row("images", f"Images against it in a worker too: {name}", f"{name}_worker {name}_trl_worker", _IMAGES)
        for name in ("qwen", "smolvlm")
    ),
    Row("images", "How full packed rows are: qwen", "qwen_packed", _figure("fill"), _SHARE, least=0.95),
    Row("images", "How full packed rows are: smolvlm", "smolvlm_packed", _figure("fill"), _SHARE, least=0.95),
    Row("gpu", "A 125M Llama's step from raw files, against batches on the GPU", "llama", _STEP, "{:.3f}×", most=1.01),
    *(
        Row("gpu", f"{count} workers against one, per wall second", f"workers_{count} workers_1", _WALL)
        for count in WORKER_COUNTS[1:]
    ),
]
# fmt: on
GROUPS = list(dict.fromkeys(row.group for row in ROWS))
