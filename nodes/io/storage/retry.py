"""Calls to remote storage: retried with backoff, given up when stalled, and quick to cancel."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tokenloom.nodes.core.background import Task
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.core.threads import pause
from tokenloom.nodes.io.storage.failures import cause_of, remedy_for_refusal, wait_asked_for
from tokenloom.nodes.io.storage.writing import DISK_FULL
from tokenloom.schemas.errors import ReadError, TokenloomError
from tokenloom.schemas.options.common import ReadOptions

T = TypeVar("T")
Progress = Callable[[], int]
"""The bytes that have arrived so far."""

FIRST_WAIT = 0.05
_LONGEST_WAIT = 15.0
_MOST_ASKED_SECONDS = 3600.0
"""Twelve of the Hub's windows, in which the ranks of a large run all get their turn."""
_LEAST_BYTES_PER_SECOND = 1024
_FINAL = (TokenloomError, FileNotFoundError, NotADirectoryError, ImportError, TypeError, MemoryError)


def retried(attempt: Callable[[], T], url: str, options: ReadOptions, progress: Progress = int) -> T:
    """The result of the first attempt that works. The time limits start again whenever `progress` has kept pace.

    The waits that the server asks for have a limit of their own.
    """
    reached, since, delay, granted = 0, None, FIRST_WAIT, 0.0
    while True:
        try:
            return attempt()
        except _FINAL:
            raise
        except Exception as error:
            if getattr(error, "errno", None) in DISK_FULL:
                raise
            cause, asked, now = cause_of(error), max(0, wait_asked_for(error)), time.monotonic()
            if remedy := remedy_for_refusal(error, url):
                raise ReadError(f"{url}: access is refused ({cause}). {remedy}") from None
            if since is None or progress() - reached > (now - since) * _LEAST_BYTES_PER_SECOND:
                reached, since, delay, granted = progress(), now, FIRST_WAIT, 0.0
            if (left := since + granted + options.retry_seconds - now) <= 0:
                problem = f"reading still fails after retry_seconds={options.retry_seconds:g} ({cause})"
                raise ReadError(f"{url}: {problem}. Check the storage, or raise that option.") from None
            if (granted := granted + asked) > max(_MOST_ASKED_SECONDS, options.retry_seconds):
                problem = f"the server asks to wait {granted:,.0f} s in all ({cause})"
                raise ReadError(f"{url}: {problem}. Try later, or raise retry_seconds above that.") from None
            when = f" in {asked:.0f} s, as the server asks" if asked else ""
            (log.warning if max(delay, asked) > 1 else log.info)("Trying %s again%s (%s)", url, when, cause)
        pause(max(asked, min(delay, left)))
        delay = min(2 * delay, _LONGEST_WAIT)


def call(fs: Any, method: str, seconds: float, *arguments: Any, **keywords: Any) -> Any:
    """One call to a file system, which may take that many seconds."""
    if fs.async_impl:
        return on_loop(fs, getattr(fs, f"_{method}")(*arguments, **keywords), seconds)
    return in_thread(lambda: getattr(fs, method)(*arguments, **keywords), seconds)


def on_loop(fs: Any, coroutine: Any, seconds: float, progress: Progress = int) -> Any:
    """Only the loop's thread touches the Future. Ctrl-C could leave its lock taken, and so stop the loop for good."""
    loop = fs.loop
    started: list[Future[Any]] = []
    task = Task(lambda: started[0].result())

    def start() -> None:
        started.append(asyncio.run_coroutine_threadsafe(coroutine, loop))
        started[0].add_done_callback(lambda _: task.run())

    try:
        loop.call_soon_threadsafe(start)
        return _result(task, seconds, progress)
    finally:
        loop.call_soon_threadsafe(lambda: started[0].cancel() if started else coroutine.close())


def in_thread(work: Callable[[], T], seconds: float, progress: Progress = int) -> T:
    """A blocking call cannot be stopped, so one that stalls is left behind on a daemon thread."""
    task = Task(work)
    threading.Thread(target=task.run, name="storage-call", daemon=True).start()
    return _result(task, seconds, progress)


def _result(task: Task[T], seconds: float, progress: Progress) -> T:
    """It waits for as long as `progress` keeps pace in each stretch of `seconds`."""
    while True:
        before = progress()
        if task.wait(seconds):
            return task.result()
        if (arrived := progress() - before) < seconds * _LEAST_BYTES_PER_SECOND:
            what = f"only {arrived:,} bytes" if arrived else "no answer"
            raise TimeoutError(f"{what} within read_timeout={seconds:g}")
