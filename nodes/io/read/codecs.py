"""Decompressors with one interface. Each takes one frame or member and can limit its output."""

import bz2
import lzma
import threading
from collections.abc import Callable
from contextlib import suppress
from gzip import BadGzipFile
from typing import Any, Protocol

import zstandard
from isal import igzip_lib

_LARGEST_WINDOW = 1 << 31
"""What files made with `zstd --long=31` need."""
_LEAST_OUTPUT = 32 << 10
_BYTES_THAT_TELL_THE_HEADER_SIZE = 5
_BLOCK_HEADER_BYTES = 3
_ONE_BYTE_REPEATED = 1

_MAGIC = b"\x1f\x8b"
_FIXED_BYTES = 10
_HAS_CHECKSUM, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 2, 4, 8, 16
_LONGEST_HEADER = 1 << 20
"""The format sets no limit to a name or comment, and one that never ends must not fill the memory."""


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _ZstdFrame:
    """`zstandard` gives all that its input holds, which may be thousands of times its size.

    But a frame is a chain of blocks, each of which starts with its stored size and gives at most 128 KiB. So the input
    is handed over a few blocks at a time.
    """

    def __init__(self) -> None:
        self._decoder = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW).decompressobj()
        self._held = memoryview(b"")
        self._next_block: int | None = None
        """Where the next block starts, from the start of what is held. None before the frame's header."""
        self._has_more_blocks = True
        self.needs_input = True

    @property
    def eof(self) -> bool:
        return self._decoder.eof

    @property
    def unused_data(self) -> bytes:
        return self._decoder.unused_data + self._held

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        if data:
            self._held = memoryview(bytes(self._held) + data)
        output, self.needs_input = b"", False
        # One round is enough, unless the writer flushed after each record and so made tiny blocks.
        while len(output) < _LEAST_OUTPUT and not (self.eof or self.needs_input):
            blocks = max(1, (max_length - len(output)) // zstandard.BLOCKSIZE_MAX)
            try:
                output += self._decoder.decompress(self._take(blocks))
            except zstandard.ZstdError as error:
                if "not enough memory" in str(error):  # It has no other type for that.
                    raise MemoryError from None
                raise
        return output

    def _take(self, blocks: int) -> memoryview:
        """The held bytes that complete at most so many blocks."""
        held, at = self._held, self._next_block
        if at is None:
            if len(held) < _BYTES_THAT_TELL_THE_HEADER_SIZE:
                self.needs_input = True
                return held[:0]
            # Anything else gives no output: the decoder passes over a skippable frame and refuses the rest.
            self._has_more_blocks = held[:4] == zstandard.FRAME_HEADER
            at = zstandard.frame_header_size(held) if self._has_more_blocks else 0
        blocks -= at > 0  # The call before may have left one unfinished.
        while blocks and self._has_more_blocks and at + _BLOCK_HEADER_BYTES <= len(held):
            header = int.from_bytes(held[at : at + _BLOCK_HEADER_BYTES], "little")
            at += _BLOCK_HEADER_BYTES + (1 if header >> 1 & 3 == _ONE_BYTE_REPEATED else header >> 3)
            self._has_more_blocks, blocks = not header & 1, blocks - 1
        stop = min(at, len(held)) if self._has_more_blocks else len(held)
        self._held, self._next_block = held[stop:], max(0, at - stop)
        self.needs_input = len(self._held) < _BLOCK_HEADER_BYTES
        return held[:stop]


class _GzipMember:
    """isal misreads a header with optional fields that comes in pieces, so it gets the header whole."""

    def __init__(self) -> None:
        self._decoder = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        self._start: bytes | None = b""
        """What has come so far, until it holds the header."""

    @property
    def eof(self) -> bool:
        return self._decoder.eof

    @property
    def needs_input(self) -> bool:
        return self._decoder.needs_input

    @property
    def unused_data(self) -> bytes:
        return self._decoder.unused_data

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        if self._start is not None:
            self._start += data
            if _ends_within_header(self._start):
                if len(self._start) > _LONGEST_HEADER:
                    raise BadGzipFile(f"a header is longer than {_LONGEST_HEADER:,} bytes")
                return b""
            data, self._start = self._start, None
        return self._decoder.decompress(data, max_length)


def _ends_within_header(start: bytes) -> bool:
    """By RFC 1952. What is not gzip is left for the decoder to refuse."""
    if len(start) < _FIXED_BYTES:
        return True
    if not start.startswith(_MAGIC):
        return False
    flags, at = start[3], _FIXED_BYTES
    if flags & _HAS_EXTRA:
        at += 2 + int.from_bytes(start[at : at + 2], "little")
    for text in _HAS_NAME, _HAS_COMMENT:
        if flags & text and not (at := start.find(b"\0", at) + 1):
            return True
    return at + (2 if flags & _HAS_CHECKSUM else 0) > len(start)


CODECS: dict[str, Callable[[], Decompressor]] = {
    "zstd": _ZstdFrame,
    "gzip": _GzipMember,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
CODEC_ERRORS: tuple[Any, ...] = (zstandard.ZstdError, igzip_lib.IsalError, lzma.LZMAError, OSError)


class _OfThread(threading.local):
    """To make a zstd decoder takes longer than to decode a small file."""

    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_own = _OfThread()


def at_once(compression: str, stored: bytes, limit: int) -> bytes | None:
    """The content, if this is one sound frame or member with less than `limit` bytes."""
    with suppress(MemoryError, *CODEC_ERRORS):
        if compression != "zstd":
            codec = CODECS[compression]()
            data = codec.decompress(stored, limit)
            return data if codec.eof and not codec.unused_data and len(data) < limit else None
        if zstandard.frame_content_size(stored) < limit:
            # Of an empty frame it does not look at what follows.
            return _own.zstd.decompress(stored, limit - 1, allow_extra_data=False) or None
    return None
