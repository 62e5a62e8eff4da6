"""Messages from a worker to the training process, in order, through shared memory.

The memory has no name, so it goes with the last process that holds it, and the size of /dev/shm does not limit it.
For each message a notice goes through a pipe, and a counter comes back once the message has been copied out.
"""

import ctypes
import mmap
import os
import select
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from io import FileIO
from typing import NamedTuple, NoReturn

from torch import Tensor

from tokenloom.graphs.run.worker.launch import only_here
from tokenloom.schemas.options.common import MIB

_NOTICE = struct.Struct("4q")
_MOST_ITEMS, _MOST_BYTES, _LEAST_ITEMS = 64, 32 * MIB, 4
"""What is held ready without a `prefetch`: enough small batches to outlast a refill, and a few large ones."""


class Kind(IntEnum):
    EVENT = 0
    ITEM = 1
    LAST = 2


class Message(NamedTuple):
    kind: int
    pickled: bytes
    tensors: Sequence[Tensor] = ()
    """Their values follow one another before the pickle. They are contiguous, and on the CPU."""


class _Memory:
    def __init__(self, file: int) -> None:
        self._file, self.size = file, 0

    def reach(self, end: int) -> None:
        """Maps the file anew if it has grown."""
        if end > self.size:
            self.map = mmap.mmap(self._file, 0)
            self.size, self.address = len(self.map), ctypes.addressof(ctypes.c_char.from_buffer(self.map))


class Outbox:
    """The worker's end. Any of its threads may send."""

    def __init__(self, memory: int, notices: int, taken: int) -> None:
        self.depth: int | None = None
        self._file, self._memory, self._taken = memory, _Memory(memory), taken
        self._notices = only_here(FileIO(notices, "w"))
        self._wait = select.poll()
        self._wait.register(taken, select.POLLIN)
        self._lock, self._unsent = threading.Lock(), deque[Message]()
        self._unread = deque[tuple[int, int, int, bool]]()
        self._free: dict[int, list[int]] = defaultdict(list)
        """Slots by their size, which is a power of two. Memory that is never written takes no room."""
        self._items = self._bytes = self._end = 0

    def send(self, message: Message) -> None:
        """An event does not wait for a thread that is sending, which may be its own, but leaves the work to that."""
        self._unsent.append(message)
        while self._unsent and self._lock.acquire(blocking=message.kind != Kind.EVENT):
            try:
                while self._unsent:
                    self._write(self._unsent.popleft())
            finally:
                self._lock.release()

    def finish(self, message: Message) -> NoReturn:
        """Ends the process with the lock held, so that no thread sends anything after the last message."""
        with self._lock:
            for one in *self._unsent.copy(), message:
                self._write(one)
            os._exit(0)

    def _write(self, message: Message) -> None:
        kind, pickled, tensors = message
        self._take_back()
        while kind != Kind.LAST and self._is_full():
            self._wait.poll()
            self._take_back()
        size = len(pickled) + sum([tensor.nbytes for tensor in tensors])
        room = 1 << size.bit_length()
        start = at = self._free[room].pop() if self._free[room] else self._new_slot(room)
        for tensor in tensors:
            ctypes.memmove(self._memory.address + at, tensor.data_ptr(), tensor.nbytes)
            at += tensor.nbytes
        self._memory.map[at : start + size] = pickled
        self._unread.append((start, room, size, kind == Kind.ITEM))
        self._items, self._bytes = self._items + (kind == Kind.ITEM), self._bytes + size
        self._notices.write(_NOTICE.pack(kind, start, at, start + size))

    def _is_full(self) -> bool:
        if self.depth:
            return self._items >= self.depth
        return self._items >= _MOST_ITEMS or (self._bytes >= _MOST_BYTES and len(self._unread) >= _LEAST_ITEMS)

    def _take_back(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(os.eventfd_read(self._taken)):
                start, room, size, is_item = self._unread.popleft()
                self._free[room].append(start)
                self._items, self._bytes = self._items - is_item, self._bytes - size

    def _new_slot(self, room: int) -> int:
        start, self._end = self._end, self._end + room
        if self._end > self._memory.size:
            os.ftruncate(self._file, 2 * self._end)
            self._memory.reach(self._end)
        return start


class Inbox:
    """The training process's end."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self._notices, self._theirs = only_here(FileIO(reading)), only_here(FileIO(writing, "w"))
        self._file = only_here(FileIO(os.memfd_create("tokenloom-batches")))
        self._taken = only_here(FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)))
        os.set_blocking(reading, False)
        self._wait = select.poll()
        self._wait.register(reading, select.POLLIN)
        self._memory, self._unread = _Memory(self._file.fileno()), deque[tuple[int, ...]]()

    @property
    def far_end(self) -> list[int]:
        """An Outbox's arguments."""
        return [self._file.fileno(), self._theirs.fileno(), self._taken.fileno()]

    def hand_over(self) -> None:
        """Once those are sent."""
        self._theirs.close()

    @property
    def has_item(self) -> bool:
        """Whether the next message is known to be one."""
        return bool(self._unread) and self._unread[0][0] == Kind.ITEM

    def receive(self) -> tuple[int, bytes, int]:
        """A message's kind, its pickle, and its tensors' address, which holds until `release`.

        It raises an EOFError as soon as the worker has ended without a last message, whatever is still unread.
        """
        while True:
            if notices := self._notices.read(256 * _NOTICE.size):
                self._unread.extend(_NOTICE.iter_unpack(notices))
            elif notices is not None and not (self._unread and self._unread[-1][0] == Kind.LAST):
                raise EOFError
            if self._unread:
                break
            self._wait.poll()
        kind, start, middle, end = self._unread.popleft()
        self._memory.reach(end)
        return kind, self._memory.map[middle:end], self._memory.address + start

    def release(self) -> None:
        os.eventfd_write(self._taken.fileno(), 1)

    def close(self) -> None:
        for file in self._notices, self._theirs, self._file, self._taken:
            file.close()
        del self._memory
