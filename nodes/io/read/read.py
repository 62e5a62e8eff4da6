"""A file's stored bytes, in chunks."""

import os
from typing import Any

from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.io.storage.ranges import fetch_ahead, is_local, read_range
from tokenloom.nodes.io.storage.store import REMOTE_CHUNK
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk
from tokenloom.schemas.options.common import MIB, ReadOptions
from tokenloom.schemas.options.parsing import parse_options, values_of

_LOCAL_CHUNK = MIB // 4
_FIRST_REMOTE_CHUNK = 3 * MIB // 4
"""Enough for a block, and little enough to fetch for many files before their turn."""
_CHUNKS_AHEAD = 4
_LEAST_OVERRUN, _MOST_OVERRUN = 256, 16 << 10


class FromOffset(Node[Chunk]):
    """Its state is the next byte, so one kind of reader can go on from another's."""

    gives = Chunk

    def __init__(self, file: DataFile, start: int) -> None:
        super().__init__()
        self.file, self._start = file, start

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._offset: int = initial_state["offset"] if initial_state else self._start

    def get_state(self) -> State:
        return {"offset": self._offset}


class Read(FromOffset):
    """Reads one file, or anything fsspec opens, from `start`. The reader expects to want no more after `stop`.

    The keywords are the graphs' options of the same names, with the same defaults.
    """

    def __init__(
        self,
        file: DataFile | str | os.PathLike[str],
        options: ReadOptions | None = None,
        start: int = 0,
        stop: int | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        read_timeout: float | None = None,
        retry_seconds: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._options = with_keywords(
            options or ReadOptions(),
            storage_options=storage_options,
            read_timeout=read_timeout,
            retry_seconds=retry_seconds,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
        )
        super().__init__(file if isinstance(file, DataFile) else _file_at(file, self._options), start)
        self._is_local = is_local(self.file)
        # A little more than the range, since its last record usually runs past it.
        self._overrun = _MOST_OVERRUN
        if stop is not None and not self._is_local:
            self._overrun = min(_MOST_OVERRUN, max(_LEAST_OVERRUN, (stop - start) // 32))
        self._end = self.file.size if stop is None else stop + self._overrun

    def fetch_ahead(self) -> None:
        """Starts on the first chunk of a remote file."""
        fetch_ahead(self.file, self._start, self._chunk_end(self._start), self._options, if_room=True)

    def next(self) -> Chunk:
        if self._offset >= self.file.size:
            raise StopIteration
        stop = at = self._chunk_end(self._offset)
        for number in range(0 if self._is_local else _CHUNKS_AHEAD):
            if at < self._end:
                fetch_ahead(self.file, at, at := self._chunk_end(at), self._options, if_room=number > 0)
        data = read_range(self.file, self._offset, stop, self._options)
        self._offset += len(data)
        return self.checked(Chunk(data, self.file))

    def _chunk_end(self, at: int) -> int:
        most = _LOCAL_CHUNK if self._is_local else _FIRST_REMOTE_CHUNK if at == self._start else REMOTE_CHUNK
        # Past the expected end, each chunk doubles what was read beyond it.
        return at + min(most, self._end - at if at < self._end else max(self._overrun, at - self._end))


def _file_at(path: str | os.PathLike[str], options: ReadOptions) -> DataFile:
    # Listing asks the formats for their suffixes, and they read through this module.
    from tokenloom.nodes.io.storage.listing import find_files

    if len(files := find_files(path, options)) != 1:
        raise OptionError(f"Read takes one file, but {path} holds {len(files)}. Use graphs.build for many.")
    return files[0]


def with_keywords(options: ReadOptions, **keywords: Any) -> ReadOptions:
    """The options with each keyword that is not None, checked as a graph's options are."""
    given = {name: value for name, value in keywords.items() if value is not None}
    return parse_options(type(options), values_of(options) | given) if given else options
