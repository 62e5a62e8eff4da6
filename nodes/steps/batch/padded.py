"""The batch of examples that each have a row of their own."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.batch.collate import Collate, loss_flags, padded
from tokenloom.schemas.batch import IGNORE_INDEX, Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form
from tokenloom.schemas.rows import Row, Step


class LabelPadded(Collate):
    """Gives `input_ids`, `attention_mask` and `labels`, padded to the longest row, and `position_ids` if on the left.

    It takes "input_ids", all of which are targets unless "loss" flags some.
    Rows that have a "record" give the list `records` too.
    """

    reads = frozenset({"input_ids", "loss", "pieces", "extras", "id", "record"})

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        pad_id: int,
        *,
        padding_side: Literal["right", "left"] = "right",
        pad_to_multiple_of: PositiveInt | None = None,
    ) -> None:
        super().__init__(source)
        self.refuse_hidden_tokens()
        self._pad_id, self._left, self._multiple = pad_id, padding_side == "left", pad_to_multiple_of or 1

    @classmethod
    def declare(cls, padding_side: str, pad_to_multiple_of: PositiveInt | None) -> Declaration:
        return Declaration(form=Form(pads_left=padding_side == "left", width_multiple=pad_to_multiple_of or 1))

    def examples(self, rows: list[Row]) -> list[tuple[Any, Any]]:
        """The ids and the loss flags of each line of the batch."""
        return [(row.fields["input_ids"], _loss_of(row.fields)) for row in rows]

    def targets_in(self, row: Row) -> int:
        return sum(int(np.count_nonzero(loss[1:])) for _, loss in self.examples([row]))

    def stand_in(self) -> dict[str, Any]:
        return {"input_ids": np.array([self._pad_id], np.int32), "loss": np.zeros(1, np.bool_)}

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        all_ids, losses = zip(*self.examples(rows), strict=True)
        lengths = np.array(list(map(len, all_ids)))
        width = -(-int(lengths.max()) // self._multiple) * self._multiple
        ids = padded(all_ids, self._pad_id, width, left=self._left)
        loss = padded(list(map(loss_flags, all_ids, losses)), False, width, left=self._left, dtype=np.bool_)
        columns = np.arange(width)
        mask = (columns[::-1] if self._left else columns) < lengths[:, None]
        batch = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(loss, ids, IGNORE_INDEX)}
        if self._left:
            # Otherwise padding would be made to predict a row's first token.
            batch["labels"][np.arange(len(lengths)), width - lengths] = IGNORE_INDEX
            batch["position_ids"] = np.maximum(0, columns - (width - lengths)[:, None])
        return batch | ({"records": [row.fields["record"] for row in rows]} if "record" in rows[0].fields else {})


def _loss_of(fields: dict[str, Any]) -> Any:
    return fields["loss"] if "loss" in fields else np.ones(len(fields["input_ids"]), np.bool_)


class IgnoreWith(Map[Batch, Batch]):
    """Writes another id for "no loss". It comes last, because that id may also be a real token's."""

    takes = gives = Batch
    costly = False

    def __init__(self, source: BaseNode[Batch], ignore_index: int) -> None:
        super().__init__(source)
        self._index = ignore_index

    @classmethod
    def declare(cls, ignore_index: int) -> Declaration:
        return Declaration(form=Form(ignore_index=ignore_index))

    def apply(self, item: Batch) -> Batch:
        if self._index == IGNORE_INDEX:
            return item
        if "labels" in item and (item["labels"] == self._index).any():
            raise OptionError(
                f"The id {self._index} is both a target and ignore_index, so that token would never be learnt. Pass "
                "ignore_index=-100 or, for a loss that looks for the pad id, give the tokenizer a pad token of its own."
            )
        names = item.keys() & {"labels", "shift_labels"}
        labels = {name: item[name].masked_fill(item[name] == IGNORE_INDEX, self._index) for name in names}
        return Batch.of(item | labels, item.info)
