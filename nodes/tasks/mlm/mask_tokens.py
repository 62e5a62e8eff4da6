"""Choosing the tokens to predict, and hiding them (Devlin et al., "BERT")."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import random_for
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.batch.collate import padded
from tokenloom.nodes.steps.batch.each_row import has_failed
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.common import Probability
from tokenloom.schemas.options.context import MaskScheme

# The "bert" scheme's shares of the chosen tokens. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


class MaskTokens(Map[Step, Step]):
    """Hides some of each row's "input_ids", and adds the "labels" that hold them. Each epoch has new masks.

    A token is chosen with `mask_prob`, unless it is special or the row says that it has no loss. "always" writes the
    mask token over it; "bert" does so for 80%, writes a random token for 10%, and leaves 10%. A row in which none was
    chosen gets one hidden, since a batch without a target has no mean loss.
    """

    takes = gives = Step
    costly, hides_tokens = False, True

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        encoder: Encoder,
        mask_prob: Probability = 0.15,
        mask_scheme: MaskScheme = "always",
        seed: int = 0,
    ) -> None:
        super().__init__(source)
        self._chance, self._scheme, self._seed = mask_prob, mask_scheme, seed
        self._mask_id = encoder.need("mask", ", and resize the model's embeddings to match")
        self._is_ordinary = np.ones(Vocabulary(encoder).limit, np.bool_)
        self._is_ordinary[[*encoder.special, self._mask_id]] = False
        self._replacements = np.flatnonzero(self._is_ordinary[: encoder.vocab_size])

    def apply(self, item: Step) -> Step:
        rows = [row for row in item.rows if not has_failed(row)]
        if not all("input_ids" in row.fields for row in rows):
            raise SchemaError('MaskTokens takes rows with "input_ids". Put LeadingTokens or BuildContexts before it.')
        masked = iter(self._masked(rows) if rows else ())
        return item.with_rows([row if has_failed(row) else next(masked) for row in item.rows])

    def _masked(self, rows: list[Row]) -> list[Row]:
        tokens = [row.fields["input_ids"] for row in rows]
        ids = padded(tokens, self._mask_id)
        draws = np.array([random_for(row, self._seed, "token masks", ids.shape[1]) for row in rows])
        eligible = self._is_ordinary[ids] & (ids >= 0)
        for line, row in zip(eligible, rows, strict=True):
            if (allowed := _may_have_loss(row.fields)) is not None:
                line[: len(allowed)] &= allowed
        chosen = eligible & (draws < self._chance)
        bare = np.flatnonzero(eligible.any(1) & ~chosen.any(1) & (self._chance > 0))
        if len(bare):
            nearest = bare, np.where(eligible[bare], draws[bare], np.inf).argmin(1)
            chosen[nearest], draws[nearest] = True, 0
        labels = np.where(chosen, ids, IGNORE_INDEX)
        if self._scheme == "always":
            ids[chosen] = self._mask_id
        else:
            # Given that a token is chosen, its draw is uniform below mask_prob, and so can decide its fate too.
            fates = draws[chosen] / self._chance
            random = self._replacements[(fates * 2**40).astype(np.int64) % len(self._replacements)]
            ids[chosen] = np.select(
                [fates < _MASKED, fates < _MASKED + _REPLACED], [self._mask_id, random], ids[chosen]
            )
        return [
            row.with_fields(row.fields | {"input_ids": ids[number, :length], "labels": labels[number, :length]})
            for number, (row, length) in enumerate(zip(rows, map(len, tokens), strict=True))
        ]


def _may_have_loss(fields: dict[str, Any]) -> Any:
    return fields["labels"] != IGNORE_INDEX if "labels" in fields else fields.get("loss")
