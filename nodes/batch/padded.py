"""The batch of examples that each have a row of their own."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import Collate, padded
from tokenloom.nodes.core.node import Map
from tokenloom.schemas.batch import IGNORE_INDEX, Batch
from tokenloom.schemas.items import Row, Step


class LabelPadded(Collate):
    """Takes rows with "input_ids" and "loss". Gives `input_ids`, `attention_mask` and `labels`, padded to the longest.

    Rows that have a "record" give the list `records` too.
    """

    def __init__(self, source: BaseNode[Step], pad_id: int, *, left: bool = False, multiple: int | None = None) -> None:
        super().__init__(source)
        self._pad_id, self._left, self._multiple = pad_id, left, multiple or 1

    def examples(self, rows: list[Row]) -> list[tuple[Any, Any]]:
        """The ids and the loss flags of each line of the batch."""
        return [(row.fields["input_ids"], row.fields["loss"]) for row in rows]

    def stand_in(self) -> dict[str, Any]:
        return {"input_ids": np.array([self._pad_id], np.int32), "loss": np.zeros(1, np.bool_)}

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        all_ids, losses = zip(*self.examples(rows), strict=True)
        lengths = np.array(list(map(len, all_ids)))
        width = -(-int(lengths.max()) // self._multiple) * self._multiple
        ids = padded(all_ids, self._pad_id, width, left=self._left)
        loss = padded(losses, False, width, left=self._left, dtype=np.bool_)
        columns = np.arange(width)
        if self._left:
            # Otherwise padding would be made to predict a row's first token.
            loss[np.arange(len(lengths)), width - lengths] = False
        mask = (columns[::-1] if self._left else columns) < lengths[:, None]
        batch = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(loss, ids, IGNORE_INDEX)}
        return batch | ({"records": [row.fields["record"] for row in rows]} if "record" in rows[0].fields else {})


class IgnoreWith(Map[Batch, Batch]):
    """Writes another id for "no loss". It comes last, because that id may also be a real token's."""

    takes = gives = Batch
    costly = False

    def __init__(self, source: BaseNode[Batch], ignore_index: int) -> None:
        super().__init__(source)
        self._index = ignore_index

    def apply(self, item: Batch) -> Batch:
        names = item.keys() & {"labels", "shift_labels"}
        labels = {name: item[name].masked_fill(item[name] == IGNORE_INDEX, self._index) for name in names}
        return Batch.of(item | labels, item.info)


def ignoring_with(source: BaseNode[Batch], ignore_index: int) -> BaseNode[Batch]:
    return source if ignore_index == IGNORE_INDEX else IgnoreWith(source, ignore_index)
