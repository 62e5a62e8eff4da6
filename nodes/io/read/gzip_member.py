"""One gzip member. isal misreads a header with optional fields that comes in pieces, so it gets the header whole."""

from gzip import BadGzipFile

from isal import igzip_lib

_MAGIC = b"\x1f\x8b"
_FIXED_BYTES = 10
_HAS_CHECKSUM, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 2, 4, 8, 16
_LONGEST_HEADER = 1 << 20
"""The format sets no limit to a name or comment, and one that never ends must not fill the memory."""


class GzipMember:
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
