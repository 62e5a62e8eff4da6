"""Background threads that stop promptly, and never keep a process from exiting."""

import math
import threading
import time
from collections.abc import Callable
from contextvars import copy_context

POLL_SECONDS = 0.05
_JOIN_SECONDS = 5.0


class Flag:
    """Unlike an Event, it has no lock that Ctrl-C could leave taken."""

    is_set = False


class Cancelled(BaseException):
    """Unwinds a background thread whose work is no longer wanted."""


def stop_if_cancelled() -> None:
    """Call this in any loop that may run long."""
    if isinstance(thread := threading.current_thread(), _Thread) and thread.cancelled.is_set:
        raise Cancelled


def pause(seconds: float) -> None:
    """Sleep, unless the work is cancelled first."""
    deadline = time.monotonic() + seconds
    stop_if_cancelled()
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        stop_if_cancelled()


class _Thread(threading.Thread):
    def __init__(self, name: str, work: Callable[[], None], cancelled: Flag) -> None:
        super().__init__(target=copy_context().run, args=(self._begin, work), name=name, daemon=True)
        self.cancelled, self.has_begun = cancelled, False

    def _begin(self, work: Callable[[], None]) -> None:
        self.has_begun = True
        work()

    @property
    def is_running(self) -> bool:
        """Before Python 3.13, Ctrl-C during `join` can leave `is_alive` wrong for good, either way."""
        return (self.has_begun or self.is_alive()) and self in threading.enumerate()


class Threads:
    """The threads of one owner. Wherever Ctrl-C arrives none is lost, to go on working beside its successor."""

    def __init__(self, name: str) -> None:
        self._name = f"tokenloom-{name}"
        self._threads: set[_Thread] = set()

    def start(self, work: Callable[[], None], cancelled: Flag) -> None:
        """`work` must look at the flag first: it may begin only after a `join`, if Ctrl-C cut this call short."""
        self._threads -= {thread for thread in list(self._threads) if thread.has_begun and not thread.is_running}
        thread = _Thread(self._name, work, cancelled)
        self._threads.add(thread)  # First, because starting it waits, and can be interrupted.
        try:
            thread.start()
        except RuntimeError as error:
            # Ctrl-C in that wait can come out as a complaint about a lock.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def join(self, patient: bool) -> None:
        """Wait for those that are cancelled: exiting while one is inside torch or pyarrow aborts the process.

        At exit the wait is not `patient`, so that a user's function that hangs cannot hold the process.
        """
        deadline = math.inf if patient else time.monotonic() + _JOIN_SECONDS
        for thread in list(self._threads):
            # The garbage collector may run a finalizer on the very thread that it stops.
            if thread.cancelled.is_set and thread is not threading.current_thread():
                while thread.is_running and time.monotonic() < deadline:
                    (thread.join if thread.is_alive() else time.sleep)(POLL_SECONDS)
                if not thread.is_running:
                    self._threads.discard(thread)
