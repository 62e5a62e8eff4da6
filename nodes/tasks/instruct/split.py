"""Sharing out an example's tokens between the encoder and the decoder, and batching both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.batch.collate import padded
from tokenloom.nodes.steps.batch.padded import LabelPadded
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.form import Form
from tokenloom.schemas.rows import Row, Step


class SplitInstruction(Map[Row, Row]):
    """Moves a row's first tokens to "context_ids". Its "loss" must mark the answer.

    Its keywords mean what the options of graphs.long_instruct do.
    """

    takes = gives = Row
    costly = False

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Row],
        seq_len: PositiveInt,
        num_context: PositiveInt,
        context_size: PositiveInt,
        *,
        split: Literal["encoder_first", "decoder_first", "head"] = "encoder_first",
        partial_context: Literal["pad", "drop"] = "pad",
        train_on: Literal["answer", "all"] = "answer",
    ) -> None:
        super().__init__(source)
        self._seq_len, self._num_context, self._context_size = seq_len, num_context, context_size
        self._split, self._partial_context, self._train_on = split, partial_context, train_on

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(form=Form(has_answers=True, contexts_in="encoder"))

    def apply(self, item: Row) -> Row:
        ids, answer = item.fields["input_ids"], item.fields["loss"]
        start, stop, decoder = self._edges(len(ids), len(ids) - int(np.count_nonzero(answer)))
        count("cut/overlong_tokens", start + decoder - stop)
        size = self._context_size
        if self._partial_context == "drop" and stop - start > size:
            partial = (stop - start) % size
            count("cut/partial_context_tokens", partial)
            stop -= partial
        count("cut/answer_tokens_in_encoder", int(np.count_nonzero(answer[start:stop])))
        loss = answer[decoder:] if self._train_on == "answer" else np.ones(len(ids) - decoder, bool)
        fields = {**item.fields, "context_ids": ids[start:stop], "input_ids": ids[decoder:], "loss": loss}
        return replace(item, fields=fields, tokens=stop - start + len(loss))

    def _edges(self, total: int, question: int) -> tuple[int, int, int]:
        """Where the encoder's tokens start and stop, and where the decoder's start."""
        size, capacity = self._context_size, self._num_context * self._context_size
        excess = max(0, total - self._seq_len)

        def all_contexts_but_one(tokens: int) -> int:
            return min(max(0, tokens // size - 1) * size, capacity)

        if self._split == "head":
            stop = excess + all_contexts_but_one(total - excess)
            return excess, stop, stop
        if self._split == "decoder_first" or excess > capacity:
            return 0, min(excess, capacity), excess
        stop = all_contexts_but_one(question)
        return 0, stop, stop


class PadInstructions(LabelPadded):
    """Adds the encoders, padded with empty contexts to the batch's most, or to `least_contexts`."""

    @checks_keywords
    def __init__(
        self, source: BaseNode[Step], encoder: Encoder, context_size: PositiveInt, least_contexts: PositiveInt = 1
    ) -> None:
        super().__init__(source, encoder.need("eos"))
        self._size, self._least = context_size, least_contexts

    targets_in = LabelPadded.targets_in

    def arrays(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch, encoders = super().arrays(rows), [row.fields["context_ids"] for row in rows]
        lengths = np.array(list(map(len, encoders)))
        contexts = max(self._least, -(-int(lengths.max()) // self._size))
        width, shape = contexts * self._size, (len(rows), contexts, self._size)
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64).reshape(shape)
        # Flash attention cannot take a context that is masked entirely.
        mask[..., 0] = 1
        return batch | {
            "encoder_input_ids": padded(encoders, self._pad_id, width).reshape(shape),
            "encoder_attention_mask": mask,
            "query_length": batch["attention_mask"].sum(axis=1),
        }
