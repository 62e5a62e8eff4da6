"""Masked language modelling (Devlin et al., "BERT"): a row's tokens, hiding some, and the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keys import random_for
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count, tell
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.steps.batch.collate import Collate, padded
from tokenloom.nodes.steps.batch.each_row import EachRow, has_failed
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import RecordError, SchemaError
from tokenloom.schemas.options.common import Probability
from tokenloom.schemas.options.context import MaskScheme
from tokenloom.schemas.records.window import TokensRecord
from tokenloom.schemas.rows import Row, Step

# The "bert" scheme's shares of the chosen tokens. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1
_NO_TARGET = (
    "A batch has no target. A model that takes the mean loss, as BERT does, then reports NaN, with a gradient of 0. If "
    "it is a rank's filler at an epoch's end, pass drop_last=True, or log only where batch.info.num_targets is not 0."
)


class LeadingTokens(EachRow):
    """From a "record" to "input_ids": the first `seq_len` of its "token_ids". Packed rows pass as they are."""

    costly = False

    @checks_keywords
    def __init__(self, source: BaseNode[Step], seq_len: PositiveInt, encoder: Encoder | None = None) -> None:
        super().__init__(source)
        self._seq_len, self._vocabulary, self._schema = seq_len, Vocabulary(encoder), RecordSchema(TokensRecord)

    def wants(self, row: Row) -> bool:
        return "record" in row.fields

    def fields_of(self, row: Row) -> dict[str, Any]:
        ids = self._schema.one(row.fields["record"])["token_ids"]
        if not len(ids):
            remedy = 'Remove the row, or pass on_error="skip".'
            raise RecordError('"token_ids" is empty', remedy, kind="too_few_tokens", field="token_ids")
        count("cut/tokens_past_seq_len", max(0, len(ids) - self._seq_len))
        return {"input_ids": self._vocabulary.check(ids[: self._seq_len], "token_ids")}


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


class LabelMasked(Collate):
    """Pads the rows of MaskTokens to `seq_len`, or else to the longest: `input_ids`, `labels` and `attention_mask`."""

    shifted_loss = False

    @checks_keywords
    def __init__(self, source: BaseNode[Step], encoder: Encoder, seq_len: PositiveInt | None = None) -> None:
        super().__init__(source)
        if not self.follows_masker:
            raise SchemaError("LabelMasked takes rows with hidden tokens. Put MaskTokens before it.")
        self._pad_id, self._mask_id, self._seq_len = encoder.pad_id or 0, encoder.need("mask"), seq_len

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        if "contexts" in rows[0].fields:
            raise SchemaError("LabelMasked would leave out the rows' contexts. Use PlaceContexts.")
        tokens = [row.fields["input_ids"] for row in rows]
        ids = padded(tokens, self._pad_id, self._seq_len)
        labels = padded([row.fields["labels"] for row in rows], self.ignore_index, self._seq_len)
        present = np.arange(ids.shape[1]) < np.array([[len(row)] for row in tokens])
        return {"input_ids": ids, "labels": labels, "attention_mask": present.astype(np.int64)}

    def count_targets(self, arrays: dict[str, Any]) -> int:
        targets = super().count_targets(arrays)
        if not targets:
            tell("no target", _NO_TARGET)
        return targets

    def stand_in(self) -> dict[str, Any]:
        return {"input_ids": np.array([self._mask_id]), "labels": np.array([self.ignore_index])}
