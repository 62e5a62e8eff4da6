"""Background threads that stop promptly, and never keep a process from exiting."""

import threading
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context

_JOIN_SECONDS = 5.0
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Unwinds a background thread whose work is no longer wanted."""


def stop_if_cancelled() -> None:
    """Call this in any loop that may run long."""
    event = _cancelled.get()
    if event is not None and event.is_set():
        raise Cancelled


def pause(seconds: float) -> None:
    """Sleep, unless the work is cancelled first."""
    if (_cancelled.get() or threading.Event()).wait(seconds):
        raise Cancelled


def start_thread(name: str, work: Callable[[], None], cancelled: threading.Event) -> threading.Thread:
    def run() -> None:
        _cancelled.set(cancelled)
        work()

    thread = threading.Thread(target=copy_context().run, args=(run,), name=f"tokenloom-{name}", daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread], patient: bool) -> None:
    """Wait for cancelled threads: exiting while one is inside torch or pyarrow aborts the process.

    At exit the wait is not `patient`, so that a user's function that hangs cannot hold the process.
    """
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        # The garbage collector may run a finalizer on the very thread that it stops.
        if thread is not threading.current_thread():
            thread.join(None if patient else max(0.0, deadline - time.monotonic()))
