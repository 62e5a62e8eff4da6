"""Linear packing: one joined stream."""

from dataclasses import replace

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.pack.concat import ConcatPack
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents
from tokenloom.schemas.rows import Row


class LinearPack(ConcatPack):
    """Each row reads `seq_len` + 1 tokens and advances by `seq_len`."""

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Documents],
        seq_len: int,
        keep_tail: bool = True,
        *,
        geometry: Geometry = GEOMETRY,
    ) -> None:
        super().__init__(source, seq_len + 1, overlap=1, keep_tail=keep_tail, geometry=geometry)

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(changes_length=False)

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[list[Row], int]:
        starts_stream = not self.mark
        rows, used = super().cut([replace(item, extras=None) for item in items], skip, last)
        for row in rows:
            # Its first document came with the row before, unless it starts the stream.
            row.documents, starts_stream = len(row.origins) - 1 + starts_stream, False
        return rows, used
