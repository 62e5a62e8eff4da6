"""`tokenloom compare`: the project's benchmarks, beside other loaders on the same data in the same run."""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.options.parsing import unknown
from tokenloom.tools.benchmarks.rows import GROUPS, ROWS
from tokenloom.tools.common.terminal import AsJson, say_json

_OURS = ["tokenloom", "torch", "transformers", "gigatoken"]
_PEERS = ["datasets", "mosaicml-streaming", "litdata", "grain", "zephon"]


def compare(
    corpus: Path, tokenizer: str, peers: str | None, only: list[str], runs: int, photos: Path | None = None
) -> dict[str, Any]:
    """The machine, each job's figures from each run, and the rows that follow from their medians."""
    from tokenloom.tools.benchmarks import machine, results
    from tokenloom.tools.benchmarks.jobs import Job
    from tokenloom.tools.benchmarks.results import JobError, Runner

    if sys.platform != "linux":
        raise OptionError("compare pins cores and reads /proc, so it needs Linux. Use `tokenloom bench` here.")
    for group in set(only) - set(GROUPS):
        raise OptionError(unknown("group of rows", group, GROUPS))
    if not any(corpus.glob("*.jsonl.zst")):
        raise OptionError(f'{corpus} should be a folder of .jsonl.zst files whose records have a "text".')
    if peers and not shutil.which(peers):
        raise OptionError(f"--peers should be the Python of the peers' environment, but {peers} cannot be run.")
    rows, host = [row for row in ROWS if row.group in (only or GROUPS)], machine.describe(_OURS)
    with TemporaryDirectory() as work:
        given = {
            "corpus": str(corpus.absolute()),
            "tokenizer_name": tokenizer,
            "photos": str(Path(photos or "").absolute()),
        }
        runner = Runner(Path(work), given, peers)
        # In a process of its own, since a child's peak memory starts from its parent's.
        host["gpu"] = runner.run(Job("machine:gpu", {})) if "gpu" in (only or GROUPS) else None
        try:
            host["versions"] |= runner.run(Job("machine:versions", {"packages": _PEERS}, peer=True)) if peers else {}
        except JobError as error:
            raise OptionError(f"{peers} needs {', '.join(_PEERS)}: {str(error).splitlines()[-1]}") from None
        skipped = {
            row: results.why_skipped(row, bool(peers), bool(host["gpu"]), host["cores"], bool(photos)) for row in rows
        }
        jobs = results.run_jobs([row for row in rows if not skipped[row]], runner, runs, _tell)
    outcomes = [results.outcome(row, jobs, skipped[row]) for row in rows]
    return {"machine": host, "tokenizer": tokenizer, "runs": runs, "rows": outcomes, "jobs": jobs}


def _tell(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def command(
    corpus: Annotated[Path, typer.Argument(help='A folder of .jsonl.zst files whose records have a "text".')],
    peers: Annotated[str | None, typer.Option(help="The Python of an environment that has the peers.")] = None,
    photos: Annotated[Path | None, typer.Option(help="A folder of JPEG files, for the group images.")] = None,
    only: Annotated[str, typer.Option(help=f"Groups of rows, with commas, of: {', '.join(GROUPS)}.")] = "",
    runs: Annotated[int, typer.Option(min=1, help="How many runs a median is taken over.")] = 3,
    tokenizer: Annotated[str, typer.Option(help="One that the fast engine serves.")] = "openai-community/gpt2",
    out: Annotated[Path | None, typer.Option(help="A folder for results.md, results.json and headline.svg.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the project's benchmarks beside other loaders, and print Markdown tables. See docs/benchmarks.md."""
    from tokenloom.tools.benchmarks.chart import chart
    from tokenloom.tools.benchmarks.report import markdown

    if out:
        out.mkdir(parents=True, exist_ok=True)
    results = compare(corpus, tokenizer, peers, only.replace(",", " ").split(), runs, photos)
    if as_json:
        say_json(results)
    else:
        print(markdown(results), end="")
    if out:
        from tokenloom.nodes.io.storage.writing import write_text

        write_text(out / "results.json", json.dumps(results, indent=1) + "\n")
        write_text(out / "results.md", markdown(results))
        write_text(out / "headline.svg", chart(results))
    if any(row["verdict"] == "failed" for row in results["rows"]):
        raise typer.Exit(1)
