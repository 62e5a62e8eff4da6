"""Choosing the decoder's tokens and the contexts from a window."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.each_row import EachRow
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.tokens.documents import IdArray
from tokenloom.nodes.tokens.ready_ids import Vocabulary
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.context import ContextOptions
from tokenloom.schemas.records.window import WindowRecord

_NOTHING = np.empty(0, np.int32)


class ChooseContexts(EachRow):
    """From a "record" to "input_ids" and, unless they are retrieved, "contexts", their lengths and their scores."""

    costly = False

    def __init__(self, source: BaseNode[Step], options: ContextOptions, vocabulary: Vocabulary, eos_id: int) -> None:
        super().__init__(source)
        self._seq_len, self._shape, self._tokens = options.seq_len, options.context_shape, options.context_tokens
        self._kind, self._scored = options.filled_with, options.placement == "replug"
        self._schema, self._vocabulary = RecordSchema(WindowRecord), vocabulary
        self._dummies = np.full(self._tokens, eos_id)
        self._lengths = np.full(options.num_context, options.context_size)

    def fields_of(self, row: Row) -> dict[str, Any]:
        record = self._schema.one(row.fields["record"])
        previous = record.get("prev_token_ids")
        previous = _NOTHING if previous is None else previous
        ids = self._vocabulary.check(self._decoder_ids(record["token_ids"], previous), "token_ids")
        if self._kind is None or self._kind == "retrieved":
            return {"input_ids": ids}
        contexts = self._contexts(ids, previous).reshape(self._shape)
        fields = {"input_ids": ids, "contexts": contexts, "context_lengths": self._lengths}
        if self._scored:
            fields["context_scores"] = self._scores(record.get("context_scores"))
        return fields

    def _decoder_ids(self, current: IdArray, previous: IdArray) -> IdArray:
        lacking = self._seq_len - len(current)
        if lacking <= 0:
            count("cut/tokens_past_seq_len", -lacking)
            return current[: self._seq_len]
        problem = f'"token_ids" holds {len(current):,} tokens, fewer than seq_len={self._seq_len:,}'
        if self._kind in ("previous", "retrieved"):
            problem += f', and with contexts="{self._kind}" the previous text cannot make up for it'
        elif len(previous) < lacking:
            problem += f', and "prev_token_ids" adds only {len(previous):,}'
        else:
            return np.concatenate([previous[-lacking:], current], dtype=np.int64)
        raise RecordError(problem, "Lower seq_len.", kind="too_few_tokens", field="token_ids")

    def _contexts(self, ids: IdArray, previous: IdArray) -> IdArray:
        if self._kind != "previous":
            return self._dummies if self._kind == "dummy" else ids[: self._tokens]
        if len(previous) < self._tokens:
            raise RecordError(
                f'too little previous text: "prev_token_ids" holds {len(previous):,} tokens, and '
                f"{self._shape[0]} contexts of {self._shape[1]} need {self._tokens:,}",
                "Lower num_context or context_size.",
                kind="too_little_previous_text",
                field="prev_token_ids",
            )
        return self._vocabulary.check(previous[-self._tokens :], "prev_token_ids")

    def _scores(self, stored: NDArray[Any] | None) -> NDArray[Any]:
        wanted = self._shape[0]
        if stored is None:
            return np.ones(wanted)
        if len(stored) < wanted:
            problem = f'"context_scores" holds {len(stored)} scores for {wanted} contexts'
            raise RecordError(problem, "Lower num_context.", kind="too_few_scores", field="context_scores")
        return stored[-wanted:]
