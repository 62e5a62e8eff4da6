"""Linear packing: one joined stream."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.pack.concat import ConcatPack
from tokenloom.schemas.columns import Columns, Integers, Spans
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents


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

    def _columns(self, origins: Spans, fields: dict[str, Spans], numbers: dict[str, Integers]) -> Columns:
        # A row's first document came with the row before, unless it starts the stream.
        documents = origins.stops - origins.starts - 1
        documents[:1] += not self.mark
        fields.pop("extras", None)
        return super()._columns(origins, fields, numbers | {"documents": documents})
