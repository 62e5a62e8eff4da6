"""Choosing the tokens to predict, and hiding them (Devlin et al., "BERT")."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.collate import Collate, padded
from tokenloom.nodes.core.keys import row_key, uniform
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import Vocabulary
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.context import MlmOptions

# The "bert" scheme's shares of the chosen tokens. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


class MaskTokens(Collate):
    shifted_loss = False

    def __init__(self, source: BaseNode[Step], options: MlmOptions, encoder: Encoder) -> None:
        super().__init__(source)
        self._options, self._pad_id = options, encoder.pad_id or 0
        self._mask_id = encoder.need("mask", ", and resize the model's embeddings to match")
        self._is_ordinary = np.ones(Vocabulary(encoder).limit, np.bool_)
        self._is_ordinary[[*encoder.special, self._mask_id]] = False
        self._replacements = np.flatnonzero(self._is_ordinary[: encoder.vocab_size])
        self._positions = np.arange(options.seq_len)

    def arrays(self, rows: list[Row]) -> dict[str, Any]:
        options, tokens = self._options, [row.fields["input_ids"] for row in rows]
        ids = padded(tokens, self._pad_id, options.seq_len)
        present = self._positions < np.array([[len(row)] for row in tokens])
        draws = np.array([uniform(row_key(options.seed, "token masks", row), self._positions) for row in rows])
        chosen = (draws < options.mask_prob) & present & self._is_ordinary[ids]
        labels = np.where(chosen, ids, self.ignore_index)
        if options.mask_scheme == "always":
            ids[chosen] = self._mask_id
        else:
            # Given that a token is chosen, its draw is uniform below mask_prob, and so can decide its fate too.
            fates = draws[chosen] / options.mask_prob
            random = self._replacements[(fates * 2**40).astype(np.int64) % len(self._replacements)]
            ids[chosen] = np.select(
                [fates < _MASKED, fates < _MASKED + _REPLACED], [self._mask_id, random], ids[chosen]
            )
        return {"input_ids": ids, "labels": labels, "attention_mask": present.astype(np.int64)}

    def stand_in(self) -> dict[str, Any]:
        return {"input_ids": np.array([self._mask_id])}
