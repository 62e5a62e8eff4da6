"""Reading a range of a file's bytes. No file stays open between reads."""

import errno
from contextlib import suppress
from typing import Any

from tokenloom.nodes.storage.cache import Copy, cached
from tokenloom.nodes.storage.places import store_of
from tokenloom.nodes.storage.store import LocalStore
from tokenloom.nodes.storage.web import WebStore
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(len(_LFS_POINTER), 200)
_ANY_OPTIONS = ReadOptions()


def is_local(file: DataFile) -> bool:
    return isinstance(store_of(file.fs, _ANY_OPTIONS), LocalStore)


def read_range(file: DataFile, start: int, stop: int, options: ReadOptions) -> bytes:
    """Exactly the bytes from `start` up to `stop` or the end of the file."""
    if file.size not in _POINTER_SIZES:
        return _read(file, start, min(stop, file.size), options)
    data = _read(file, 0, file.size, options)
    if data.startswith(_LFS_POINTER):
        raise FileError("this is a Git LFS pointer, not the data", "Run: git lfs pull", kind="lfs_pointer").at(file)
    return data[start:stop]


def read_whole(fs: Any, path: str, limit: int, options: ReadOptions) -> bytes:
    """A file that a record names. One that is absent is a FileNotFoundError, and one past `limit` a FileError."""
    store = store_of(fs, options)
    meta: dict[str, Any] = {}
    if isinstance(store, WebStore):
        path, meta = store.without_query(path)
    entry = store.entry(path)
    if entry is None or entry.is_folder:
        raise FileNotFoundError(errno.ENOENT, "No such file", store.url(path))
    file = DataFile(fs, path, store.url(path), entry.size or 0, "bytes", stamp=entry.stamp, meta=meta)
    if file.size > limit:
        raise FileError(f"the file is larger than {limit:,} bytes", kind="too_large").at(file)
    return read_range(file, 0, file.size, options)


def refuse_lfs_pointer(file: DataFile, options: ReadOptions) -> None:
    read_range(file, 0, 0, options)


def _read(file: DataFile, start: int, stop: int, options: ReadOptions) -> bytes:
    if start >= stop:
        return b""
    store = store_of(file.fs, options)
    if file.meta.get("seekable", True) or start == 0:
        parts: list[bytes] = []
        store.copy(file, start, stop, parts.append)
        return b"".join(parts)
    # A server that ignores Range would send all that comes before each read again.
    whole = Copy(file, "stored", file.size, lambda stream: store.copy(file, 0, file.size, stream.write))
    while True:
        path = cached(whole, options)
        with suppress(FileNotFoundError), open(path, "rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)
