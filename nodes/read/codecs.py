"""Decompressors with one interface. Each takes one frame or member and can limit its output."""

import bz2
import lzma
import sys
from collections.abc import Callable
from typing import Any, Protocol

from isal import igzip_lib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["CODECS", "CODEC_ERRORS", "Decompressor", "zstd"]


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


CODECS: dict[str, Callable[[], Decompressor]] = {
    # The largest window, which files made with `zstd --long=31` need.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
CODEC_ERRORS: tuple[Any, ...] = (zstd.ZstdError, igzip_lib.IsalError, lzma.LZMAError, OSError)
