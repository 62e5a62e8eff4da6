"""What listing and reading need of a place that holds files, and how the local disk and fsspec provide it."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tokenloom.nodes.storage.retry import call, retried
from tokenloom.schemas.errors import ReadError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, ReadOptions

Write = Callable[[bytes], Any]
REMOTE_CHUNK = 4 * MIB


class Entry(NamedTuple):
    path: str
    is_folder: bool
    size: int | None = None
    """None where a folder's listing does not tell."""
    stamp: str | None = None
    seekable: bool = True


def changed(file: DataFile, how: str) -> ReadError:
    return ReadError(f"{file.url}: the file changed during the run ({how}). Restore it, or start a new run.")


def check_same(file: DataFile, now: Entry | None) -> None:
    if now is None:
        raise changed(file, "it is gone")
    if now.size not in (None, file.size):
        raise changed(file, f"it had {file.size:,} bytes and has {now.size:,}")
    if now.stamp and file.stamp and now.stamp != file.stamp:
        raise changed(file, "it was written again")


class Store:
    """Any fsspec file system. Its own `glob` and `find` pass over errors, which would lose files."""

    def __init__(self, fs: Any, options: ReadOptions) -> None:
        self.fs, self.options = fs, options

    def url(self, path: str) -> str:
        """How messages name a path."""
        return str(self.fs.unstrip_protocol(path))

    def name(self, path: str) -> str:
        return path.rstrip("/").rpartition("/")[2]

    def entry(self, path: str) -> Entry | None:
        self.fs.invalidate_cache(path)
        with suppress(FileNotFoundError, NotADirectoryError):
            return _described(self._ask("info", path, self.options.read_timeout))._replace(path=path)
        return None

    def children(self, folder: str) -> list[Entry]:
        # A folder of a million files takes a thousand requests.
        listed = map(_described, self._ask("ls", folder, 10 * self.options.read_timeout, detail=True))
        return [entry for entry in listed if entry.path.strip("/") != folder.strip("/")]

    def copy(self, file: DataFile, start: int, stop: int, write: Write) -> None:
        """Writes exactly those bytes, or raises."""
        for at in range(start, stop, REMOTE_CHUNK):
            write(self._piece(file, at, min(at + REMOTE_CHUNK, stop)))
        if "revision" not in file.meta:
            check_same(file, self.entry(file.path))

    def _piece(self, file: DataFile, start: int, stop: int) -> bytes:
        data = bytearray()

        def attempt() -> bytes:
            try:
                span = {"start": start + len(data), "end": stop}
                data.extend(call(self.fs, "cat_file", self.options.read_timeout, file.path, **span))
                if len(data) != stop - start:
                    raise OSError(f"the reply ends at byte {start + len(data):,}, not {stop:,}")
            except TimeoutError:
                raise
            except Exception:
                check_same(file, self.entry(file.path))
                del data[: len(data) if len(data) > stop - start else 0]
                raise
            return bytes(data)

        return retried(attempt, file.url, self.options, data.__len__)

    def _ask(self, method: str, path: str, seconds: float, **keywords: Any) -> Any:
        return retried(lambda: call(self.fs, method, seconds, path, **keywords), self.url(path), self.options)


def _described(info: dict[str, Any]) -> Entry:
    stamp = next((str(info[key]).strip('"') for key in ("ETag", "etag", "mtime") if info.get(key)), None)
    return Entry(info["name"].rstrip("/"), info["type"] == "directory", info.get("size"), stamp)


class LocalStore(Store):
    """Follows links, as fsspec does not."""

    def url(self, path: str) -> str:
        return path.removeprefix(os.getcwd() + "/")

    def entry(self, path: str) -> Entry | None:
        try:
            found = os.stat(path or "/")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(path, stat.S_ISDIR(found.st_mode), found.st_size, str(found.st_mtime_ns))

    def children(self, folder: str) -> list[Entry]:
        paths = [f"{folder}/{name}" for name in os.listdir(folder or "/")]
        entries = [self.entry(path) or Entry(path, is_folder=False) for path in paths]
        return [entry for entry in entries if not (entry.is_folder and _links_to_ancestor(entry.path))]

    def copy(self, file: DataFile, start: int, stop: int, write: Write) -> None:
        def attempt() -> bytes:
            with open(file.path, "rb") as stream:
                stream.seek(start)
                return stream.read(stop - start)

        # A mounted file system fails now and then too.
        with suppress(FileNotFoundError):
            write(retried(attempt, file.url, self.options))
        check_same(file, self.entry(file.path))


def _links_to_ancestor(path: str) -> bool:
    real = os.path.realpath
    return os.path.islink(path) and f"{real(os.path.dirname(path))}/".startswith(f"{real(path)}/")
