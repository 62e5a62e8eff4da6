"""The batch of graphs.multimodal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokenloom.nodes.steps.batch.padded import LabelPadded
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.rows import Row


class LabelMultimodal(LabelPadded):
    """Adds each modality's items, as a list for each row, and any `task_labels` with their `task_mask`."""

    targets_in = LabelPadded.targets_in

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        first = rows[0].fields
        batch = super().arrays(rows) | {name: [row.fields["items"][name] for row in rows] for name in first["items"]}
        if first["tasks"]:
            batch["task_labels"] = {column: _stacked(rows, column) for column in first["tasks"]}
            batch["task_mask"] = np.array([not row.filler for row in rows])
        return batch


def _stacked(rows: Sequence[Row], column: str) -> torch.Tensor:
    places = {row.fields["tasks"][column].shape: row.origins[0] for row in rows if not row.filler}
    if len(places) > 1:
        (other_shape, (file, position)), (shape, place), *_ = places.items()
        problem = (
            f'the label "{column}" has the shape {list(shape)}, but {list(other_shape)} at {file.describe(position)}'
        )
        raise DataError(problem, "Give all of a task's labels one shape.", kind="task_shape").at(*place)
    return torch.stack([row.fields["tasks"][column] for row in rows])
