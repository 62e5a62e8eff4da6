"""A folder of local copies, of bounded size, that any number of ranks share."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar
from uuid import uuid4

from filelock import FileLock, Timeout

from tokenloom.nodes.io.storage.writing import DISK_FULL
from tokenloom.schemas.errors import OptionError, ReadError, TokenloomError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

T = TypeVar("T")

_THIS_PROCESS = uuid4().hex


class Copy(NamedTuple):
    """Something made from a file."""

    file: DataFile
    part: str
    """Tells apart the copies of one file."""
    size: int
    """About how many bytes it takes."""
    write: Callable[[BinaryIO], object]


def cached(copy: Copy, options: ReadOptions, read: Callable[[Path], T]) -> T:
    """What `read` makes of the copy's path. One rank writes the copy while the others wait, and any may evict it."""
    file = copy.file
    # Where storage tells no version, an older copy of the same size could be of other content.
    version = file.stamp or file.revision or _THIS_PROCESS
    key = sha256(repr((file.fs.protocol, file.path, file.size, version, copy.part)).encode()).hexdigest()[:32]
    path = _folder(options) / f"{key}.shard"
    while True:
        if not mark_used(str(path)):
            with _naming_the_folder(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(_lock_of(path)):
                    if not path.exists():
                        _write(copy, path, options)
        with suppress(FileNotFoundError):  # Another rank evicted it at once.
            return read(path)


@contextmanager
def _naming_the_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except TokenloomError:
        raise
    except OSError as error:
        if not error.errno:
            raise
        full = " Or free some space, or lower cache_bytes to what the disk holds." * (error.errno in DISK_FULL)
        problem = f"The cache in {folder} cannot be written ({error.strerror})"
        raise ReadError(f"{problem}. Pass another cache_dir.{full}") from None


def mark_used(path: str) -> bool:
    """Whether the copy is still there."""
    try:
        os.utime(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError:  # Another user wrote it, or may alone look into the folder.
        return os.path.exists(path)
    return True


def _folder(options: ReadOptions) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenloom")
    return Path(options.cache_dir or os.environ.get("TOKENLOOM_CACHE") or default, "shards").expanduser()


def _write(copy: Copy, path: Path, options: ReadOptions) -> None:
    draft = path.with_suffix(f".{uuid4().hex}.draft")
    try:
        with draft.open("wb") as stream:
            _make_room(copy.file, stream, copy.size, options)
            copy.write(stream)
            _make_room(copy.file, stream, stream.tell(), options)
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):  # A machine that cannot see this one's lock has evicted it.
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_room(file: DataFile, draft: BinaryIO, size: int, options: ReadOptions) -> None:
    """Evicts the copies used longest ago, and gives the draft its size so that other ranks count it."""
    if size > options.cache_bytes:
        problem = f"a shard of {size:,} bytes does not fit in cache_bytes={options.cache_bytes:,}"
        raise OptionError(f"{file.url}: {problem}. Raise that option.")
    folder, own_lock = _folder(options), _lock_of(Path(draft.name))
    with FileLock(folder / "folder.lock"):
        held = []
        for entry in os.scandir(folder):
            if entry.name.endswith((".shard", ".draft")) and entry.path != draft.name:
                with suppress(FileNotFoundError):
                    held.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry.path)))
        excess = size + sum(taken for _, taken, _ in held) - options.cache_bytes
        for _, taken, path in sorted(held):
            if excess > 0 and not _is_being_written(path, own_lock):
                path.unlink(missing_ok=True)
                if _lock_of(path) != own_lock:
                    _lock_of(path).unlink(missing_ok=True)
                excess -= taken
        draft.truncate(size)


def _is_being_written(path: Path, own_lock: Path) -> bool:
    """A draft is left behind when its writer is killed, as a worker is whenever its loader stops."""
    if path.suffix != ".draft" or _lock_of(path) == own_lock:
        return False
    try:
        with FileLock(_lock_of(path), timeout=0):
            return False
    except Timeout:
        return True


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.lock")
