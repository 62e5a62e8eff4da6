"""Hiding contexts at random, so that a model learns to do with fewer and shorter ones."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.each_row import EachRow
from tokenloom.nodes.core.keys import row_key, uniform
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.context import ContextOptions


class MaskContexts(EachRow):
    """Shortens "context_lengths", from which the attention mask is made. The ids stay."""

    costly = False

    def __init__(self, source: BaseNode[Step], options: ContextOptions) -> None:
        super().__init__(source)
        self._options = options
        number, self._width = options.context_shape
        self._draws = np.arange(2 * number).reshape(2, number)

    def fields_of(self, row: Row) -> dict[str, Any]:
        options = self._options
        chance, extent = uniform(row_key(options.seed, "context masks", row), self._draws)
        # From 1 to context_size - 1, or none where a context is a single token.
        hidden = np.ceil((1 - extent) * (options.context_size - 1)).astype(np.int64)
        hidden[chance >= options.mask_prob] = 0
        hidden[chance < options.mask_prob * options.mask_seq_prob] = self._width
        return row.fields | {"context_lengths": np.minimum(row.fields["context_lengths"], self._width - hidden)}
