"""Best-fit packing (Ding et al., "Fewer Truncations Improve Language Modeling")."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import InstanceOf, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.window import Window
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.columns import Columns, Integers, Spans
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents, offsets_of
from tokenloom.schemas.media import HELD_BYTES, MOST_HELD_BYTES
from tokenloom.schemas.rows import Row, Rows


class BestFitPack(Window[Documents, Row]):
    """Never splits a document that fits in a row, and cuts longer ones into pieces.

    Rows come out longest pieces first, so they are shuffled by `key` or, without one, put in their documents' order.
    """

    takes, gives = Documents, Row
    within_epoch, key_purpose = True, "bins"

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Documents],
        seq_len: PositiveInt,
        key: int | str | None = None,
        *,
        shuffle: bool = True,
        geometry: Geometry = GEOMETRY,
    ) -> None:
        super().__init__(source, geometry.best_fit_tokens(seq_len))
        self._seq_len, self._key = seq_len, key if shuffle else None

    @classmethod
    def declare(cls, seq_len: int | None, geometry: InstanceOf[Geometry]) -> Declaration:
        return Declaration(held_tokens=geometry.best_fit_tokens(seq_len or 0))

    def size(self, item: Documents) -> int:
        """Images and clips that are held in memory close a window early."""
        if not (item.extras and HELD_BYTES in item.extras[0]):
            return len(item.ids)
        return max(len(item.ids), sum(own.get(HELD_BYTES, 0) for own in item.extras) * self.wanted // MOST_HELD_BYTES)

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[Sequence[Row], int]:
        documents = Documents.join(items)
        counts = -((documents.offsets[:-1] - documents.offsets[1:]) // self._seq_len)
        owners = np.arange(len(counts)).repeat(counts)
        offsets = (np.arange(len(owners)) - offsets_of(counts)[owners]) * self._seq_len
        starts = documents.offsets[owners] + offsets
        lengths = np.minimum(documents.offsets[owners + 1] - starts, self._seq_len)
        _, firsts, bins = np.unique(self._bins_of(lengths), return_index=True, return_inverse=True)
        in_order = firsts.argsort()
        if self._key is not None:
            in_order = in_order[permutation(key_of(self._key, documents.epoch, self.mark), len(firsts))]
        self.mark += 1
        row_of_piece = in_order.argsort()[bins]
        order, edges = row_of_piece.argsort(kind="stable"), offsets_of(np.bincount(row_of_piece))
        spans = starts[order].tolist(), (starts + lengths)[order].tolist()
        tokens, owners = offsets_of(lengths[order])[edges], owners[order]

        def packed(values: NDArray[Any]) -> Spans:
            return Spans.of(joined(list(map(values.__getitem__, map(slice, *spans))), values.dtype), tokens)

        fields = {"input_ids": packed(documents.ids), "pieces": Spans.of(lengths[order], edges)}
        if documents.loss is not None:
            fields["loss"] = packed(documents.loss)
        if documents.extras is not None:
            fields["extras"] = Spans.of(list(map(documents.extras.__getitem__, owners.tolist())), edges)
        origins, offsets = Spans.of(documents.origins.take(owners), edges), offsets[order[edges[:-1]]]
        columns = Columns.of(origins, fields, tokens=np.diff(tokens), epoch=documents.epoch, offset=offsets)
        return Rows(columns), sum(map(self.size, items))

    def _bins_of(self, lengths: Integers) -> Integers:
        """The longest pieces go first, each to the fullest bin that has room for it."""
        order = np.argsort(-lengths, kind="stable")
        made = int(np.count_nonzero(lengths == self._seq_len))
        chosen, by_room = list(range(made)), list[tuple[int, int]]()
        for length in lengths[order[made:]].tolist():
            tightest = bisect_left(by_room, (length, 0))
            if tightest < len(by_room):
                room, number = by_room.pop(tightest)
            else:
                room, number, made = self._seq_len, made, made + 1
            chosen.append(number)
            if room > length:
                insort(by_room, (room - length, number))
        bins = np.empty(len(lengths), np.int64)
        bins[order] = chosen
        return bins
