"""The results as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenloom.tools.benchmarks.jobs import FILES, JOBS, SOURCES, WORLD_SIZE
from tokenloom.tools.benchmarks.measure import Figures, per_cpu_second, per_second
from tokenloom.tools.benchmarks.results import medians

Columns = Mapping[str, Callable[[Figures], str]]

_START: Columns = {
    "start-up": lambda job: f"{job['startup_seconds']:.2f} s",
    "first batch": lambda job: f"{job['first_batch_seconds']:.2f} s",
    "peak memory": lambda job: f"{job['peak_mib']:,.0f} MiB",
}
_PASS: Columns = {
    "M tokens": lambda job: f"{job['tokens'] / 1e6:.1f}",
    "M per CPU-second": lambda job: millions(per_cpu_second(job)),
    "spread": lambda job: f"±{job['spread']:.0%}" if job["runs"] > 1 else "one run",
    "M per wall second": lambda job: millions(per_second(job)),
    **_START,
}
_RANK: Columns = {
    **_START,
    "open files": lambda job: f"{job['open_files']:.0f}",
    "state": lambda job: f"{job['state_bytes']:,.0f} bytes",
    "tokenized per token kept": lambda job: f"{job['repeated_work']:.2f}",
}
_READS: Columns = {
    "at 1%": lambda job: f"{job['bytes_at_1'] / 1e6:.2f} MB",
    "at 50%": lambda job: f"{job['bytes_at_50'] / 1e6:.2f} MB",
    "at 99%": lambda job: f"{job['bytes_at_99'] / 1e6:.2f} MB",
}
_STEPS: Columns = {
    "from raw files": lambda job: f"{job['fed_step_seconds'] * 1e3:.1f} ms",
    "batches on the GPU": lambda job: f"{job['resident_step_seconds'] * 1e3:.1f} ms",
}
# A job goes in the first table whose figure it has.
_TABLES = {
    "state_bytes": (f"rank of {WORLD_SIZE}, with {SOURCES} sources and {FILES:,} files", _RANK),
    "bytes_at_1": ("read by a resume", _READS),
    "fed_step_seconds": ("step time", _STEPS),
    "tokens": ("one pass", _PASS),
}


def millions(rate: float) -> str:
    return f"{rate / 1e6:.{2 if rate < 1e7 else 1 if rate < 1e8 else 0}f}"


def markdown(results: dict[str, Any]) -> str:
    machine = results["machine"]
    hardware = ", ".join(filter(None, [machine["cpu"], f"{machine['cores']} cores", machine["gpu"]]))
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rows = ([row["what"], row["measured"], row["target"], row["verdict"]] for row in results["rows"])
    parts = [
        f"{hardware}. {versions}. Tokenizer: {results['tokenizer']}. Runs: {results['runs']}.",
        _table(["comparison (in tokens per CPU-second, unless it says otherwise)", "measured", "target", ""], rows),
    ]
    left = {JOBS[name].label: _summary(runs) for name, runs in results["jobs"].items() if JOBS[name].label}
    for figure, (title, columns) in _TABLES.items():
        if jobs := {label: left.pop(label) for label in list(left) if figure in left[label]}:
            lines = ([label, *(cell(job) for cell in columns.values())] for label, job in jobs.items())
            parts.append(_table([title, *columns], lines))
    return "\n\n".join(parts) + "\n"


def _summary(runs: list[Figures]) -> Figures:
    figures, times = medians(runs), [run.get("cpu_seconds", 1) for run in runs]
    return figures | {"runs": len(runs), "spread": (max(times) - min(times)) / (max(times) + min(times))}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
