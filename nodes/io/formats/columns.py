"""From Arrow's columns to records like those of JSON, and how large those are."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenloom.nodes.io.read.faults import damaged, out_of_memory, record_too_large
from tokenloom.nodes.io.read.text import not_utf8
from tokenloom.schemas.errors import FileError, RecordError, TokenloomError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import offsets_of

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


@contextmanager
def blaming(file: DataFile) -> Iterator[None]:
    """pyarrow reports damage as many types of error, but never with an errno, as the system does."""
    try:
        yield
    except Exception as error:  # At exit this clause still runs, when pyarrow's own names may be gone.
        if isinstance(error, MemoryError):
            raise out_of_memory(file) from None
        is_damage = isinstance(error, pa.ArrowException | OSError | UnicodeDecodeError)
        if not is_damage or isinstance(error, TokenloomError) or getattr(error, "errno", None):
            raise
        if "decrypt" in str(error).lower():
            problem, remedy = "the file, or a column that is needed, is encrypted", "Write a copy without encryption."
            raise FileError(problem, remedy, kind="damaged_file").at(file) from None
        raise damaged(file, error) from None


def records_within(limit: int, batch: pa.RecordBatch, arrays: bool, too_large: Collection[int]) -> list[Any]:
    """As `records_in`, with an error in place of each row that is too large."""
    if not too_large:
        return records_in(batch, arrays)
    rows = range(batch.num_rows)
    return [record_too_large(limit) if row in too_large else records_in(batch.slice(row, 1), arrays)[0] for row in rows]


def records_in(batch: pa.RecordBatch, arrays: bool) -> list[Any]:
    """A dict or a RecordError for each row. With `arrays`, lists of numbers stay numpy arrays."""
    names = batch.schema.names
    try:
        columns = [_values(column, arrays) for column in batch.columns]
    except (ValueError, OverflowError) as error:
        if batch.num_rows > 1:
            return [records_in(batch.slice(row, 1), arrays)[0] for row in range(batch.num_rows)]
        if isinstance(error, UnicodeDecodeError):
            return [not_utf8(error)]
        return [RecordError(f"a value cannot be read ({error})", "Mend the record.", kind="damaged_record")]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: pa.Array, arrays: bool) -> list[Any]:
    if arrays and isinstance(column.type, _LISTS) and (numbers := _numbers(column)) is not None:
        return list(numbers)
    values: list[Any] = column.to_pylist()
    tidy = _tidier(column.type)
    return values if tidy is _same else list(map(tidy, values))


def _numbers(column: pa.Array) -> Any:
    """Numbers as an array and lists of them as a list of arrays. None if it holds nulls or anything else."""
    if column.null_count:
        return None
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy().copy()
    if not isinstance(column.type, _LISTS) or (inner := _numbers(column.flatten())) is None:
        return None
    if isinstance(column.type, pa.FixedSizeListType):
        edges = [row * column.type.list_size for row in range(len(column) + 1)]
    else:
        edges = column.offsets.to_pylist()
    return [inner[start - edges[0] : stop - edges[0]] for start, stop in pairwise(edges)]


def _same(value: Any) -> Any:
    return value


def _tidier(kind: pa.DataType) -> Callable[[Any], Any]:
    """Undoes what columns did to JSON: a struct gains its missing keys as None, and a map becomes pairs."""
    if isinstance(kind, pa.StructType):
        inner = {field.name: _tidier(field.type) for field in kind}
        return lambda value: value and {key: inner[key](item) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        tidy = _tidier(kind.item_type)
        return lambda value: None if value is None else {key: tidy(item) for key, item in value}
    if isinstance(kind, _LISTS) and (tidy := _tidier(kind.value_type)) is not _same:
        return lambda value: value and list(map(tidy, value))
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: None if value is None else msgspec.json.decode(value)
    return _same


def rows_past(limit: int, batch: pa.RecordBatch) -> set[int]:
    if not has_dictionary(batch.schema) and batch.get_total_buffer_size() <= limit:
        return set()
    return set(np.flatnonzero(row_sizes(batch) > limit).tolist())


def has_dictionary(schema: pa.Schema) -> bool:
    def within(kind: pa.DataType) -> bool:
        return pa.types.is_dictionary(kind) or any(within(kind.field(i).type) for i in range(kind.num_fields))

    return any(map(within, schema.types))


def row_sizes(batch: pa.RecordBatch) -> NDArray[np.int64]:
    return sum(map(_sizes, batch.columns), np.zeros(batch.num_rows, np.int64))


def _sizes(column: pa.Array) -> NDArray[np.int64]:
    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        return _sizes(column.storage)
    if pa.types.is_dictionary(kind):
        return _integers(pa.array(_sizes(column.dictionary)).take(column.indices))
    if kind in _STRINGS:
        return _integers(pc.binary_length(column))
    if pa.types.is_struct(kind):
        return sum(map(_sizes, column.flatten()), np.zeros(len(column), np.int64))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        lengths = _integers(pc.list_value_length(column))
        if pa.types.is_primitive(kind.value_type) and kind.value_type != pa.null():
            return lengths * max(1, int(kind.value_type.bit_width) // 8)
        return np.diff(offsets_of(_sizes(column.flatten()))[offsets_of(lengths)])
    return np.full(len(column), column.nbytes // max(1, len(column)), np.int64)


def _integers(column: pa.Array) -> NDArray[np.int64]:
    return np.asarray(column.fill_null(0), np.int64)
