"""Best-fit packing (Ding et al., "Fewer Truncations Improve Language Modeling")."""

from bisect import bisect_left, insort
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from pydantic import InstanceOf, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keys import key_of, permutation
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.window import Window
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.items import Documents
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Row


class _Piece(NamedTuple):
    start: int
    stop: int
    document: int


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
        return len(item.ids)

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[list[Row], int]:
        documents = Documents.join(items)
        pieces = [
            _Piece(at, min(at + self._seq_len, stop), document)
            for document, (start, stop) in enumerate(pairwise(documents.offsets.tolist()))
            for at in range(start, stop, self._seq_len)
        ]
        bins = sorted(map(sorted, self._fill_bins(pieces)))
        if self._key is not None:
            bins = [bins[i] for i in permutation(key_of(self._key, documents.epoch, self.mark), len(bins))]
        self.mark += 1
        origins = documents.origins.take([piece.document for pieces in bins for piece in pieces])
        spans = pairwise(accumulate(map(len, bins), initial=0))
        rows = [_row_of(pieces, documents, origins[a:b]) for pieces, (a, b) in zip(bins, spans, strict=True)]
        return rows, len(documents.ids)

    def _fill_bins(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        bins: list[list[_Piece]] = []
        by_room: list[tuple[int, int]] = []
        for piece in sorted(pieces, key=lambda piece: piece.start - piece.stop):
            length = piece.stop - piece.start
            tightest = bisect_left(by_room, (length, 0))
            if tightest < len(by_room):
                room, number = by_room.pop(tightest)
            else:
                room, number = self._seq_len, len(bins)
                bins.append([])
            bins[number].append(piece)
            if room > length:
                insort(by_room, (room - length, number))
        return bins


def _row_of(pieces: list[_Piece], documents: Documents, origins: Origins) -> Row:
    ids = joined([documents.ids[start:stop] for start, stop, _ in pieces])
    fields: dict[str, Any] = {"input_ids": ids, "pieces": [stop - start for start, stop, _ in pieces]}
    if documents.loss is not None:
        fields["loss"] = joined([documents.loss[start:stop] for start, stop, _ in pieces])
    if documents.extras is not None:
        fields["extras"] = [documents.extras[piece.document] for piece in pieces]
    offset = pieces[0].start - int(documents.offsets[pieces[0].document])
    return Row(fields, origins, len(ids), documents.epoch, offset)
