"""Joining documents and cutting them into rows."""

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.pack.base import Packer
from tokenloom.schemas.items import Documents, Row, offsets_of


class ConcatPack(Packer):
    """Rows of `seq_len` tokens, each of which repeats the last `overlap` of the one before.

    A partial row carries over, into the next epoch too. At the stream's end it is a short row, or is dropped.
    """

    def __init__(self, source: BaseNode[Documents], seq_len: int, overlap: int = 0, keep_tail: bool = True) -> None:
        super().__init__(source, seq_len)
        self._overlap, self._keep_tail = overlap, keep_tail

    def cut(self, items: list[Documents], skip: int, last: bool) -> tuple[list[Row], int]:
        used_up = int(np.searchsorted(items[0].offsets, skip, "right")) - 1
        skip -= int(items[0].offsets[used_up])
        blocks = [items[0].since(used_up), *items[1:]]
        documents = Documents.join(blocks)
        total, stride = len(documents.ids), self.wanted - self._overlap
        starts = np.arange(skip, total - self.wanted + 1, stride)
        if last:
            new_tokens = total - skip - (self._overlap if self.mark else 0)
            if self._keep_tail and total - skip > self._overlap:
                starts = np.array([skip])
            else:
                count("cut/tail_tokens", new_tokens)
        self.mark = 1
        stops = np.minimum(starts + self.wanted, total)
        block_numbers = np.searchsorted(offsets_of([len(block.ids) for block in blocks]), starts, "right") - 1
        firsts = np.searchsorted(documents.offsets, starts, "right") - 1
        ends = np.searchsorted(documents.offsets, stops, "left")
        offsets, lengths = documents.offsets.tolist(), np.diff(documents.offsets).tolist()
        rows = []
        for start, stop, first, end, block in zip(
            starts.tolist(), stops.tolist(), firsts.tolist(), ends.tolist(), block_numbers.tolist(), strict=True
        ):
            pieces = lengths[first:end]
            pieces[0] -= start - offsets[first]
            pieces[-1] -= offsets[end] - stop
            fields = {"input_ids": documents.ids[start:stop], "pieces": pieces}
            if documents.loss is not None:
                fields["loss"] = documents.loss[start:stop]
            if documents.extras is not None:
                fields["extras"] = documents.extras[first:end]
            tokens = stop - start - self._overlap
            rows.append(Row(fields, documents.origins[first:end], tokens, blocks[block].epoch, start - offsets[first]))
        return rows, len(rows) * stride
