"""Hiding contexts at random, so that a model learns to do with fewer and shorter ones."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import random_for
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.steps.batch.each_row import EachRow
from tokenloom.nodes.tasks.context.build import builder_before
from tokenloom.schemas.options.common import Probability
from tokenloom.schemas.rows import Row, Step


class MaskContexts(EachRow):
    """Hides a context with `mask_prob`: the share `mask_seq_prob` of those whole, and of the others the end.

    It shortens "context_lengths", from which the attention mask is made. The ids stay.
    """

    costly = False

    @checks_keywords
    def __init__(
        self, source: BaseNode[Step], mask_prob: Probability, mask_seq_prob: Probability = 0.0, seed: int = 0
    ) -> None:
        super().__init__(source)
        self._in_part, self._whole, self._seed = mask_prob, mask_prob * mask_seq_prob, seed
        self._builder = builder_before(self)

    def fields_of(self, row: Row) -> dict[str, Any]:
        number, width = self._builder.shape
        chance, extent = random_for(row, self._seed, "context masks", 2 * number).reshape(2, number)
        # From 1 to context_size - 1, or none where a context is a single token.
        hidden = np.ceil((1 - extent) * (self._builder.context_size - 1)).astype(np.int64)
        hidden[chance >= self._in_part] = 0
        hidden[chance < self._whole] = width
        return row.fields | {"context_lengths": np.minimum(row.fields["context_lengths"], width - hidden)}
