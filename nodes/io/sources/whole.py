"""Reading outside the stream: all the records of a small source at once, or one record by its place."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
from torchdata.nodes import BaseNode, IterableWrapper

from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.items import Places, RawRecords
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.origins import Origins


def node_of(blocks: Sequence[RawRecords | Places]) -> BaseNode[Any]:
    node: Any = IterableWrapper(blocks)
    node.gives = type(blocks[0])
    return cast(BaseNode[Any], node)


def whole_of(source: Source[Options], most_bytes: int) -> tuple[list[Any], int] | None:
    """Its blocks of records, or of their places, and their size. None if they turn out to take more memory."""
    if source.indexed:
        size = int(source.index.sizes.sum())
        return None if size > most_bytes else (list(Indices(source)), size)
    blocks, size, records = [], 0, 0
    for block in Interleave(source):
        size, records = size + sum(block.sizes), records + len(block.sizes)
        if size + records * source.geometry.held_record_overhead > most_bytes:
            return None
        blocks.append(block)
    return blocks, size


def as_one(blocks: Sequence[Any]) -> RawRecords | Places:
    origins = Origins.join(block.origins for block in blocks)
    if isinstance(blocks[0], Places):
        return Places(origins)
    values = list(chain.from_iterable(block.values for block in blocks))
    return RawRecords(values, origins, list(chain.from_iterable(block.sizes for block in blocks)))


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
