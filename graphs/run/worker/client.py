"""Running some work on a loader's nodes in a worker, from the training process."""

import logging
import os
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from io import FileIO
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary, finalize

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.run.worker.channel import Inbox, Kind
from tokenloom.graphs.run.worker.inward import Unpacker
from tokenloom.graphs.run.worker.job import Job, Work
from tokenloom.graphs.run.worker.launch import request, socket_pair
from tokenloom.graphs.run.worker.outward import pack
from tokenloom.nodes.core.ledger import Verdicts, key_of_fault
from tokenloom.nodes.io.read.mapped import check_unchanged
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import WorkerError

_encoders = WeakValueDictionary[bytes, FileIO]()


class Unfit(Exception):
    """The rest of the work must be done inline. The message, if any, tells the user why."""


def _file_of(data: bytes) -> FileIO:
    """It is closed when it is dropped."""
    file = FileIO(os.memfd_create("tokenloom-job"), "w", closefd=False)
    finalize(file, os.close, file.fileno())
    file.write(data)
    return file


def _unfit(error: Exception) -> Unfit:
    return Unfit(f"{type(error).__name__}: {error}")


class Launcher:
    """Making one starts the server, so that its imports and its copy of the encoder are ready when they are needed."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder, self._made_in = encoder, os.getcwd()
        try:
            pickled = pack(encoder)[0]
            self._name = sha256(pickled).digest()
            self._file = _encoders[self._name] = _encoders.get(self._name) or _file_of(pickled)
            request(self._name, [self._file.fileno()])
        except Exception as error:
            raise _unfit(error) from error

    def run(self, assembly: Assembly, work: Work, seed: int, pinned: bool = False) -> "Worker":
        job = Job.of(assembly, self._made_in, seed, work)
        assembly.stop()
        try:
            pickled, known = pack(job, self._encoder)
            inbox, (lifeline, theirs) = Inbox(), socket_pair()
            file = _file_of(pickled)
            with theirs:
                request(self._name, [self._file.fileno(), theirs.fileno(), file.fileno(), *inbox.far_end])
        except Exception as error:
            raise _unfit(error) from error
        inbox.hand_over()
        return Worker(assembly, inbox, lifeline, Unpacker(known, pinned))


@dataclass
class Worker(Iterator[Any]):
    """Gives the work's items. Closing it, or letting go of it, kills the process."""

    assembly: Assembly
    inbox: Inbox
    lifeline: socket.socket
    unpacker: Unpacker
    has_started: bool = False
    verdicts: Verdicts = field(default_factory=dict)

    def __next__(self) -> Any:
        try:
            return self._next_item()
        except Unfit:
            self.assembly.chains.policy.verdicts = self.verdicts
            raise

    def _next_item(self) -> Any:
        while True:
            try:
                kind, pickled, address = self.inbox.receive()
            except EOFError:
                raise self._cause_of_death() from None
            try:
                message = self.unpacker.unpack(pickled, address)
            except Exception as error:
                raise _unfit(error) from error
            self.inbox.release()
            if kind == Kind.ITEM:
                return message
            self._on_event(message)

    def close(self) -> None:
        self.lifeline.close()
        self.inbox.close()

    def _on_event(self, event: tuple[Any, ...]) -> None:
        policy = self.assembly.chains.policy
        match event:
            case ("started",):
                self.has_started = True
            case "fault", fault:
                try:
                    policy.on_fault(fault)
                except Exception as error:
                    # The worker has gone past it. Inline, the batches before it still come, and then the error.
                    self.verdicts[key_of_fault(fault)] = error
                    raise Unfit from None
                self.verdicts[key_of_fault(fault)] = None
            case "tell", topic, message:
                policy.tell(topic, message)
            case "log", record if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
            case "warning", warning, file, line:
                _warn(warning, file, line)
            case "error", error:
                raise error
            case "unfit", reason:
                raise Unfit(reason)
            case ("end",):
                raise StopIteration

    def _cause_of_death(self) -> Exception:
        try:
            self.lifeline.shutdown(socket.SHUT_WR)
            code = int(self.lifeline.recv(16))
        except (OSError, ValueError):
            code = -signal.SIGKILL  # With the server.
        how = f"was killed by {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exited with {code}"
        if not self.has_started:
            return Unfit(f"the worker {how} as it started")
        if code == -signal.SIGBUS:
            for source in self.assembly.chains.sources.values():
                check_unchanged(source.files, source.options)
        remedy = "If memory ran out, lower shuffle_window or prefetch." if code == -signal.SIGKILL else _TO_DEBUG
        return WorkerError(f"The loader's worker process {how}. {remedy} {_TO_GO_ON}")


_TO_DEBUG = "To find the cause, pass prefetch=0, which runs the graph in this process."
_TO_GO_ON = "The state is still valid: loader.load_state_dict(loader.state_dict()) goes on with a new worker."


def _warn(warning: Warning, file: str, line: int) -> None:
    """As its own module would have, for the filters that name one."""
    modules = (vars(one) for one in list(sys.modules.values()) if isinstance(one, ModuleType))
    names = next((names for names in modules if names.get("__file__") == file), _NO_MODULE)
    registry = names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, type(warning), file, line, names["__name__"], registry)


_NO_MODULE: dict[str, Any] = {"__name__": "__main__"}
"""For a notebook's cells."""
