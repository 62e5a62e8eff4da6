"""Random access to a file's content through a memory map: of the file itself, or of its copy in the cache."""

import hashlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from tokenloom.nodes.core.ledger import tell
from tokenloom.nodes.io.read.codecs import CODECS
from tokenloom.nodes.io.read.content import chunks_of
from tokenloom.nodes.io.read.faults import check_shard_size, damaged
from tokenloom.nodes.io.storage.cache import Copy, cached, mark_used
from tokenloom.nodes.io.storage.ranges import is_local, read_range, refuse_lfs_pointer
from tokenloom.nodes.io.storage.store import LocalStore, check_same
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

T = TypeVar("T")
Parse = Callable[[pa.Buffer], T]
"""Makes what is kept with a map. With the file, it is the key by which the map is found again."""

_MOST_MAPS = 4096
_SWEEP_SECONDS = 1.0
_OF_XXHASH = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32")
_OF_HASHLIB = ("sha1", "sha256", *sorted(name for name in hashlib.algorithms_guaranteed if "shake" not in name))


class _Maps:
    """The maps used last. None holds a file descriptor."""

    def __init__(self) -> None:
        self._held: OrderedDict[Any, tuple[str, Any]] = OrderedDict()
        self._lock, self._swept = threading.Lock(), 0.0

    def get(self, key: Any) -> tuple[str, Any] | None:
        with suppress(KeyError), self._lock:
            self._held.move_to_end(key)
            return self._held[key]
        return None

    def add(self, key: Any, path: str, parse: Parse[T]) -> T:
        with pa.memory_map(os.fsencode(path)) as source:
            buffer = source.read_buffer()
        value = parse(buffer)
        with self._lock:
            self._held[key] = path, value
            if len(self._held) > _MOST_MAPS:
                self._held.popitem(last=False)
            # An evicted copy keeps its space on the disk for as long as it is mapped.
            if time.monotonic() > self._swept + _SWEEP_SECONDS:
                self._held = OrderedDict(item for item in self._held.items() if os.path.exists(item[1][0]))
                self._swept = time.monotonic()
        return value


_maps = _Maps()


def is_direct(file: DataFile) -> bool:
    return is_local(file) and not file.compression


def mapped(file: DataFile, options: ReadOptions, parse: Parse[T], size: int | None = None) -> T:
    """What `parse` makes of the file's content. `size` is that of the content, if it is compressed and known."""
    if not is_direct(file):
        copy = Copy(file, "content", size or file.size, partial(_write_content, file, options, size))
        return mapped_copy(copy, options, parse)
    check_unchanged([file], options)
    if held := _maps.get((file, parse)):
        value: T = held[1]
        return value
    refuse_lfs_pointer(file, options)
    return _maps.add((file, parse), file.path, parse)


def mapped_copy(copy: Copy, options: ReadOptions, parse: Parse[T]) -> T:
    key = copy.file, copy.part, parse
    if (held := _maps.get(key)) and mark_used(held[0]):
        value: T = held[1]
        return value
    check_shard_size(copy.file, copy.size, options)
    return cached(copy, options, lambda path: _maps.add(key, str(path), parse))


def _write_content(file: DataFile, options: ReadOptions, size: int | None, stream: BinaryIO) -> None:
    listed = file.shard.raw_data.hashes if file.shard else {}
    name, check = _quickest_hash(file, listed) or ("", None)
    for data in _content(file, options, size):
        check_shard_size(file, stream.tell() + len(data), options)
        if check:
            check.update(data)
        stream.write(data)
    if check and check.hexdigest() != listed[name]:
        raise damaged(file, f"its {name} hash is not the one in index.json")


def _content(file: DataFile, options: ReadOptions, size: int | None) -> Iterator[bytes]:
    if file.compression in (None, *CODECS):
        yield from (chunk.data for chunk in chunks_of(file, options))
        return
    # MDS also allows these two, and tells their size.
    stored = read_range(file, 0, file.size, options)
    try:
        yield pa.decompress(stored, size, "brotli" if file.compression == "br" else file.compression)
    except (ValueError, OSError) as error:
        raise damaged(file, error) from None


def check_unchanged(files: Iterable[DataFile], options: ReadOptions) -> None:
    """To touch the map of a file that has shrunk kills the process."""
    for file in filter(is_direct, files):
        check_same(file, LocalStore(file.fs, options).entry(file.path))


def _quickest_hash(file: DataFile, listed: dict[str, str]) -> tuple[str, Any] | None:
    """Its name and a fresh hash object, of those that a dataset lists for the file's content."""
    for name in (*(_OF_XXHASH if listed and find_spec("xxhash") else ()), *_OF_HASHLIB):
        if name in listed:
            return name, getattr(import_module("xxhash") if name in _OF_XXHASH else hashlib, name)()
    if listed:
        tell("hashes", f"The hashes of {file.url} are not checked. For those named xxh, run: pip install xxhash")
    return None
