"""Calls to remote storage: retried with backoff, and given up when stalled."""

import asyncio
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from tokenloom.nodes.core.background import Task, pause
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.storage.writing import DISK_FULL
from tokenloom.schemas.errors import ReadError, TokenloomError, printable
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

_WORTH_ANOTHER_TRY = (408, 425, 429, 499)
_REFUSING_TYPES = re.compile("Credentials|RefreshError|OfflineMode|InvalidU[Rr][Ll]|ParamValidation")
_GCSFS_REFUSALS = ("Forbidden: ", "Bad Request: ", "Bucket is requester pays")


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
            cause, asked, now = _cause_of(error), max(0, wait_asked_for(error)), time.monotonic()
            if remedy := _remedy_for_refusal(error, url):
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


def _cause_of(error: Exception) -> str:
    """Without the query of a signed URL or the login of a proxy, which are secrets."""
    return printable(re.sub(r"\?\S+|(?<=//)[^/\s]*@", "", " ".join(f"{type(error).__name__}: {error}".split())))[:600]


def _remedy_for_refusal(error: Exception, url: str) -> str | None:
    """None if asking again may help."""
    status, _ = _reply(error)
    by_status = isinstance(status, int) and 400 <= status < 500 and status not in _WORTH_ANOTHER_TRY
    by_type = isinstance(error, PermissionError) or _REFUSING_TYPES.search(type(error).__name__)
    if not (by_status or by_type or str(error).startswith(_GCSFS_REFUSALS)):
        return None
    if "requester pays" in str(error).lower():
        return 'To pay for the reads, put "requester_pays": True in storage_options.'
    if status == 407 or "Proxy" in type(error).__name__:
        return "Check the proxy and its login in HTTPS_PROXY or HTTP_PROXY, or add the host to NO_PROXY."
    if "OfflineMode" in type(error).__name__:
        return "Unset HF_HUB_OFFLINE, or pass a local copy."
    if url.startswith("hf://"):
        return 'Run `hf auth login`, or put a "token" in storage_options, and accept any terms on the dataset\'s page.'
    return "Check storage_options." if "://" in url else "Check its permissions."


def wait_asked_for(error: Exception) -> float:
    """The seconds in a reply's Retry-After, or in the Hub's RateLimit."""
    headers = {name.lower(): value for name, value in (_reply(error)[1] or {}).items()}
    if used_up := re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")):
        return int(used_up[1])
    text = headers.get("retry-after", "").strip()
    with suppress(ValueError, OverflowError):
        return float(text) if re.fullmatch(r"[0-9.]+", text) else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _reply(error: Exception) -> tuple[Any, Any]:
    """The status and headers, as botocore, httpx, aiohttp or gcsfs keep them."""
    if isinstance(boto := getattr(error.__cause__, "response", None), dict):
        about, timed_out = boto.get("ResponseMetadata", {}), boto.get("Error", {}).get("Code") == "RequestTimeout"
        return 408 if timed_out else about.get("HTTPStatusCode"), about.get("HTTPHeaders")
    if hasattr(response := getattr(error, "response", None), "status_code"):
        return response.status_code, response.headers  # type: ignore[union-attr]
    return getattr(error, "status", None) or vars(error).get("code"), getattr(error, "headers", None)
