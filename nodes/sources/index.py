"""Random access to all the rows of some files."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.nodes.formats import FORMATS
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import DataFile, Place


class Index:
    """The files' shards, less the rows on the other side of the holdout, as parallel lists."""

    def __init__(self, files: Sequence[DataFile], reading: Reading, holdout: int = 0, subset: str = "train") -> None:
        self.tables = {file: FORMATS[file.format].table(file, reading) for file in files}
        self.direct = all(table.direct for table in self.tables.values())
        self.files: list[DataFile] = []
        firsts, counts, sizes = [], [], []
        for file, table in self.tables.items():
            stop = 0
            for shard in table.shards:
                start, stop = stop, stop + shard.rows
                first, last = (max(start, holdout), stop) if subset == "train" else (start, min(stop, holdout))
                if first < last:
                    self.files.append(file)
                    firsts.append(first)
                    counts.append(last - first)
                    sizes.append(shard.size * (last - first) // shard.rows)
        self.firsts, self.counts, self.sizes = (np.array(column, np.int64) for column in (firsts, counts, sizes))
        self.rows = int(self.counts.sum())

    def fetch(self, places: Sequence[Place]) -> list[Any]:
        """The records at these places. A bad one is a RecordError in its place."""
        wanted = defaultdict(list)
        for slot, (file, _) in enumerate(places):
            wanted[file].append(slot)
        records: list[Any] = [None] * len(places)
        for file, slots in wanted.items():
            for slot, record in zip(slots, self.tables[file].fetch([places[slot][1] for slot in slots]), strict=True):
                records[slot] = record.at(*places[slot]) if isinstance(record, RecordError) else record
        return records
