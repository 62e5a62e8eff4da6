"""A file's stored bytes, in chunks."""

import os

from tokenloom.nodes.core.node import Node, State
from tokenloom.nodes.core.threads import stop_if_cancelled
from tokenloom.nodes.storage.listing import find_files
from tokenloom.nodes.storage.ranges import is_local, read_range
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk
from tokenloom.schemas.options.common import MIB, ReadOptions

_LOCAL_CHUNK = MIB // 4
_REMOTE_CHUNK = 4 * MIB


class Read(Node[Chunk]):
    """Reads one file, or anything fsspec opens, from `start`. The reader expects to want no more after `stop`."""

    gives = Chunk

    def __init__(
        self,
        file: DataFile | str | os.PathLike[str],
        options: ReadOptions | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        super().__init__()
        self._options = options or ReadOptions()
        files = [file] if isinstance(file, DataFile) else find_files(file, self._options)
        if len(files) != 1:
            raise OptionError(f"Read takes one file, but {file} holds {len(files)}. Use graphs.build for many.")
        self.file, self._start = files[0], start
        self._chunk_bytes = _LOCAL_CHUNK if is_local(self.file) else _REMOTE_CHUNK
        if stop is not None:
            # A little more than the range, since its last record usually runs past it.
            self._chunk_bytes = min(self._chunk_bytes, stop - start + (16 << 10))

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._offset: int = initial_state["offset"] if initial_state else self._start

    def get_state(self) -> State:
        return {"offset": self._offset}

    def next(self) -> Chunk:
        if self._offset >= self.file.size:
            raise StopIteration
        stop_if_cancelled()
        data = read_range(self.file, self._offset, self._offset + self._chunk_bytes, self._options)
        self._offset += len(data)
        return self.checked(Chunk(data, self.file))
