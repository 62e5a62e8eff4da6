"""Ranges of a source's remote files that are fetched ahead of their readers, so that none waits for a round trip."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tokenloom.nodes.core.background import Background, Task
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB

Fetch = Callable[[int, int], bytes]

_ROOM = 64 * MIB
"""Beyond it, only what is needed next is fetched."""
_MOST_AHEAD = 512 * MIB
"""Beyond it, the oldest pieces are taken for abandoned."""
_MOST_KEPT = 32 * MIB
_LARGEST_KEPT = MIB


@dataclass(eq=False)
class _Piece:
    file: DataFile
    start: int
    stop: int
    task: Task[bytes]
    unread: int


class Pieces:
    """A piece goes once it is read. The latest starts and ends of files stay: headers and footers are read twice."""

    def __init__(self) -> None:
        self.background, self._lock = Background(), threading.RLock()
        self._of_file: dict[DataFile, list[_Piece]] = {}
        self._ahead, self._kept = _Shelf(_MOST_AHEAD), _Shelf(_MOST_KEPT)

    @property
    def has_room(self) -> bool:
        return self._ahead.size < _ROOM

    def start(self, file: DataFile, start: int, stop: int, fetch: Fetch) -> None:
        with self._lock:
            self._covering(file, start, stop, lambda *span: self.background.start(partial(fetch, *span)))

    def read(self, file: DataFile, start: int, stop: int, fetch: Fetch, peek: bool) -> bytes:
        with self._lock:
            pieces = self._covering(file, start, stop, lambda *span: Task(partial(fetch, *span)))
        return b"".join(self._take(one, max(start, one.start), min(stop, one.stop), peek) for one in pieces)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Another process fetches its own."""
        return Pieces, ()

    def close(self) -> None:
        """Later reads start afresh."""
        with self._lock:
            self.background.close()
            self.background = Background()
            self._of_file, self._ahead, self._kept = {}, _Shelf(_MOST_AHEAD), _Shelf(_MOST_KEPT)

    def _covering(self, file: DataFile, at: int, stop: int, task_of: Callable[[int, int], Task[bytes]]) -> list[_Piece]:
        """The pieces that hold a range, with new ones for its gaps. One that failed earlier gets another try."""
        for piece in [piece for piece in self._of_file.get(file, ()) if piece.task.has_failed]:
            self._drop(piece)
        found = []
        while at < stop:
            later = (piece for piece in self._of_file.get(file, ()) if piece.stop > at)
            first = min(later, key=lambda piece: piece.start, default=None)
            if first is None or first.start > at:
                end = min(stop, first.start) if first else stop
                first = _Piece(file, at, end, task_of(at, end), end - at)
                self._of_file.setdefault(file, []).append(first)
                self._put(first, self._ahead)
            found.append(first)
            at = first.stop
        return found

    def _take(self, piece: _Piece, start: int, stop: int, peek: bool) -> bytes:
        data = piece.task.result()[start - piece.start : stop - piece.start]
        with self._lock:
            piece.unread -= 0 if peek else stop - start
            if piece.unread <= 0 and self._ahead.remove(piece):
                at_an_end = piece.start == 0 or piece.stop == piece.file.size
                if at_an_end and piece.stop - piece.start <= _LARGEST_KEPT:
                    self._put(piece, self._kept)
                else:
                    self._drop(piece)
        return data

    def _put(self, piece: _Piece, shelf: "_Shelf") -> None:
        shelf.add(piece)
        for old in shelf.excess():
            self._drop(old)

    def _drop(self, piece: _Piece) -> None:
        self._ahead.remove(piece)
        self._kept.remove(piece)
        self._of_file[piece.file].remove(piece)
        if not self._of_file[piece.file]:
            del self._of_file[piece.file]


class _Shelf:
    """Pieces, the oldest first."""

    def __init__(self, most: int) -> None:
        self.size, self._most = 0, most
        self._pieces: dict[_Piece, int] = {}

    def add(self, piece: _Piece) -> None:
        self._pieces[piece] = piece.stop - piece.start
        self.size += self._pieces[piece]

    def remove(self, piece: _Piece) -> bool:
        size = self._pieces.pop(piece, 0)
        self.size -= size
        return size > 0

    def excess(self) -> Iterator[_Piece]:
        """The caller removes each."""
        while self.size > self._most:
            yield next(iter(self._pieces))
