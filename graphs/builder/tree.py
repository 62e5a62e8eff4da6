"""A graph as text: each node, from the last to the first, with the schema that it gives."""

from collections.abc import Iterator
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Node, upstream
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.stream.batcher import Batcher
from tokenloom.nodes.stream.lane import Lane
from tokenloom.schemas.errors import printable


def tree_of(root: BaseNode[Any], lane: Lane) -> str:
    lines = [*_lines(root, 0), *list(_lines(lane.last, 1))[:-1], "  Mix -> Rows"]
    for cursor in lane.cursors:
        lines += [f"    Cursor ({printable(cursor.name)}) -> Rows", *_lines(cursor.source, 3)]
    return "\n".join(lines)


def _lines(last: BaseNode[Any], depth: int) -> Iterator[str]:
    for node in upstream(last):
        gives = node.gives.__name__ if isinstance(node, Node) and node.gives else "?"
        yield f"{'  ' * depth}{type(node).__name__}{printable(_detail(node))} -> {gives}"


def _detail(node: BaseNode[Any]) -> str:
    if isinstance(node, Batcher):
        layout = node.layout
        return f" (rank {layout.rank} of {layout.world_size}, {len(layout.own_lanes)} of {layout.lanes} lanes)"
    if isinstance(node, Interleave):
        kinds = sorted({" ".join(filter(None, (file.compression, file.format))) for file in node.data.files})
        return f" (files: {len(node.data.files):,}; {', '.join(kinds)})"
    return ""
