"""From a step's rows to a batch of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom.nodes.batch.each_row import has_failed
from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.node import Map
from tokenloom.schemas.batch import IGNORE_INDEX, Batch, BatchInfo
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.items import Row, Step


class Collate(Map[Step, Batch]):
    """A subclass lays the rows out in `arrays`. This class masks the fillers, counts the targets and adds `info`."""

    takes, gives = Step, Batch
    costly = False
    ignore_index = IGNORE_INDEX
    shifted_loss = True
    """Whether the model predicts each label from the position before, so that the first is no target."""

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        """The batch's values. Arrays must be new ones, and become tensors."""
        raise NotImplementedError

    def stand_in(self) -> dict[str, Any]:
        """Fields that make a harmless row, for a step in which every row has failed."""
        raise NotImplementedError

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        self._labels_in(arrays)[fillers] = self.ignore_index

    def count_targets(self, arrays: dict[str, Any]) -> int:
        targets = self._labels_in(arrays) != self.ignore_index
        return int(np.count_nonzero(targets) - (np.count_nonzero(targets[..., 0]) if self.shifted_loss else 0))

    def _labels_in(self, arrays: dict[str, Any]) -> Any:
        if "labels" not in arrays:
            raise SchemaError(f'{type(self).__name__} gives no "labels", so it needs mask_fillers and count_targets.')
        return arrays["labels"]

    def metrics(self, step: Step) -> dict[str, float]:
        return {}

    def apply(self, item: Step) -> Batch:
        rows = item.rows
        filler = [row.filler for row in rows]
        ids = [_id_of(row) for row in rows]
        if any(filler):
            fields = next((row.fields for row in rows if not has_failed(row)), None) or self.stand_in()
            arrays = self.arrays([row.with_fields(fields) if has_failed(row) else row for row in rows])
            self.mask_fillers(arrays, np.flatnonzero(filler).tolist())
        else:
            arrays = self.arrays(rows)
        targets = self.count_targets(arrays)
        if not targets and "labels" in arrays:
            # transformers then divides the summed loss by this, and not by zero.
            arrays["num_items_in_batch"] = 1
        places = [row.origins for row in rows]
        info = BatchInfo(
            item.number, item.epoch, targets, filler, item.global_rows, ids, self.metrics(item), places, item.after
        )
        tensors = {name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in arrays.items()}
        return Batch.of(tensors, info)


def _id_of(row: Row) -> Any:
    """A packed row gives the list of its documents' ids."""
    extras = row.fields.get("extras")
    return row.fields.get("id") if extras is None else [document.get("id") for document in extras]


def padded(
    rows: Sequence[NDArray[Any]], value: float, width: int | None = None, *, left: bool = False, dtype: type = np.int64
) -> NDArray[Any]:
    """The rows as one new array, padded to `width` or else to the longest."""
    width = max(map(len, rows)) if width is None else width
    if all(len(row) == width for row in rows):
        return joined(rows, dtype).reshape(len(rows), width)
    result: NDArray[Any] = np.full((len(rows), width), value, dtype)
    for line, row in zip(result, rows, strict=True):
        line[slice(width - len(row), None) if left else slice(len(row))] = row
    return result
