"""All the records of a small source at once."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

from torchdata.nodes import BaseNode, IterableWrapper

from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.items import Places, RawRecords
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.origins import Origins


class Whole(NamedTuple):
    records: RawRecords | Places
    size: int


def node_of(blocks: Sequence[RawRecords | Places]) -> BaseNode[Any]:
    node: Any = IterableWrapper(blocks)
    node.gives = type(blocks[0])
    return cast(BaseNode[Any], node)


def whole_of(source: Source[Options], most_bytes: int) -> Whole | None:
    """None if they turn out to be larger."""
    if source.indexed:
        size = int(source.index.sizes.sum())
        if size > most_bytes:
            return None
        return Whole(Places(Origins.join(block.origins for block in Indices(source))), size)
    blocks, size = [], 0
    for block in Interleave(source):
        size += sum(block.sizes)
        if size > most_bytes:
            return None
        blocks.append(block)
    values = list(chain.from_iterable(block.values for block in blocks))
    sizes = list(chain.from_iterable(block.sizes for block in blocks))
    return Whole(RawRecords(values, Origins.join(block.origins for block in blocks), sizes), size)
