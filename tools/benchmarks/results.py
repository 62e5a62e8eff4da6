"""Running the rows' jobs, and working out the rows from their figures."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from tokenloom.tools.benchmarks.jobs import JOBS
from tokenloom.tools.benchmarks.measure import Figures
from tokenloom.tools.benchmarks.rows import Row
from tokenloom.tools.benchmarks.runner import JobError, Runner


def why_skipped(row: Row, has_peers: bool, has_gpu: bool, cores: int) -> str | None:
    jobs = [job for name in row.jobs.split() for job in JOBS[name].with_inputs()]
    if row.group == "gpu" and not has_gpu:
        return "no GPU"
    if cores < max(2 if row.group == "cores" else 1, *(job.arguments.get("workers", 0) for job in jobs)):
        return "too few cores"
    return "no --peers" if not has_peers and any(job.is_peer for job in jobs) else None


def run_jobs(rows: Sequence[Row], runner: Runner, runs: int, tell: Callable[[str], None]) -> dict[str, list[Figures]]:
    """Each job's runs. The jobs take turns, so a slow spell of the machine falls on all. A failed one is left out."""
    results: dict[str, list[Figures]] = {name: [] for row in rows for name in row.jobs.split()}
    for run in range(runs):
        for name in [name for name in results if not (run and JOBS[name].once)]:
            tell(f"Run {run + 1} of {runs}: {name}")
            try:
                results[name].append(runner.run(JOBS[name]))
            except JobError as error:
                tell(str(error))
                del results[name]
    return results


def medians(runs: list[Figures]) -> Figures:
    return {name: median(run[name] for run in runs) for name in runs[0]}


def outcome(row: Row, jobs: dict[str, list[Figures]], skipped: str | None) -> dict[str, Any]:
    bounds = (("at least", row.least), ("at most", row.most))
    target = " ".join(f"{words} {row.form.format(bound)}" for words, bound in bounds if math.isfinite(bound))
    result = {"group": row.group, "what": row.what, "value": None, "measured": "", "target": target}
    if skipped or not jobs.keys() >= set(row.jobs.split()):
        return result | {"verdict": f"skipped: {skipped}" if skipped else "failed"}
    value = row.value(*(medians(jobs[name]) for name in row.jobs.split()))
    verdict = "" if not target else "met" if row.least <= value <= row.most else "missed"
    return result | {"value": value, "measured": row.form.format(value), "verdict": verdict}
