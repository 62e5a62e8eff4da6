"""From instruction records to documents."""

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.instruct.join import encode_joined
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.tokens.documents import documents_of
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.records.instruction import InstructionRecord


class TokenizeInstructions(Map[Records, Documents]):
    """Adds the tokenizer's own special tokens, then EOS. A document's `loss` marks its answer and all after it."""

    takes, gives = Records, Documents

    def __init__(self, source: BaseNode[Records], encoder: Encoder, add_eos: bool = True, min_length: int = 0) -> None:
        super().__init__(source)
        self._encoder, self._min_length = encoder, min_length
        self._schema = RecordSchema(InstructionRecord)
        self._start = np.array(encoder.prefix, np.int32)
        self._end = np.array(encoder.suffix + ([encoder.need("eos")] if add_eos else []), np.int32)

    def apply(self, item: Records) -> Documents:
        records = self._schema.conform(item)
        count("cut/input_fields", sum(bool(record.get("input")) for record in records.values))
        joined = encode_joined(self._encoder, [(record["instruction"], record["output"]) for record in records.values])
        start, end = self._start, self._end
        return documents_of(
            [(start, ids, end) for ids, _ in joined],
            records.origins,
            item.epoch,
            min_length=self._min_length,
            losses=[
                (np.zeros(len(start) + before, bool), np.ones(len(ids) - before + len(end), bool))
                for ids, before in joined
            ],
            extras=[{"id": record.get("id")} for record in records.values],
        )
