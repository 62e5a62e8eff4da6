"""Decompressors with one interface. Each takes one frame or member and can limit its output."""

import bz2
import lzma
from collections.abc import Callable
from typing import Any, Protocol

from isal import igzip_lib
from zstandard import ZstdError

from tokenloom.nodes.io.read.gzip_member import GzipMember
from tokenloom.nodes.io.read.zstd_frame import ZstdFrame


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


CODECS: dict[str, Callable[[], Decompressor]] = {
    "zstd": ZstdFrame,
    "gzip": GzipMember,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
CODEC_ERRORS: tuple[Any, ...] = (ZstdError, igzip_lib.IsalError, lzma.LZMAError, OSError)
