"""The batch of preference pairs."""

import os
from collections.abc import Sequence
from datetime import date
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Kept, Once
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.batch.padded import LabelPadded
from tokenloom.nodes.steps.chat.consistency import MEAN, mean_consistency
from tokenloom.nodes.steps.chat.logps_file import RECOMPUTE, LogpsFile, key_of_side
from tokenloom.nodes.steps.chat.template import DATE
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.columns import Columns
from tokenloom.schemas.errors import DataError, OptionError, SchemaError
from tokenloom.schemas.form import Form
from tokenloom.schemas.media import LOADED
from tokenloom.schemas.rows import Row, Rows, Step

_SIDES = ("chosen", "rejected")


class LabelPairs(LabelPadded):
    """All the chosen sides and then all the rejected ones, with `loss_mask` and the pairs' own values.

    "margin" comes where a pair has one. `consistency` adds each pair's score or the mean of all.
    `reference_logps` is a file of graphs.reference_logps.
    """

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        pad_id: int,
        *,
        consistency: Literal["per_pair", "mean"] | None = None,
        reference_logps: str | os.PathLike[str] | None = None,
        chat_date: date | None = None,
        kept: Kept | None = None,
        once: Once | None = None,
        **padding: Any,
    ) -> None:
        super().__init__(source, pad_id, **padding)
        if consistency and not kept:
            raise OptionError("consistency needs the mean over all the data, so make LabelPairs a step of a graph.")
        self._consistency, self._kept = consistency, kept
        self._reference = None if reference_logps is None else (once or Once())(LogpsFile.read, reference_logps)

    @classmethod
    def declare(  # type: ignore[override]
        cls, consistency: str | None, reference_logps: Any, chat_date: date | None, once: Once | None
    ) -> Declaration:
        keeps: dict[str, Any] = {MEAN: mean_consistency} if consistency else {}
        reference = None if reference_logps is None else (once or Once())(LogpsFile.read, reference_logps)
        if reference and reference.chat_date and not chat_date:
            # The file's sides are found by their ids, so a template must print the date that it printed then.
            keeps[DATE] = lambda *_: reference.chat_date
        own = Form(rows_are="pairs", has_consistency=bool(consistency), has_reference_logps=reference is not None)
        return Declaration(keeps=keeps, form=own)

    def examples(self, rows: Columns) -> tuple[list[Any], list[Any]]:
        (chosen, chosen_loss), (rejected, loss) = (
            (rows.views(side), rows.loss(side, f"{side}_loss")) for side in _SIDES
        )
        return chosen + rejected, chosen_loss + loss

    targets_in = LabelPadded.targets_in

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch = super().arrays(rows)
        batch["loss_mask"] = (batch["labels"] != IGNORE_INDEX).astype(np.int64)
        if self._consistency and self._kept:
            mean = self._kept.get(MEAN)
            scores = [self._score_of(row) if self._consistency == "per_pair" else None for row in rows]
            batch["consistency"] = np.array([mean if score is None else score for score in scores], np.float32)
        if (columns := Rows.of(rows).columns).has("margin"):
            batch["margin"] = np.array([margin or 0 for margin in columns.views("margin")], np.float32)
        if self._reference:
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = self._logps(self._reference, rows, columns)
        return batch

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        lines = fillers + [number + len(arrays["labels"]) // 2 for number in fillers]
        super().mask_fillers(arrays, lines)
        arrays["loss_mask"][lines] = 0
        for name in arrays.keys() & {"ref_chosen_logps", "ref_rejected_logps"}:
            arrays[name][fillers] = 0

    def _score_of(self, row: Row) -> Any:
        if "consistency" not in row.fields:
            raise SchemaError("LabelPairs has consistency, but the rows have no score. Give EncodePairs it too.")
        return row.fields["consistency"]

    def _logps(self, reference: LogpsFile, rows: Sequence[Row], columns: Columns) -> NDArray[np.float32]:
        logps, found = reference.find(list(map(key_of_side, *self.examples(columns), columns.views(LOADED) * 2)))
        found |= np.tile(columns.number("filler") > 0, 2)
        if not found.all():
            side, number = divmod(int(found.argmin()), len(rows))
            problem = f"the reference_logps file lacks this pair's {_SIDES[side]} side, as it is tokenized now"
            raise DataError(problem, RECOMPUTE, kind="missing_logps").at(*rows[number].origins[0])
        return logps.reshape(2, -1)
