"""Work that mostly waits, such as a request, started before its result is needed."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 32
_serves: ContextVar["Background | None"] = ContextVar("background", default=None)


class Task(Generic[T]):
    """Whoever comes to it first runs it. So a task may wait for another without a deadlock."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._is_done, self._pending = work, False, threading.Lock()
        self._error: BaseException | None = None
        self._pending.acquire()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def run(self) -> None:
        try:
            work = self._work
            del self._work  # Claims it without a call, after which Ctrl-C could arrive and leave it undone for good.
        except AttributeError:
            return
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._pending.release()

    def wait(self, seconds: float = -1) -> bool:
        """Whether another thread finishes it in that time."""
        if not self._is_done and self._pending.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            self._pending.release()
        return self._is_done

    def result(self) -> T:
        self.run()
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


class Background:
    """Its threads end when they find nothing to do, and never keep a process from exiting."""

    def __init__(self) -> None:
        self._lock, self._waiting = threading.Lock(), deque[Task[Any]]()
        self._serving, self.is_closed = 0, False

    def start(self, work: Callable[[], T]) -> Task[T]:
        task = Task(work)
        with self._lock:
            self._waiting.append(task)
            if self._serving < _MOST_THREADS:
                threading.Thread(target=copy_context().run, args=[self._serve], name="fetch", daemon=True).start()
                self._serving += 1
        return task

    def close(self) -> None:
        """Its threads start no other task, and try none again."""
        self.is_closed = True

    def _serve(self) -> None:
        _serves.set(self)
        while True:
            with self._lock:
                if self.is_closed or not self._waiting:
                    self._serving -= 1
                    return
                task = self._waiting.popleft()
            task.run()


def pause(seconds: float) -> None:
    """Before another try, which a task that is no longer wanted does not get."""
    time.sleep(seconds)
    if (background := _serves.get()) and background.is_closed:
        raise SystemExit


def at_once(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """As `map`, with many calls waiting at the same time."""
    background = Background()
    try:
        return [task.result() for task in [background.start(partial(work, item)) for item in items]]
    finally:
        background.close()
