"""Counting a remote Arrow file's rows from the headers of its batches, which lie between their data."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tokenloom.nodes.io.storage.cache import Copy, cached
from tokenloom.nodes.io.storage.ranges import read_range
from tokenloom.schemas.errors import TokenloomError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, ReadOptions

_PREFIX = struct.Struct("<iI")
_RECORD_BATCH = 3
_USUAL_HEADER = 512
_LEAST_BYTES_PER_REQUEST = 16 << 10
_FREE_REQUESTS = 16


class Outline(NamedTuple):
    columns: list[str]
    rows: int


def outline_of(file: DataFile, options: ReadOptions) -> Outline | None:
    """None where it takes the whole file: it is compressed or damaged, or has dictionaries or tiny batches.

    It is kept in the cache, since it costs a request for each batch.
    """
    copy = Copy(file, "outline", 0, lambda stream: stream.write(json.dumps(_walked(file, options)).encode()))
    found = json.loads(cached(copy, options, Path.read_bytes))
    return Outline(*found) if found else None


def _walked(file: DataFile, options: ReadOptions) -> Outline | None:
    try:
        return _walk(file, options)
    except TokenloomError:
        raise
    except (struct.error, ValueError, OSError, pa.ArrowException):
        return None


def _walk(file: DataFile, options: ReadOptions) -> Outline | None:
    at = 8 if read_range(file, 0, _USUAL_HEADER, options).startswith(b"ARROW1") else 0
    columns, rows, requests, expected = None, 0, 0, _USUAL_HEADER
    while requests < _FREE_REQUESTS + at // _LEAST_BYTES_PER_REQUEST:
        data = read_range(file, at, at + expected, options)
        mark, length = _PREFIX.unpack_from(data)
        if mark != -1 or length > 64 * MIB:
            return None
        if not length:
            return None if columns is None else Outline(columns, rows)
        size = _PREFIX.size + length
        data = data[:size] + read_range(file, at + len(data), at + size, options)
        if columns is None:
            columns, body = pa.ipc.read_schema(pa.py_buffer(data)).names, 0
        elif batch := _rows_and_bytes(data[_PREFIX.size :]):
            rows, body, expected = rows + batch[0], batch[1], size
        else:
            return None
        at, requests = at + size + body, requests + 1
    return None


def _rows_and_bytes(message: bytes) -> tuple[int, int] | None:
    """Of a record batch that is not compressed. The fields are numbered as in Arrow's Message.fbs."""

    def number(form: str, at: int | None) -> int:
        return 0 if at is None else int(struct.unpack_from(form, message, at)[0])

    def field(table: int, slot: int) -> int | None:
        slots = table - number("<i", table)
        offset = number("<H", slots + 4 + 2 * slot) if 4 + 2 * slot < number("<H", slots) else 0
        return table + offset if offset else None

    root = number("<I", 0)
    if number("B", field(root, 1)) != _RECORD_BATCH or (pointer := field(root, 2)) is None:
        return None
    batch = pointer + number("<I", pointer)
    rows, body = number("<q", field(batch, 0)), number("<q", field(root, 3))
    return (rows, body) if field(batch, 3) is None and 0 <= rows <= 8 * body else None
