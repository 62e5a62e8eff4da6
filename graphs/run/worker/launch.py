"""Starting this process's one server, and asking it for workers."""

import atexit
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_open_ends: WeakSet[Any] = WeakSet()


def only_here(end: T) -> T:
    """A fork of this process closes it. Otherwise the other side would not notice that this process is gone."""
    _open_ends.add(end)
    return end


def socket_pair() -> tuple[socket.socket, socket.socket]:
    here, there = socket.socketpair(type=socket.SOCK_SEQPACKET)
    here.setblocking(True)  # Whatever setdefaulttimeout says.
    there.setblocking(True)
    return only_here(here), only_here(there)


class _Server:
    def __init__(self) -> None:
        self.requests, theirs = socket_pair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        script = [sys.executable, *flags, "-P", "-u", str(Path(__file__).with_name("server.py"))]
        with theirs:
            # In a process group of its own, it gets no Ctrl-C from the terminal.
            self._process = subprocess.Popen(
                [*script, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        """Its workers die with it. In a fork it does nothing, since the server is not that process's child."""
        self.requests.close()
        self._process.kill()
        self._process.wait()


_server: _Server | None = None


def request(name: bytes, files: Sequence[int]) -> None:
    """It does not wait. A server that has died is replaced."""
    global _server
    if _server:
        with suppress(ConnectionError):
            socket.send_fds(_server.requests, [name], files, socket.MSG_NOSIGNAL)
            return
        _server.stop()
    _server = _Server()
    socket.send_fds(_server.requests, [name], files, socket.MSG_NOSIGNAL)


def _forget() -> None:
    global _server
    _server = None
    for end in _open_ends:
        end.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget)
