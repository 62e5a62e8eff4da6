"""gzip's optional fields, and archives that need more memory than there is."""

import lzma
import struct
import sys
import zlib

import pytest
import zstandard
from reading import read
from torchdata.nodes import IterableWrapper

from tokenloom import nodes
from tokenloom.schemas import FileError
from tokenloom.schemas.items import Chunk

CHECKSUM, EXTRA, NAME, COMMENT = 2, 4, 8, 16
FIELDS = {EXTRA: b"\6\0AB\2\0\0x", NAME: b"a.txt\0", COMMENT: b"a comment\0"}


def member(data, flags):
    header = b"\x1f\x8b\x08%c" % flags + bytes(6) + b"".join(FIELDS[flag] for flag in FIELDS if flags & flag)
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF) * bool(flags & CHECKSUM)
    return header + zlib.compress(data, wbits=-15) + struct.pack("<II", zlib.crc32(data), len(data))


@pytest.fixture
def unzipped(tmp_path):
    (tmp_path / "a.txt.gz").touch()
    file = nodes.Read(tmp_path / "a.txt.gz").file
    return lambda *parts: b"".join(
        one.data for one in nodes.Decompress(IterableWrapper([Chunk(part, file) for part in parts]))
    )


def test_gzip_with_any_fields_split_at_any_byte(unzipped):
    for flags in range(0, 32, 2):
        stored = member(b"", flags) + bytes(2) + member(b"one\n", flags) + member(b"two\n", flags)
        assert unzipped(*(bytes([byte]) for byte in stored)) == b"one\ntwo\n"
        for at in range(1, len(stored)):
            assert unzipped(stored[:at], stored[at:]) == b"one\ntwo\n", (flags, at)


def test_a_damaged_gzip_header_is_still_refused(unzipped):
    stored = member(b"one\n", CHECKSUM | EXTRA | NAME | COMMENT)
    for at in range(1, len(stored)):
        with pytest.raises(FileError, match="truncated"):
            unzipped(stored[:at])
    for damaged in stored.replace(b"comment", b"commend"), b"plain text, not gzip", stored[:20] + b"x" * (1 << 20):
        with pytest.raises(FileError, match="corrupt"):
            unzipped(damaged[:15], damaged[15:])


def wide_zstd(data):
    """Its header asks for a window of 2 GiB, as that of `zstd --long=31` does."""
    stored = bytearray(zstandard.ZstdCompressor(write_content_size=False).compress(data))
    stored[5] = 31 - 10 << 3
    return stored


def wide_xz(data):
    """With a dictionary of 2 GiB, which the block's header gives in one byte."""
    stored = bytearray(lzma.compress(data, preset=0))
    stored[16] = 38
    stored[20:24] = struct.pack("<I", zlib.crc32(stored[12:20]))
    return stored


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is set from /proc")
@pytest.mark.parametrize(("name", "compress"), [("a.jsonl.zst", wide_zstd), ("a.jsonl.xz", wide_xz)])
def test_no_memory_for_a_window_is_not_called_corrupt(tmp_path, name, compress):
    from under_memory_cap import at_most

    (tmp_path / name).write_bytes(compress(b'{"text": "a"}\n'))
    assert read(tmp_path / name) == [{"text": "a"}]
    with at_most(1024), pytest.raises(FileError, match=f"{name}.*: memory ran out.*more memory.*smaller window"):
        read(tmp_path / name)
