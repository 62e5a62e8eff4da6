"""Random access to all the rows of some files."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from copy import copy
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.background import at_once
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.formats.base import Table
from tokenloom.nodes.io.storage.ranges import pieces_of
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import DataFile, Place
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.reading import Reading


def holdout_key(file: DataFile, geometry: Geometry) -> int:
    """A file's own name is the same however the data is listed. Partitions such as "day=7/" tell like names apart."""
    if geometry.holdout_by_path:
        return key_of("holdout", file.name)
    name, *folders = reversed(file.path.split("/"))
    return key_of("holdout", "/".join(reversed([name, *takewhile(lambda folder: "=" in folder, folders)])))


def rows_held_out(file: DataFile, rows: int, holdout: float, geometry: Geometry) -> int:
    """A fraction is rounded up or down by the file's name, so that many small files give their part too."""
    return int(holdout * rows + holdout_key(file, geometry) / 2**64 if holdout % 1 else holdout)


class Index:
    """The files' shards, less the rows on the other side of the holdout, as parallel lists."""

    def __init__(self, files: Sequence[DataFile], reading: Reading, holdout: float = 0, subset: str = "train") -> None:
        def table_of(file: DataFile) -> Table:
            return FORMATS[file.format].table(file, reading)

        self.is_remote, self._cache_bytes = any(map(pieces_of, files)), reading.options.cache_bytes
        self.tables = dict(
            zip(files, at_once(table_of, files) if self.is_remote else map(table_of, files), strict=True)
        )
        self._expected: dict[Hashable, dict[Place, int]] = {}
        self._started: dict[Hashable, dict[Place, int]] = {}
        """The size of each shard that a reader wants, by its first row."""
        self._lock = threading.Lock()
        self.files: list[DataFile] = []
        firsts, counts, sizes = [], [], []
        for file, table in self.tables.items():
            stop, held = 0, rows_held_out(file, sum(shard.rows for shard in table.shards), holdout, reading.geometry)
            for shard in table.shards:
                start, stop = stop, stop + shard.rows
                first, last = (max(start, held), stop) if subset == "train" else (start, min(stop, held))
                if first < last:
                    self.files.append(file)
                    firsts.append(first)
                    counts.append(last - first)
                    sizes.append(shard.size * (last - first) // shard.rows)
        self.firsts, self.counts, self.sizes = (np.array(column, np.int64) for column in (firsts, counts, sizes))
        self._table = tuple(self.tables)
        number_of = {file: number for number, file in enumerate(self._table)}
        self._file_numbers = np.array([number_of[file] for file in self.files], np.int32)
        self._add_up(files)

    def _add_up(self, files: Sequence[DataFile]) -> None:
        self.direct = all(self.tables[file].direct for file in files)
        self.rows = int(self.counts.sum())
        self.rows_used = self.rows - int(self.counts[[file.left_out for file in self.files]].sum())

    def of(self, files: Sequence[DataFile]) -> "Index":
        """That of some of its files. The two share their tables and their downloads."""
        part, wanted = copy(self), set(files)
        own = [shard for shard, file in enumerate(self.files) if file in wanted]
        part.files, part._file_numbers = [self.files[shard] for shard in own], self._file_numbers[own]
        part.firsts, part.counts, part.sizes = self.firsts[own], self.counts[own], self.sizes[own]
        part._add_up(files)
        return part

    def origins(self, shards: NDArray[np.intp], rows: NDArray[np.int64]) -> Origins:
        """Of rows that are counted from their shard's first. All share one table of files."""
        return Origins(self._table, self._file_numbers[shards], self.firsts[shards] + rows)

    def expect(self, reader: Hashable, shards: list[int]) -> None:
        """Says which shards a reader wants soon. The next `fetch` starts on them, so skipped rows cost nothing."""
        with self._lock:
            self._expected[reader, self.files[0]] = {
                (self.files[shard], self.firsts.item(shard)): self.sizes.item(shard) for shard in shards
            }

    def fetch(self, places: Sequence[Place]) -> list[Any]:
        """The records at these places. A bad one is a RecordError in its place."""
        if self._expected:
            self._start_downloads()
        places, wanted = list(places), defaultdict(list)
        for slot, (file, _) in enumerate(places):
            wanted[file].append(slot)
        records: list[Any] = [None] * len(places)
        for file, slots in wanted.items():
            for slot, record in zip(slots, self.tables[file].fetch([places[slot][1] for slot in slots]), strict=True):
                records[slot] = record.at(*places[slot]) if isinstance(record, RecordError) else record
        return records

    def _start_downloads(self) -> None:
        with self._lock:
            while self._expected:
                reader, shards = self._expected.popitem()
                before, self._started[reader] = self._started.get(reader, {}), shards
                # In a small cache they would evict the shards in use.
                if sum(sum(own.values()) for own in self._started.values()) <= self._cache_bytes // 2:
                    for shard in shards:
                        if shard not in before and (pieces := pieces_of(shard[0])):
                            pieces.background.start(partial(self._download, *shard))

    def _download(self, file: DataFile, row: int) -> None:
        """Any fault is met again when a row is wanted."""
        with uncounted():
            self.tables[file].fetch([row])
