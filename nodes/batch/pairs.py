"""The batch of preference pairs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.padded import LabelPadded
from tokenloom.nodes.chat.logps_file import RECOMPUTE, LogpsFile, key_of_side
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.chat import DpoOptions

_SIDES = ("chosen", "rejected")


class LabelPairs(LabelPadded):
    """All the chosen sides and then all the rejected ones, with `loss_mask` and the pairs' own values."""

    def __init__(
        self,
        source: BaseNode[Step],
        pad_id: int,
        options: DpoOptions,
        mean_consistency: Callable[[], float],
        reference: LogpsFile | None = None,
    ) -> None:
        super().__init__(source, pad_id, left=options.padding_side == "left", multiple=options.pad_to_multiple_of)
        self._consistency, self._mean, self._reference = options.consistency, mean_consistency, reference

    def examples(self, rows: list[Row]) -> list[tuple[Any, Any]]:
        return [(row.fields[side], row.fields[f"{side}_loss"]) for side in _SIDES for row in rows]

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        batch = super().arrays(rows)
        batch["loss_mask"] = (batch["labels"] != IGNORE_INDEX).astype(np.int64)
        if self._consistency:
            # Every rank asks for the mean at its first batch, needed or not, so that their states agree.
            mean = self._mean()
            scores = [row.fields["consistency"] if self._consistency == "per_pair" else None for row in rows]
            batch["consistency"] = np.array([mean if score is None else score for score in scores], np.float32)
        if self._reference:
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = self._logps(self._reference, rows)
        return batch

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        lines = fillers + [number + len(arrays["labels"]) // 2 for number in fillers]
        super().mask_fillers(arrays, lines)
        arrays["loss_mask"][lines] = 0
        for name in arrays.keys() & {"ref_chosen_logps", "ref_rejected_logps"}:
            arrays[name][fillers] = 0

    def _logps(self, reference: LogpsFile, rows: list[Row]) -> NDArray[np.float32]:
        logps, found = reference.find([key_of_side(*side) for side in self.examples(rows)])
        if not found.all():
            side, number = divmod(int(found.argmin()), len(rows))
            problem = f"the reference_logps file lacks this pair's {_SIDES[side]} side, as it is tokenized now"
            raise DataError(problem, RECOMPUTE, kind="missing_logps").at(*rows[number].origins[0])
        return logps.reshape(2, -1)
