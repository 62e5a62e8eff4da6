"""Choosing the decoder's tokens and the contexts from a window."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.steps.batch.each_row import EachRow
from tokenloom.nodes.steps.tokens.documents import IdArray
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import OptionError, RecordError, SchemaError
from tokenloom.schemas.form import Form
from tokenloom.schemas.options.context import Contexts, Placement, RetrievalMode
from tokenloom.schemas.records.window import WindowRecord
from tokenloom.schemas.rows import Row, Step

_NOTHING = np.empty(0, np.int32)
_USED_UP = ("record", "pieces", "loss")


class BuildContexts(EachRow):
    """Divides each row into the decoder's "input_ids" and `num_context` "contexts" of `context_size` tokens.

    It takes a ready "record" with "token_ids" and "prev_token_ids", or "input_ids" whose last `seq_len` are the
    decoder's. Its keywords mean what the options of graphs.context do, and the nodes after it follow them.
    """

    costly = False

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        seq_len: PositiveInt,
        num_context: NonNegativeInt,
        context_size: PositiveInt = 256,
        *,
        contexts: Contexts = "previous",
        placement: Placement = "encoder",
        retrieval_mode: RetrievalMode = "no_neighbor",
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__(source)
        self.seq_len, self.num_context, self.context_size = seq_len, num_context, context_size
        self.placement, self.retrieval_mode = placement, retrieval_mode
        self.filled_with = contexts if num_context else None
        mode = retrieval_mode if contexts == "retrieved" else None
        self.shape = num_context * (2 if mode == "separate" else 1), context_size * (2 if mode == "joint" else 1)
        """How many contexts a row has, and how wide they are, neighbours included."""
        self._tokens, self._lengths = num_context * context_size, np.full(num_context, context_size)
        self._schema, self._vocabulary = RecordSchema(WindowRecord), Vocabulary(encoder)
        if self.filled_with == "duplicate" and self._tokens > seq_len:
            needed = f"num_context * context_size = {self._tokens:,}"
            raise OptionError(f'contexts="duplicate" copies {needed} tokens, but seq_len is only {seq_len:,}.')
        if placement == "replug" and not num_context:
            raise OptionError('placement="replug" needs num_context of at least 1.')
        if self.filled_with == "dummy":
            if encoder is None:
                raise OptionError('contexts="dummy" needs a tokenizer, to know its EOS.')
            self._dummies = np.full(self._tokens, encoder.need("eos"))

    @classmethod
    def declare(cls, num_context: NonNegativeInt | None, placement: Placement) -> Declaration:
        return Declaration(form=Form(contexts_in=None if num_context == 0 else placement))

    def fields_of(self, row: Row) -> dict[str, Any]:
        fields = {name: value for name, value in row.fields.items() if name not in _USED_UP}
        ready = "record" in row.fields
        record = self._schema.one(row.fields["record"]) if ready else window_of(row, self.seq_len)
        previous = record.get("prev_token_ids")
        previous = _NOTHING if previous is None else previous
        ids = self._vocabulary.check(self._decoder_ids(record["token_ids"], previous), "token_ids")
        fields["input_ids"] = ids
        if "labels" in row.fields:
            fields["labels"] = row.fields["labels"][-self.seq_len :]
        elif "loss" in row.fields:
            fields["labels"] = np.where(row.fields["loss"][-self.seq_len :], ids, IGNORE_INDEX)
        if self.filled_with not in (None, "retrieved"):
            fields |= {"contexts": self._contexts(ids, previous).reshape(self.shape), "context_lengths": self._lengths}
            if self.placement == "replug":
                fields["context_scores"] = self._scores(record.get("context_scores"))
        return fields

    def _decoder_ids(self, current: IdArray, previous: IdArray) -> IdArray:
        lacking = self.seq_len - len(current)
        if lacking <= 0:
            count("cut/tokens_past_seq_len", -lacking)
            return current[: self.seq_len]
        problem = f'"token_ids" holds {len(current):,} tokens, fewer than seq_len={self.seq_len:,}'
        if self.filled_with in ("previous", "retrieved"):
            problem += f', and with contexts="{self.filled_with}" the previous text cannot make up for it'
        elif len(previous) < lacking:
            problem += f', and "prev_token_ids" adds only {len(previous):,}'
        else:
            return np.concatenate([previous[-lacking:], current], dtype=np.int64)
        raise RecordError(problem, "Lower seq_len.", kind="too_few_tokens", field="token_ids")

    def _contexts(self, ids: IdArray, previous: IdArray) -> IdArray:
        if self.filled_with != "previous":
            return self._dummies if self.filled_with == "dummy" else ids[: self._tokens]
        if len(previous) < self._tokens:
            raise RecordError(
                f'too little previous text: "prev_token_ids" holds {len(previous):,} tokens, and '
                f"{self.shape[0]} contexts of {self.shape[1]} need {self._tokens:,}",
                "Lower num_context or context_size.",
                kind="too_little_previous_text",
                field="prev_token_ids",
            )
        return self._vocabulary.check(previous[-self._tokens :], "prev_token_ids")

    def _scores(self, stored: NDArray[Any] | None) -> NDArray[Any]:
        wanted = self.shape[0]
        if stored is None:
            return np.ones(wanted)
        if len(stored) < wanted:
            problem = f'"context_scores" holds {len(stored)} scores for {wanted} contexts'
            raise RecordError(problem, "Lower num_context.", kind="too_few_scores", field="context_scores")
        return stored[-wanted:]


def window_of(row: Row, seq_len: int) -> dict[str, IdArray]:
    """A row of "input_ids" as the record that a ready dataset would hold."""
    ids = row.fields["input_ids"]
    return {"prev_token_ids": ids[:-seq_len], "token_ids": ids[-seq_len:]}


def builder_before(node: BaseNode[Any]) -> BuildContexts:
    builder = next((other for other in upstream(node) if isinstance(other, BuildContexts)), None)
    if builder is None:
        raise SchemaError(f"{type(node).__name__} takes rows with contexts. Put BuildContexts before it.")
    return builder
