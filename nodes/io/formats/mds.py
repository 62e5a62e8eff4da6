"""MDS, the format of mosaicml-streaming. Each shard is one file."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenloom.nodes.core.ledger import tell
from tokenloom.nodes.io.formats.base import Shard
from tokenloom.nodes.io.formats.indexed import projection
from tokenloom.nodes.io.formats.pickles import unpickle_column
from tokenloom.nodes.io.read.faults import damaged, record_too_large
from tokenloom.nodes.io.read.mapped import is_direct, mapped
from tokenloom.nodes.io.read.text import decode
from tokenloom.nodes.io.records.json_text import parse_leniently
from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.reading import Reading

_SPAN = struct.Struct("<II")

Decoder = Callable[[bytes], Any]

_NUMBERS = {name: np.dtype(name).newbyteorder("<") for name in np.sctypeDict if name[-1].isdigit()}
_PLAIN: dict[str, Decoder] = {
    "bytes": bytes,
    "jpeg": bytes,
    "png": bytes,
    "str": decode,
    "str_int": int,
    "str_float": float,
    "str_decimal": float,
    "pkl": unpickle_column,
}


class MdsTable:
    """A shard is a count, that many offsets and one more, some JSON, and the samples."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        shard = file.shard
        assert shard
        self._file, self._options, self._shard = file, reading.options, shard
        self.shards = [Shard(shard.samples, shard.raw_data.bytes)]
        self.columns, self.direct = shard.column_names, is_direct(file)
        self._lengths = struct.Struct(f"<{shard.column_sizes.count(None)}I")
        wanted = projection(self.columns, reading) or self.columns
        self._layout = []
        for name, encoding, size in zip(self.columns, shard.column_encodings, shard.column_sizes, strict=True):
            decoder = _decoder_of(encoding, reading.options.max_json_depth) if name in wanted else None
            if name in wanted and decoder is None:
                problem = f'the column "{name}" has the unknown encoding "{encoding}"'
                error = FileError(problem, "Write it as bytes, str, json or ndarray.", kind="unknown_encoding").at(file)
                if name in (reading.fields or ()):
                    raise error
                tell(f"encoding of {name}", f"{error} It is left out of the records.")
            self._layout.append((name, size, decoder))

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        data = mapped(self._file, self._options, self._checked, self._shard.raw_data.bytes)
        return [self._sample(data, row) for row in rows]

    def _checked(self, buffer: Any) -> memoryview:
        data, samples, size = memoryview(buffer), self._shard.samples, self._shard.raw_data.bytes
        if len(data) != size or size < 4 * (samples + 2):
            raise damaged(self._file, f"the shard has {len(data):,} bytes, and index.json says {size:,}")
        header = np.frombuffer(data, "<u4", samples + 2)
        offsets = header[1:].astype(np.int64)
        if header[0] != samples:
            raise damaged(self._file, f"the shard has {header[0]:,} samples, and index.json says {samples:,}")
        if offsets[0] < header.nbytes or offsets[-1] != size or (np.diff(offsets) < self._lengths.size).any():
            raise damaged(self._file, "the offsets of the shard's samples are out of order")
        return data

    def _sample(self, data: memoryview, row: int) -> dict[str, Any] | RecordError:
        start, stop = _SPAN.unpack_from(data, 4 + 4 * row)
        if stop - start > self._options.max_record_bytes:
            return record_too_large(self._options.max_record_bytes)
        lengths = iter(self._lengths.unpack_from(data, start))
        at, payloads = start + self._lengths.size, []
        for name, size, decoder in self._layout:
            start, at = at, at + (next(lengths) if size is None else size)
            if decoder:
                payloads.append((name, decoder, data[start:at]))
        if at != stop:
            raise damaged(self._file, "the sample's columns do not add up to its size").at(self._file, row)
        record = {}
        try:
            for name, decoder, payload in payloads:
                record[name] = decoder(bytes(payload))
        except RecordError as error:
            return error
        except ValueError as error:
            problem = f'the column "{name}" is damaged ({error!s:.200})'
            return RecordError(problem, "Download or write the shard again.", kind="damaged_record", field=name)
        return record


def _decoder_of(encoding: str, max_json_depth: int) -> Decoder | None:
    """None for an encoding that is not known."""
    name, _, details = encoding.partition(":")
    dtype, _, shape = details.partition(":")
    if name == "json":
        return partial(parse_leniently, max_depth=max_json_depth)
    if name == "int" or name in _NUMBERS:
        return partial(_number, _NUMBERS.get(name, _NUMBERS["int64"]))
    if name == "ndarray" and (not dtype or dtype in _NUMBERS):
        return partial(_array, _NUMBERS.get(dtype), shape.split(",") if shape else None)
    return _PLAIN.get(name)


def _number(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


def _array(dtype: np.dtype[Any] | None, shape: Any, data: bytes) -> Any:
    """What the encoding's name leaves open, the value starts with: first the type, then the shape."""
    at = 0
    try:
        if dtype is None:
            dtype, at = _NUMBERS[f"{('uint', 'int', 'float')[data[0] & 7]}{data[0] & ~7}"], 1
        if shape is None:
            dimensions, width = data[at] >> 2, 1 << (data[at] & 3)
            shape = np.frombuffer(data, f"<u{width}", dimensions, at + 1)
            at += 1 + shape.nbytes
        return np.frombuffer(data, dtype, offset=at).reshape([int(size) for size in shape])
    except (LookupError, OverflowError):
        raise ValueError("an array with a broken header") from None
