"""Running each row's jobs in processes of their own, and working out the rows from their figures."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from tokenloom.tools.benchmarks.jobs import INPUTS, JOBS, Job
from tokenloom.tools.benchmarks.measure import Figures
from tokenloom.tools.benchmarks.rows import Row


class JobError(Exception):
    """A job's process failed. The message ends with what it printed."""


class Runner:
    def __init__(self, work: Path, given: dict[str, str], peers: str | None = None) -> None:
        """`given` holds the inputs that need no making, and `peers` is the Python of the peers' environment."""
        self._work, self._inputs, self._peers = work, dict(given), peers
        # The peers' environment has no tokenloom, so it gets this folder alone.
        self._code = work / "code"
        shutil.copytree(Path(__file__).parent, self._code / "tokenloom/tools/benchmarks")

    def __getitem__(self, name: str) -> str:
        """An input's path. It is made on first use."""
        if name not in self._inputs:
            path = str(self._work / name)
            self.run(INPUTS[name], out=path)
            self._inputs[name] = path
        return self._inputs[name]

    def run(self, job: Job, **more: Any) -> Any:
        named = {name: value.format_map(self) for name, value in job.arguments.items() if isinstance(value, str)}
        return self.call(job, job.arguments | named | more)

    def call(self, job: Job, arguments: dict[str, Any]) -> Any:
        # One thread for torch's own operations, as under torchrun: idle ones spin, which would count as CPU time.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": str(self._work / "datasets")}
        environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or datasets reports each load over the network.
        python, result = sys.executable, self._work / "result.json"
        if job.is_peer and self._peers:
            python, environment["PYTHONPATH"] = self._peers, str(self._code)
        cores = sorted(os.sched_getaffinity(0))[: job.cores]
        process = subprocess.run(
            [python, "-P", "-m", f"{__package__}.job", job.target, json.dumps(arguments), result],
            env=environment,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
        )
        if process.returncode:
            last_lines = process.stderr.splitlines()[-8:]
            raise JobError("\n".join([f"{job.target} ended with code {process.returncode}:", *last_lines]))
        return json.loads(result.read_text())


def why_skipped(row: Row, has_peers: bool, has_gpu: bool, cores: int, has_photos: bool = False) -> str | None:
    jobs = [job for name in row.jobs.split() for job in JOBS[name].with_inputs()]
    if row.group == "gpu" and not has_gpu:
        return "no GPU"
    if row.group == "images" and not has_photos:
        return "no --photos"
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
                results[name].append(figures := runner.run(JOBS[name]))
                tell(json.dumps(figures))  # So that a long comparison that is cut short is not lost.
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
