"""Decompression that notices a truncated file, which the libraries' own readers may not."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Stage, State
from tokenloom.nodes.io.read.codecs import CODEC_ERRORS, CODECS, Decompressor
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Chunk

_CHUNK_BYTES = 1 << 20
_REMEDY = "Download or write the file again."
_LESS_MEMORY = "Give the process more memory, or compress the file with a smaller window: a lower level, and no --long."


class Decompress(Stage[Chunk, Chunk]):
    """Decompresses one file as its name says, across any number of frames, in chunks of bounded size.

    An archive cannot seek, so a restore decompresses the consumed part again and discards it.
    """

    takes = gives = Chunk
    _file: DataFile

    def __init__(self, source: BaseNode[Chunk], start: int = 0, *, chunk_bytes: int | None = None) -> None:
        super().__init__(source)
        self._start, self._chunk_bytes = start, min(chunk_bytes or _CHUNK_BYTES, _CHUNK_BYTES)

    def restore(self, state: State | None) -> None:
        self._offset: int = state["offset"] if state else self._start
        self._to_discard = self._offset
        self._codec: Decompressor | None = None
        self._unread, self._follows_member = b"", False

    def get_state(self) -> State:
        return {"offset": self._offset}

    def next(self) -> Chunk:
        while True:
            data = self._more()
            discarded = min(self._to_discard, len(data))
            self._to_discard -= discarded
            if len(data) > discarded:
                self._offset += len(data) - discarded
                return self.checked(Chunk(data[discarded:], self._file))

    def _more(self) -> bytes:
        data = self._input() if self._codec is None or self._codec.needs_input else b""
        compression = self._file.compression
        if compression is None:
            return data
        if self._codec is None:
            # gzip and xz allow zeros after a member.
            data = data.lstrip(b"\0") if compression in ("gzip", "xz") and self._follows_member else data
            if not data:
                return b""
            self._codec = CODECS[compression]()
        try:
            data = self._codec.decompress(data, self._chunk_bytes)
        except MemoryError:
            problem = f"memory ran out while the {compression} archive was decompressed"
            raise FileError(problem, _LESS_MEMORY, kind="out_of_memory").at(self._file) from None
        except CODEC_ERRORS as error:
            problem = f"the file is corrupt or is not {compression} ({error})"
            raise FileError(problem, _REMEDY, kind="corrupt_archive").at(self._file) from None
        if self._codec.eof:
            self._unread, self._codec, self._follows_member = self._codec.unused_data, None, True
        return data

    def _input(self) -> bytes:
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        try:
            chunk = self.pull()
        except StopIteration:
            if self._codec is None:
                raise
            problem = f"the {self._file.compression} archive is truncated"
            raise FileError(problem, _REMEDY, kind="truncated_archive").at(self._file) from None
        self._file = chunk.file
        return chunk.data
