"""Data in memory as a source's one file, which is named by a digest of its content."""

from hashlib import sha256
from typing import Any

import fsspec
import pyarrow as pa

from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.formats.memory import DatasetRows, ListRows, TableRows
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.nodes.io.storage.split_names import chosen_splits, listed
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile, FileGroup, RowsInMemory
from tokenloom.schemas.memory import InMemory, is_instance
from tokenloom.schemas.options.common import MIB, ReadOptions

# States hold the digest, so these never change.
_BLOCK_ROWS = 256
_MOST_ROWS = 1 << 20
_MOST_BYTES = 256 * MIB


def select_in_memory(data: InMemory, source: str, options: ReadOptions) -> Selection:
    url, value = f"<{source} in memory>", data.value
    if is_instance(value, "datasets", "IterableDataset", "IterableDatasetDict"):
        raise OptionError(
            "An IterableDataset cannot be read by position, so it cannot be shared out over ranks and resumed exactly. "
            'Pass its files, such as "hf://datasets/org/name", which are streamed too, or load it without streaming.'
        )
    if getattr(options, "domains", None) is not None:
        raise OptionError(f"domains names subfolders, and {url} has none. Leave it out.")
    if not isinstance(value, dict):
        return Selection([_file_of(value, url)], [FileGroup(url, None, None, True, [url])])
    splits = {str(name): dataset for name, dataset in value.items()}
    chosen = chosen_splits(splits, options.dataset_split, f"The DatasetDict {url}")
    if others := [name for name in splits if name not in chosen]:
        log.warning("Of %s, reading the split %r. Left out: %s. dataset_split chooses.", url, *chosen, listed(others))
    urls = {name: f"<{source} in memory, {name}>" if chosen[1:] else url for name in (*chosen, *others)}
    groups = [FileGroup(url, None, name, name in chosen, [own]) for name, own in urls.items()]
    return Selection([_file_of(splits[name], urls[name], split=name) for name in chosen], groups, {"dataset_split"})


def _file_of(value: Any, url: str, split: str | None = None) -> DataFile:
    rows = _rows_of(value)
    digest, size = _measured(rows)
    fs, path = fsspec.filesystem("file"), f"data in memory with the digest {digest}"
    return DataFile(fs, path, url, size, "memory", stamp=digest, unit="row", split=split, rows=rows)


def _rows_of(value: Any) -> RowsInMemory:
    if isinstance(value, list):
        return ListRows(value)
    if isinstance(value, pa.Table | pa.RecordBatch):
        return TableRows(pa.table(value))
    if value.format["type"] == "custom":
        raise OptionError(
            "This Dataset has a function from with_transform or set_transform, which would not be run. "
            "Apply it with map, or pass dataset.with_format(None) and a function of one record as transform."
        )
    return DatasetRows(value)


def _measured(rows: RowsInMemory) -> tuple[str, int]:
    """The content's digest and size. Of a large set, whose rows may lie on disk, a fixed sample stands for all."""
    seen = size = 0
    digest, step = sha256(repr((rows.count, list(rows.columns))).encode()), _BLOCK_ROWS
    for block in permutation(key_of("digest"), -(-rows.count // step)).tolist():
        part = range(block * step, min(rows.count, (block + 1) * step))
        digest.update(content := rows.content(part))
        seen, size = seen + len(part), size + len(content)
        if size >= _MOST_BYTES or seen >= _MOST_ROWS:
            break
    return digest.hexdigest()[:16], size * rows.count // max(1, seen)
