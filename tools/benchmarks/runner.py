"""Running each job in a process of its own, after making the inputs that it names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenloom.tools.benchmarks.jobs import INPUTS, Job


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
