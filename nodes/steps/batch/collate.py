"""From a step's rows to a batch of tensors."""

from collections.abc import Sequence
from itertools import chain, repeat
from operator import sub
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import tell
from tokenloom.nodes.core.node import Map, Node, upstream
from tokenloom.nodes.steps.batch.about import RowOrigins, about_rows
from tokenloom.nodes.steps.batch.each_row import has_failed
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.batch import IGNORE_INDEX, Batch, BatchInfo, Objective
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.media import LOADED
from tokenloom.schemas.rows import Rows, Step

_DECIDE_TARGETS = {"arrays", "count_targets", "targets_in", "shifted_loss", "encoder_decoder"}


class Collate(Map[Step, Batch]):
    """A subclass lays the rows out in `arrays`. This class masks the fillers, counts the targets and adds `info`."""

    takes, gives = Step, Batch
    costly = False
    ignore_index = IGNORE_INDEX
    shifted_loss = True
    """Whether the model predicts each label from the position before, so that the first is no target."""
    encoder_decoder = False
    """Whether the labels are a decoder's own sequence, of any length, while `input_ids` go to an encoder."""
    reads: frozenset[str] | None = None
    """All the fields of a row that it uses, so that any other is reported. A subclass lists its own."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        lays_out = next(kind for kind in cls.__mro__ if vars(kind).keys() & _DECIDE_TARGETS)
        if "targets_in" not in vars(lays_out):
            cls.targets_in = Collate.targets_in  # type: ignore[method-assign]

    def __init__(self, source: BaseNode[Step]) -> None:
        super().__init__(source)
        self.follows_masker = any(isinstance(node, Node) and node.hides_tokens for node in upstream(source))
        """If so, each row brings its "labels"."""
        self._is_ours = type(self).__module__.startswith("tokenloom.")

    @property
    def objective(self) -> Objective:
        if self.encoder_decoder:
            return "encoder_decoder"
        return "causal" if self.shifted_loss and not self.follows_masker else "masked"

    def refuse_hidden_tokens(self) -> None:
        """For a node that makes its labels of the ids, and so would teach the model the mask token."""
        if self.follows_masker:
            name = type(self).__name__
            raise SchemaError(f"{name} cannot label rows with hidden tokens. Use LabelMasked or PlaceContexts.")

    def arrays(self, rows: Rows) -> dict[str, Any]:
        """The batch's values. Arrays must be new ones, and become tensors."""
        raise NotImplementedError

    def targets_in(self, rows: Columns) -> Integers | None:
        """How many each row will have, for its source's count. A class with `arrays` of its own must say so anew."""
        return None

    def stand_in(self) -> dict[str, Any]:
        """Fields that make a harmless row, for a step in which every row has failed."""
        raise NotImplementedError

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        self._labels_in(arrays)[fillers] = self.ignore_index

    def count_targets(self, arrays: dict[str, Any]) -> int:
        targets, causal = self._labels_in(arrays) != self.ignore_index, self.objective == "causal"
        return int(np.count_nonzero(targets) - (np.count_nonzero(targets[..., 0]) if causal else 0))

    def _labels_in(self, arrays: dict[str, Any]) -> Any:
        if "labels" not in arrays:
            raise SchemaError(f'{type(self).__name__} gives no "labels", so it needs mask_fillers and count_targets.')
        return arrays["labels"]

    def metrics(self, step: Step) -> dict[str, float]:
        return {}

    def run(self, item: Step) -> Batch:
        # Our own lay out all of a run alike, so its first batch stands for the rest.
        return self.apply(item) if self._is_ours and item.rows.follows_others else super().run(item)

    def apply(self, item: Step) -> Batch:
        rows, objective = item.rows, self.objective
        about, span = about_rows(rows, self.targets_in if objective == "causal" else None)
        names = about.fields(span.start)
        if (reads := vars(type(self)).get("reads")) and not names <= reads and (unread := names - reads - {LOADED}):
            name, remedy = type(self).__name__, 'Set "loss" to choose the targets, or write a Collate that uses them.'
            if "labels" in unread:
                raise SchemaError(f'{name} makes its own labels, and would pass over the rows\' "labels". {remedy}')
            tell("unread fields", f"{name} leaves {sorted(unread)} of each row out of the batch. {remedy}")
        filler = about.fillers[span]
        if True in filler:
            fields = next((row.fields for row in rows if not has_failed(row)), None) or self.stand_in()
            arrays = self.arrays(Rows(row.with_fields(fields) if has_failed(row) else row for row in rows))
            self.mask_fillers(arrays, np.flatnonzero(filler).tolist())
        else:
            arrays = self.arrays(rows)
        targets = self.count_targets(arrays) if about.targets is None else sum(about.targets[span])
        if not targets and "labels" in arrays:
            # transformers then divides the summed loss by this, and not by zero.
            arrays["num_items_in_batch"] = 1
        step = item.number, item.epoch, targets, filler, item.global_rows, about.ids[span], self.metrics(item)
        batch = Batch({name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in arrays.items()})
        places = RowOrigins(about.places, span, range(len(filler)))
        batch.info = BatchInfo(*step, places, item.after, objective, sum(about.tokens[span]))
        if LOADED in names:
            batch.info.items = rows.views(LOADED)
        return batch


def padded(
    rows: Sequence[NDArray[Any]], value: float, width: int | None = None, *, left: bool = False, dtype: type = np.int64
) -> NDArray[Any]:
    """The rows as one new array, padded to `width` or else to the longest."""
    lengths, arrays = list(map(len, rows)), list(map(np.asarray, rows))
    width = max(lengths) if width is None else width
    if (longest := max(lengths, default=width)) > width:
        raise SchemaError(f"A row has {longest} values, but the batch is {width} wide. Check each step's seq_len.")
    if (shortest := min(lengths, default=width)) < width:
        padding: NDArray[Any] = np.full(width - shortest, value, dtype)
        pads = map(padding.__getitem__, map(slice, map(sub, repeat(width), lengths)))
        arrays = list(map(np.asarray, arrays, repeat(dtype)))
        arrays = list(chain.from_iterable(zip(*((pads, arrays) if left else (arrays, pads)), strict=True)))
    return joined(arrays, dtype).reshape(len(rows), width)
