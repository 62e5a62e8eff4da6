"""Reading a range of a file's bytes. No file stays open between reads."""

import errno
from functools import partial
from pathlib import Path
from typing import Any, cast

from tokenloom.nodes.io.storage.cache import Copy, cached
from tokenloom.nodes.io.storage.hub import HubStore
from tokenloom.nodes.io.storage.pieces import Pieces
from tokenloom.nodes.io.storage.places import is_disk, store_of
from tokenloom.nodes.io.storage.store import Store
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(len(_LFS_POINTER), 200)


def is_local(file: DataFile) -> bool:
    return is_disk(file.fs)


def read_range(file: DataFile, start: int, stop: int, options: ReadOptions, *, peek: bool = False) -> bytes:
    """Exactly the bytes from `start` up to `stop` or the end of the file. With `peek`, they will be read again."""
    if file.size not in _POINTER_SIZES:
        return _read(file, start, min(stop, file.size), options, peek)
    data = _read(file, 0, file.size, options)
    if data.startswith(_LFS_POINTER):
        raise FileError("this is a Git LFS pointer, not the data", "Run: git lfs pull", kind="lfs_pointer").at(file)
    return data[start:stop]


def read_named(fs: Any, path: str, part: slice, limit: int, options: ReadOptions) -> bytes:
    """Of a file that a record names. One that is absent is a FileNotFoundError, and one past `limit` a FileError."""
    store = store_of(fs, path, options)
    # To find one file, a HubStore would list its whole folder.
    store = Store(fs, options) if isinstance(store, HubStore) else store
    path = store.located(path)
    entry = store.entry(path)
    if entry is None or entry.is_folder:
        raise FileNotFoundError(errno.ENOENT, "No such file", store.url(path))
    file = store.file(path, entry, "bytes")
    if file.size > limit:
        raise FileError(f"the file is larger than {limit:,} bytes", kind="too_large").at(file)
    return read_range(file, *part.indices(file.size)[:2], options)


def refuse_lfs_pointer(file: DataFile, options: ReadOptions) -> None:
    read_range(file, 0, 0, options)


def pieces_of(file: DataFile) -> Pieces | None:
    """None for a file that is not fetched ahead."""
    return cast(Pieces | None, file.pieces) if file.seekable else None


def fetch_ahead(file: DataFile, start: int, stop: int, options: ReadOptions, *, if_room: bool = False) -> None:
    """Starts on a range that will be read next or, with `if_room`, later."""
    if (pieces := pieces_of(file)) and (pieces.has_room or not if_room):
        pieces.start(file, start, min(stop, file.size), partial(_fetch, file, options))


def _read(file: DataFile, start: int, stop: int, options: ReadOptions, peek: bool = False) -> bytes:
    if start >= stop:
        return b""
    if pieces := pieces_of(file):
        return pieces.read(file, start, stop, partial(_fetch, file, options), peek)
    return _fetch(file, options, start, stop)


def _fetch(file: DataFile, options: ReadOptions, start: int, stop: int) -> bytes:
    store = store_of(file.fs, file.path, options)
    if file.seekable or start == 0:
        parts: list[bytes] = []
        store.copy(file, start, stop, parts.append)
        return b"".join(parts)
    # A server that ignores Range would send all that comes before each read again.
    whole = Copy(file, "stored", file.size, lambda stream: store.copy(file, 0, file.size, stream.write))

    def read(path: Path) -> bytes:
        with path.open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    return cached(whole, options, read)
