"""The interpreter from which all of a training process's workers are forked. This file runs as its script.

It makes the slow imports and loads the tokenizers, once. It runs no graph, so no thread holds what a fork would need.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

_MOST_ENCODERS, _MOST_FILES = 2, 8
_LIBC, _SET_PARENT_DEATH_SIGNAL = ctypes.CDLL(None), 1


def serve(requests: socket.socket) -> None:
    """A request is an encoder's name and file and, to start a worker, its lifeline and the files that it works on.

    When the other end of a lifeline is shut, the worker is killed, and its exit code is sent back.
    """
    from tokenloom.graphs.run.worker.job import load_encoder, work

    encoders: dict[bytes, Any] = {}
    workers: dict[int, int] = {}
    waiting = select.poll()
    waiting.register(requests, select.POLLIN)
    try:
        while True:
            ready = {file for file, _ in waiting.poll()}
            for lifeline in ready & workers.keys():
                waiting.unregister(lifeline)
                with socket.socket(fileno=lifeline) as line, suppress(OSError):
                    line.send(b"%d" % _kill(workers.pop(lifeline)))
            if requests.fileno() in ready:
                name, files, *_ = socket.recv_fds(requests, 256, _MOST_FILES)
                if not name:
                    return
                encoders[name] = encoders.pop(name) if name in encoders else load_encoder(files[0])
                encoders = dict(list(encoders.items())[-_MOST_ENCODERS:])
                os.close(files.pop(0))
                if hasattr(_LIBC, "malloc_trim"):
                    _LIBC.malloc_trim(0)  # Loading a tokenizer leaves tens of megabytes in holes.
                if files:
                    lifeline, *own = files
                    others = [requests.fileno(), lifeline, *workers]
                    workers[lifeline] = _fork(partial(work, encoders[name], *own), others)
                    waiting.register(lifeline, select.POLLIN)
                    for file in own:
                        os.close(file)
    finally:
        for worker in workers.values():
            _kill(worker)


def _fork(work: Callable[[], None], others_files: list[int]) -> int:
    server = os.getpid()
    if not (worker := os.fork()):
        _as_worker(work, others_files, server)
    with suppress(OSError):
        os.setpgid(worker, worker)  # So that any processes that it starts are killed with it.
    return worker


def _as_worker(work: Callable[[], None], others_files: list[int], server: int) -> NoReturn:
    try:
        for file in others_files:
            os.close(file)
        _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() == server:
            work()
    except BrokenPipeError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _kill(worker: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


if __name__ == "__main__":
    # A scheduler sends these to every process of a job, and the training may want more batches before it stops.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: None)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Of an allocator's idle thread.
    sys.path[:] = sys.argv[2:]
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
