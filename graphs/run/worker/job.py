"""What a worker does: it makes the loader's nodes again, as a resume would, and sends back what they give."""

import gc
import logging
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import invalidate_caches
from logging.handlers import QueueHandler
from typing import Any, Literal, NamedTuple, NoReturn
from zlib import crc32

import numpy as np
import torch
from pydantic import JsonValue

from tokenloom.graphs.builder.assembly import Assembly, Host, assemble
from tokenloom.graphs.builder.blueprint import Blueprint
from tokenloom.graphs.builder.first_records import changed_by_own_code
from tokenloom.graphs.builder.ranks import worker_count
from tokenloom.graphs.run.worker.channel import Kind, Message, Outbox
from tokenloom.graphs.run.worker.inward import Packer
from tokenloom.graphs.run.worker.outward import unpack
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.ledger import Policy
from tokenloom.nodes.core.workers import Pool
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.formats.base import Format
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.plain import differ
from tokenloom.schemas.state import Fingerprint, SourcePrint

Work = Callable[[Assembly], Iterable[Any]]
Event = Literal["started", "fault", "tell", "log", "warning", "end", "error", "unfit"]
Report = Callable[..., None]
"""Takes an Event and its details."""


class Surroundings(NamedTuple):
    """What a fork of the training process would have had of it."""

    folder: str
    variables: dict[str, str]
    cores: set[int]
    log_levels: dict[str, int]
    default_dtype: torch.dtype
    recursion_limit: int
    formats: dict[str, Format]
    seeds: list[int]

    @staticmethod
    def here(seed: int) -> "Surroundings":
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        levels = {one.name: one.level for one in loggers if isinstance(one, logging.Logger) and one.level}
        states = random.getstate(), np.random.get_state(legacy=False), torch.initial_seed()
        seeds = [key_of(crc32(pickle.dumps(state)), seed) % (1 << 32) for state in states]
        settings = torch.get_default_dtype(), sys.getrecursionlimit(), FORMATS, seeds
        return Surroundings(os.getcwd(), dict(os.environ), os.sched_getaffinity(0), levels, *settings)

    def enter(self) -> None:
        os.environ.clear()
        os.environ.update(self.variables)
        os.sched_setaffinity(0, self.cores)
        with suppress(OSError):  # Then waking up does not push the training off its core.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        torch.set_default_dtype(self.default_dtype)
        torch.set_num_threads(1)
        sys.setrecursionlimit(self.recursion_limit)
        FORMATS.update(self.formats)
        # Otherwise every worker would draw the same numbers as the last.
        random.seed(self.seeds[0])
        np.random.seed(self.seeds[1])
        torch.default_generator.manual_seed(self.seeds[2])


@dataclass
class Job:
    blueprint: Blueprint
    geometry: Geometry
    whole_folders: set[str]
    listings: Mapping[str, Selection]
    known: Mapping[str, SourcePrint]
    kept: Mapping[str, JsonValue]
    fingerprint: Fingerprint
    first_records: dict[str, Any]
    may_pass: tuple[type[DataError], ...]
    made_in: str
    """The folder at which the loader's relative paths start."""
    surroundings: Surroundings
    work: Work

    @staticmethod
    def of(assembly: Assembly, made_in: str, seed: int, work: Work) -> "Job":
        blueprint, chains = assembly.blueprint, assembly.chains
        place: dict[str, Any] = {"rank": chains.layout.rank, "world_size": chains.layout.world_size}
        options = replace(blueprint.options, workers=worker_count(blueprint.options), **place)
        return Job(
            replace(blueprint, recipe={"graph": blueprint.recipe["graph"]}, options=options),
            chains.geometry,
            chains.whole_folders,
            {name: source.selection for name, source in chains.sources.items()},
            assembly.fingerprint_of_run(with_cuts=True).sources,
            assembly.kept.known,
            assembly.fingerprint,
            changed_by_own_code(chains),
            chains.policy.may_pass,
            made_in,
            Surroundings.here(seed),
            work,
        )

    def assembled(self, report: Report) -> Assembly:
        options = self.blueprint.options
        self.surroundings.enter()
        os.chdir(self.made_in)
        pool = Pool(options.workers) if options.workers else None
        host = Host(self.listings, pool, _Relay(report, self.may_pass))
        assembly = assemble(self.blueprint, self.geometry, self.whole_folders, self.kept, host)
        if assembly.fingerprint != self.fingerprint:
            raise ValueError("a step, or a file that it reads, has changed since the loader was made")
        assembly = assembly.following(self.known, self.kept)
        os.chdir(self.surroundings.folder)
        if differ(changed_by_own_code(assembly.chains), self.first_records):
            raise ValueError("a function gives other records there: it may use hash(), or a package's settings")
        return assembly


class _Relay(Policy):
    """Passes over each fault that the loader's own policy might. That hears of it in step order, and decides."""

    def __init__(self, report: Report, may_pass: tuple[type[DataError], ...]) -> None:
        super().__init__()
        self._report, self.may_pass = report, may_pass

    def on_fault(self, error: DataError) -> None:
        if not isinstance(error, self.may_pass):
            raise error
        self._report("fault", error)

    def tell(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._report("tell", topic, message)


class _LogRelay(QueueHandler):
    def __init__(self, report: Report) -> None:
        logging.Handler.__init__(self)
        self._report = report

    def enqueue(self, record: logging.LogRecord) -> None:
        self._report("log", record)


def load_encoder(file: int) -> Any:
    """In the server, which must outlast any error, and so leaves it to the workers."""
    try:
        return unpack(file)[0]
    except Exception as error:
        return error


def work(encoder: Any, job_file: int, *channel: int) -> None:
    gc.freeze()  # A collection would write to every page that is shared with the server.
    for file in job_file, *channel:
        os.set_inheritable(file, False)
    outbox, packer = Outbox(*channel), Packer([])

    def packed(kind: Kind, value: Any) -> Message:
        try:
            return packer.pack(kind, value)
        except Exception as error:
            give_up(error)

    def give_up(error: BaseException) -> NoReturn:
        outbox.finish(packer.pack(Kind.LAST, ("unfit", f"{type(error).__name__}: {error}")))

    def report(*event: Any) -> None:
        outbox.send(packed(Kind.EVENT, event))

    # The training process has made the same nodes, and has said all that there is to say about them.
    logging.root.handlers, warnings.showwarning = [logging.NullHandler()], lambda *_: None
    try:
        if isinstance(encoder, Exception):
            raise encoder
        invalidate_caches()
        job, known = unpack(job_file, encoder, give_up)
        os.close(job_file)
        assembly = job.assembled(report)
    except BaseException as error:
        give_up(error)
    outbox.depth, packer = job.blueprint.options.prefetch, Packer(known)
    logging.root.handlers = [_LogRelay(report)]
    warnings.showwarning = lambda warning, _, file, line, *more: report("warning", warning, file, line)
    warnings.simplefilter("default")  # The training process has the filters.
    report("started")
    try:
        for item in job.work(assembly):
            outbox.send(packed(Kind.ITEM, item))
    except BaseException as error:
        outbox.finish(packed(Kind.LAST, ("error", error)))
    outbox.finish(packed(Kind.LAST, ("end",)))
