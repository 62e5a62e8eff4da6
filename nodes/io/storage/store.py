"""What listing and reading need of a place that holds files, and how the local disk and fsspec provide it."""

import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

from fsspec import AbstractFileSystem
from msgspec import Struct, structs

from tokenloom.nodes.io.storage.retry import call, retried, wait_asked_for
from tokenloom.schemas.errors import ReadError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, ReadOptions

T = TypeVar("T")
Write = Callable[[bytes], Any]

WILDCARD = re.compile(r"[*?\[]")
REMOTE_CHUNK = 4 * MIB
_SHORTEST_PIECE = 64 << 10
_NAMES_WORTH_A_LISTING = 8


class Entry(Struct, frozen=True, gc=False):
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

    query = ""
    """Sent with each request but no part of a file's name, since that of a signed URL is secret and expires."""

    def __init__(self, fs: Any, options: ReadOptions) -> None:
        self.fs, self.options = fs, options
        self._known: dict[Any, Any] = {}
        self._listings: dict[str, dict[str, Entry]] = {}
        self._piece_bytes = REMOTE_CHUNK

    def located(self, path: str) -> str:
        """The path by which it knows what the user wrote."""
        return path

    def revision(self, path: str) -> str | None:
        """The version that a located path names, if it can never change."""
        return None

    def file(self, path: str, entry: Entry, format: str) -> DataFile:
        file = DataFile(self.fs, path, self.url(path), entry.size or 0, format, stamp=entry.stamp)
        file.revision, file.query, file.seekable = self.revision(path), self.query, entry.seekable
        return file

    def url(self, path: str) -> str:
        """How messages name a path."""
        return str(self.fs.unstrip_protocol(path))

    def name(self, path: str) -> str:
        return path.rstrip("/").rpartition("/")[2]

    def remembered(self, key: Any, ask: Callable[[], T]) -> T:
        """A store serves one listing or one read, so what it remembers is never old."""
        if key not in self._known:
            self._known[key] = ask()
        return cast(T, self._known[key])

    def entry(self, path: str) -> Entry | None:
        folder, _, name = path.rpartition("/")
        if folder in self._listings and name not in ("", ".", ".."):
            return self._listings[folder].get(path)
        return self.remembered(path, lambda: self.current(path))

    def expect(self, paths: Iterable[str]) -> None:
        """Prepares for an `entry` of each. Where a folder holds many of them, it is listed."""
        for folder, names in Counter(path.rpartition("/")[0] for path in paths).items():
            if names >= _NAMES_WORTH_A_LISTING and not WILDCARD.search(folder):
                with suppress(OSError):  # Whoever may read files may not be allowed to list them.
                    self.listing(folder)

    def expect_below(self, folder: str, only: Iterable[Entry] | None = None) -> None:
        """Prepares for a walk through a folder, or `only` through some of its children."""

    def current(self, path: str) -> Entry | None:
        """Asks the storage, whatever is remembered."""
        self.fs.invalidate_cache(path)
        with suppress(FileNotFoundError, NotADirectoryError):
            return structs.replace(_described(self._ask("info", path, self.options.read_timeout)), path=path)
        return None

    def children(self, folder: str) -> list[Entry]:
        return list(self.listing(folder).values())

    def listing(self, folder: str) -> dict[str, Entry]:
        if folder not in self._listings:
            self._listings[folder] = {f"{folder}/{self.name(one.path)}": one for one in self._children(folder)}
        return self._listings[folder]

    def _children(self, folder: str) -> list[Entry]:
        self.fs.invalidate_cache(folder)
        # A folder of a million files takes a thousand requests.
        listed = map(_described, self._ask("ls", folder, 10 * self.options.read_timeout, detail=True))
        # In a bucket, an empty object may have a folder's name. The folder comes last, and so stands.
        inside = (entry for entry in listed if entry.path.strip("/") != folder.strip("/"))
        return sorted(inside, key=lambda entry: entry.is_folder)

    def copy(self, file: DataFile, start: int, stop: int, write: Write) -> None:
        """Writes exactly those bytes, or raises."""
        for at in range(start, stop, REMOTE_CHUNK):
            write(self._piece(file, at, min(at + REMOTE_CHUNK, stop)))
        self._check(file)

    def _check(self, file: DataFile) -> None:
        if file.revision is None:
            check_same(file, self.current(file.path))

    def _piece(self, file: DataFile, start: int, stop: int) -> bytes:
        data = bytearray()

        def attempt() -> bytes:
            while (at := start + len(data)) < stop:
                end = min(stop, at + self._piece_bytes)
                try:
                    self._fetch(file, at, end, data.extend)
                    if (reached := start + len(data)) != end:
                        del data[at - start if reached > end else len(data) :]
                        raise OSError(f"the reply ends at byte {reached:,}, not {end:,}")
                except TimeoutError:
                    # Most backends give all of a range or nothing, and a slow link may manage a shorter one.
                    self._piece_bytes = max(_SHORTEST_PIECE, self._piece_bytes // 4)
                    raise
                except Exception as error:
                    if wait_asked_for(error) <= 0:
                        self._check(file)
                    raise
            return bytes(data)

        return retried(attempt, file.url, self.options, data.__len__)

    def _fetch(self, file: DataFile, start: int, stop: int, write: Write) -> None:
        # A backend without a `cat_file` of its own opens the file, and would read far ahead.
        opens = not self.fs.async_impl and type(self.fs).cat_file is AbstractFileSystem.cat_file
        exact = {"cache_type": "none"} if opens else {}
        write(call(self.fs, "cat_file", self.options.read_timeout, file.path, start=start, end=stop, **exact))

    def _ask(self, method: str, path: str, seconds: float, **keywords: Any) -> Any:
        return retried(lambda: call(self.fs, method, seconds, path, **keywords), self.url(path), self.options)


def _described(info: dict[str, Any]) -> Entry:
    stamp = next((str(info[key]).strip('"') for key in ("ETag", "etag", "mtime") if info.get(key)), None)
    return Entry(info["name"].rstrip("/"), info["type"] == "directory", info.get("size"), stamp)


class LocalStore(Store):
    """Follows links, as fsspec does not."""

    def url(self, path: str) -> str:
        return path.removeprefix(os.getcwd() + "/")

    def expect(self, paths: Iterable[str]) -> None:
        pass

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
            # With a buffer, opening takes three times as long. Without, a read may stop short.
            with open(file.path, "rb", buffering=0) as stream:
                stream.seek(start)
                data = stream.read(stop - start)
                while (left := stop - start - len(data)) and (more := stream.read(left)):
                    data += more
                return data

        # A mounted file system fails now and then too.
        with suppress(FileNotFoundError):
            write(retried(attempt, file.url, self.options))
        check_same(file, self.entry(file.path))


def _links_to_ancestor(path: str) -> bool:
    real = os.path.realpath
    return os.path.islink(path) and f"{real(os.path.dirname(path))}/".startswith(f"{real(path)}/")
