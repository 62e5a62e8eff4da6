"""Data in memory, which is read by index where it lies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.nodes.io.formats.base import Shard
from tokenloom.nodes.io.formats.columns import records_in
from tokenloom.nodes.io.formats.indexed import projection
from tokenloom.nodes.io.formats.memory_content import arrow_content, record_content
from tokenloom.nodes.io.records.json_text import without_surrogates
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import offsets_of
from tokenloom.schemas.reading import Reading


class MemoryTable:
    direct = True

    def __init__(self, file: DataFile, reading: Reading) -> None:
        assert file.rows
        self._rows = file.rows
        self.shards, self.columns = [Shard(self._rows.count, file.size)], self._rows.columns
        self._projection = projection(self.columns, reading)

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        return self._rows.records(rows, self._projection) if rows else []


class _ArrowRows:
    def gather(self, rows: Sequence[int]) -> pa.Table:
        raise NotImplementedError

    def records(self, rows: Sequence[int], columns: list[str] | None) -> list[Any]:
        table = self.gather(rows).select(columns) if columns else self.gather(rows)
        return [record for batch in table.combine_chunks().to_batches() for record in records_in(batch, bool(columns))]

    def content(self, rows: range) -> bytes:
        columns = self.gather(rows).combine_chunks().columns
        return b"".join(part for column in columns for chunk in column.chunks for part in arrow_content(chunk))


class TableRows(_ArrowRows):
    def __init__(self, table: pa.Table) -> None:
        self.count, self.columns = table.num_rows, table.column_names
        self._table, self._batches = table, table.to_batches()
        self._starts = offsets_of([batch.num_rows for batch in self._batches])

    def gather(self, rows: Sequence[int]) -> pa.Table:
        if isinstance(rows, range):
            return self._table.slice(rows.start, len(rows))
        # pyarrow's `take` would first join all the chunks in a copy.
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        places = zip(numbers.tolist(), (np.asarray(rows) - self._starts[numbers]).tolist(), strict=True)
        return pa.Table.from_batches([self._batches[number].slice(row, 1) for number, row in places])


class DatasetRows(_ArrowRows):
    """`datasets` follows the indices that `select`, `filter` and `shuffle` leave."""

    def __init__(self, dataset: Any) -> None:
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        self.count, self.columns = len(dataset), shown or dataset.column_names
        self._dataset = dataset.with_format("arrow")

    def gather(self, rows: Sequence[int]) -> pa.Table:
        return self._dataset[rows].select(self.columns)


class ListRows:
    def __init__(self, records: list[Any]) -> None:
        self.count, self._records = len(records), records
        names = (name for record in records if isinstance(record, Mapping) for name in record)
        self.columns: Sequence[str] = list(dict.fromkeys(names))

    def records(self, rows: Sequence[int], columns: list[str] | None) -> list[Any]:
        return [_copied(self._records[row]) for row in rows]

    def content(self, rows: range) -> bytes:
        return record_content(self._records[rows.start : rows.stop])


def _copied(value: Any) -> Any:
    """A transform may change its record in place, and the next epoch must not see that."""
    if isinstance(value, str):
        return value if value.isascii() else without_surrogates(value)
    if isinstance(value, Mapping):
        return {name: _copied(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if value and isinstance(value[0], int | float) else list(map(_copied, value))
    if hasattr(value, "numpy"):  # A tensor.
        value = value.numpy(force=True)
    return value.copy() if isinstance(value, np.ndarray) else value
