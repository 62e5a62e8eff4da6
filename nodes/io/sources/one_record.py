"""Reading one record again, by its place."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode, IterableWrapper

from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.sources.whole import node_of
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import Places, RawRecords
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.origins import Origins


def record_at(source: Source[Options], file: DataFile, position: int, epoch: int) -> BaseNode[Any]:
    """A node for `records_of`. It gives nothing if no record is there."""
    if source.indexed:
        return node_of([Places(Origins.of(file, [position]), epoch)])
    own = [split for split in source.splits if split.file is file]  # Cutting settles the file's unit.
    for split in [Split(file, position, position + 1)] if file.unit == "byte" else own:
        for block in FORMATS[file.format].stream(split, source.reading):
            if at := np.flatnonzero(block.origins.positions == position).tolist():
                found = block.take(at[:1])
                return IterableWrapper([RawRecords(found.values, found.origins, found.sizes, epoch)])
    return IterableWrapper([])
