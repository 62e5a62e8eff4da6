"""`tokenloom prepare`: token files for `pretrain`, and windows for `context`."""

import multiprocessing
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.schemas.options.common import MIB
from tokenloom.schemas.state import READING
from tokenloom.tools.common.flags import Target, Words, recipe_from_words, recipe_of
from tokenloom.tools.common.terminal import AsJson, progress, say, say_json, say_table

PART_BYTES = 128 * MIB
_ONE_PASS = {
    "batch_size": 1,
    "shuffle": False,
    "repeat": True,
    "epoch_size": None,
    "max_tokens": None,
    "max_epochs": None,
    "lanes": 1,
    "device": None,
    "prefetch": 0,
}
_ONE_RANK = {"rank": 0, "world_size": 1, "mesh": None}


def prepare(
    target: Target, data: Any = None, *, out: str | os.PathLike[str], part_bytes: int = PART_BYTES, **options: Any
) -> dict[str, int] | None:
    """Write the data in file order to the folder `out`, going on from any earlier attempt, and give the totals.

    It starts `workers` processes, by default one for each core. Under torchrun each rank writes its own parts, and a
    rank that finishes before the others gives None.
    """
    from tokenloom.graphs.builder.first_records import check_first_records
    from tokenloom.graphs.builder.ranks import rank_of, usable_cores

    recipe = recipe_of(target, data, **options)
    job = _Job(recipe, out, part_bytes)
    check_first_records(job.loader.blueprint, job.loader.assembly.chains)
    rank, world_size = rank_of(job.options)
    own = [number for number in job.folder.begin() if number % world_size == rank]
    processes = min(len(own), usable_cores() if job.options.workers is None else job.options.workers)
    with progress("parts", len(own), shown=rank == 0) as advance:
        for _ in map(job.write, own) if processes <= 1 else _in_processes(processes, own, recipe, out, part_bytes):
            advance(1)
    counts = job.folder.finish()
    return None if counts is None else dict(sum(map(Counter, counts), Counter[str]()))


class _Job:
    def __init__(self, recipe: Mapping[str, Any], out: str | os.PathLike[str], part_bytes: int) -> None:
        from tokenloom.graphs.recipe import loader_of
        from tokenloom.graphs.state.fingerprint import defaults_of
        from tokenloom.graphs.state.saved import read_header
        from tokenloom.tools.prepare.output_folder import OutputFolder, folders_for
        from tokenloom.tools.prepare.parts import parts_of, versions_of
        from tokenloom.tools.prepare.recipe import recipe_to_store

        recipe = recipe_to_store(recipe)
        self._graph = recipe["graph"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", 'With subset="validation"')  # Nothing loops over this loader.
            loader = loader_of({**recipe, **_ONE_PASS, **_ONE_RANK})
        place: dict[str, Any] = {name: recipe.get(name) for name in _ONE_RANK}
        self.options = replace(loader.options, **place)
        self.loader, self._parts = loader, parts_of(loader, part_bytes)
        self._folders = folders_for(loader)
        of_a_run = {"sources": {"__all__": {"reading", "whole_folders"}}}
        fingerprint = read_header(loader.state_dict()).fingerprint.model_dump(mode="json", exclude=of_a_run)
        plan = {"part_bytes": part_bytes, "reading": READING, **fingerprint, **versions_of(loader)}
        if loader.encoder:
            plan["vocabulary"] = {"size": loader.encoder.vocab_size, "pad_id": loader.encoder.pad_id}
        self.folder = OutputFolder(out, plan, len(self._parts), defaults_of(loader.options))

    def write(self, number: int) -> None:
        from tokenloom.tools.prepare.parts import write_part

        part = self._parts[number]
        stem = self._folders[part.splits[0].file] / f"part-{number:06}"
        self.folder.write_part(number, lambda scratch: write_part(self._graph, part, self.loader, scratch / stem))


def _in_processes(processes: int, parts: list[int], *job: Any) -> Iterator[None]:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker, job) as pool:
        try:
            for written in as_completed([pool.submit(_write_in_worker, number) for number in parts]):
                yield written.result()
        finally:
            pool.shutdown(cancel_futures=True)


_worker_jobs: list[_Job] = []


def _start_worker(*job: Any) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    _worker_jobs.append(_Job(*job))


def _write_in_worker(number: int) -> None:
    _worker_jobs[0].write(number)


def command(
    words: Words,
    out: Annotated[Path, typer.Option(help="The folder to write. It appears once it is whole.")],
    part_bytes: Annotated[int, typer.Option(min=1, help="Stored bytes in each part of a large file.")] = PART_BYTES,
    as_json: AsJson = False,
) -> None:
    """Write token files for pretrain, or windows for context. Run it again to go on after a stop."""
    counts = prepare(recipe_from_words(words), out=out, part_bytes=part_bytes)
    if as_json:
        say_json({"out": out, "whole": counts is not None, "counts": counts})
    elif counts is None:
        say("This rank's parts are written. The last rank to finish completes the folder.")
    else:
        say(f"Wrote {out}.")
        say_table(("", "count"), sorted(counts.items()))
