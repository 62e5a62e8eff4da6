"""Calls to remote storage: retried with backoff, given up when stalled, and quick to cancel."""

import asyncio
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.core.threads import pause, stop_if_cancelled
from tokenloom.schemas.errors import ReadError, TokenloomError, printable
from tokenloom.schemas.options.common import ReadOptions

T = TypeVar("T")

FIRST_WAIT = 0.05
_LONGEST_WAIT = 15.0
_POLL_SECONDS = 0.05
_FINAL = (TokenloomError, FileNotFoundError, NotADirectoryError, ImportError, TypeError)


def retried(attempt: Callable[[], T], url: str, options: ReadOptions, progress: Callable[[], int] = int) -> T:
    """The result of the first attempt that works. The time limit starts again whenever `progress` has moved."""
    reached, deadline, delay = None, 0.0, FIRST_WAIT
    while True:
        try:
            return attempt()
        except _FINAL:
            raise
        except Exception as error:
            # The query of a signed URL is a secret.
            cause = printable(re.sub(r"\?\S+", "", f"{type(error).__name__}: {error}"))
            if _is_refusal(error):
                raise ReadError(f"{url}: access is refused ({cause}). Check storage_options.") from None
            if progress() != reached:
                reached, deadline, delay = progress(), time.monotonic() + options.retry_seconds, FIRST_WAIT
            if (left := deadline - time.monotonic()) <= 0:
                problem = f"reading still fails after retry_seconds={options.retry_seconds:g} ({cause})"
                raise ReadError(f"{url}: {problem}. Check the storage, or raise that option.") from None
            (log.warning if delay > 1 else log.info)("Trying %s again (%s)", url, cause)
        pause(min(delay, left))
        delay = min(2 * delay, _LONGEST_WAIT)


def _is_refusal(error: Exception) -> bool:
    """Whether to ask again is useless. Backends share no error types, so this goes by status and name."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    by_status = isinstance(status, int) and 400 <= status < 500 and status not in (408, 425, 429)
    return by_status or isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def call(fs: Any, method: str, seconds: float, *arguments: Any, **keywords: Any) -> Any:
    """One call to a file system, which may take that many seconds."""
    if fs.async_impl:
        return on_loop(fs, getattr(fs, f"_{method}")(*arguments, **keywords), seconds)
    return in_thread(lambda: getattr(fs, method)(*arguments, **keywords), seconds)


def on_loop(fs: Any, coroutine: Any, seconds: float = float("inf")) -> Any:
    return _result(asyncio.run_coroutine_threadsafe(coroutine, fs.loop), seconds)


def in_thread(work: Callable[[], T], seconds: float) -> T:
    """A blocking call cannot be stopped, so one that stalls is left behind on a daemon thread."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage-call", daemon=True).start()
    return _result(future, seconds)


def _result(future: Future[T], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    try:
        while not wait([future], _POLL_SECONDS).done:
            stop_if_cancelled()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer within read_timeout={seconds:g}")
        return future.result()
    finally:
        future.cancel()
