"""Sharing out an example's tokens between the encoder and the decoder."""

from dataclasses import replace

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.schemas.items import Row
from tokenloom.schemas.options.long_instruct import LongInstructOptions


class SplitInstruction(Map[Row, Row]):
    """Moves a row's first tokens to "context_ids". Its "loss" must mark the answer."""

    takes = gives = Row
    costly = False

    def __init__(self, source: BaseNode[Row], options: LongInstructOptions) -> None:
        super().__init__(source)
        self._options = options

    def apply(self, item: Row) -> Row:
        ids, answer = item.fields["input_ids"], item.fields["loss"]
        start, stop, decoder = self._edges(len(ids), len(ids) - int(np.count_nonzero(answer)))
        count("cut/overlong_tokens", start + decoder - stop)
        size = self._options.context_size
        if self._options.partial_context == "drop" and stop - start > size:
            partial = (stop - start) % size
            count("cut/partial_context_tokens", partial)
            stop -= partial
        count("cut/answer_tokens_in_encoder", int(np.count_nonzero(answer[start:stop])))
        loss = answer[decoder:] if self._options.train_on == "answer" else np.ones(len(ids) - decoder, bool)
        fields = {**item.fields, "context_ids": ids[start:stop], "input_ids": ids[decoder:], "loss": loss}
        return replace(item, fields=fields, tokens=stop - start + len(loss))

    def _edges(self, total: int, question: int) -> tuple[int, int, int]:
        """Where the encoder's tokens start and stop, and where the decoder's start."""
        options = self._options
        size, capacity = options.context_size, options.num_context * options.context_size
        excess = max(0, total - options.seq_len)

        def all_contexts_but_one(tokens: int) -> int:
            return min(max(0, tokens // size - 1) * size, capacity)

        if options.split == "head":
            stop = excess + all_contexts_but_one(total - excess)
            return excess, stop, stop
        if options.split == "decoder_first" or excess > capacity:
            return 0, min(excess, capacity), excess
        stop = all_contexts_but_one(question)
        return 0, stop, stop
