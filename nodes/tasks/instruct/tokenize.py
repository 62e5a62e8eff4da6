"""From instruction records to documents."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import DROP, each_record
from tokenloom.nodes.io.records.unused import UnusedFields, is_empty
from tokenloom.nodes.steps.chat.cells import as_words
from tokenloom.nodes.steps.tokens.documents import documents_of
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.items import Documents, Records, unjoin
from tokenloom.schemas.records.chat import InstructionRecord

_AROUND = 32


class TokenizeInstructions(Map[Records, Documents]):
    """Adds the tokenizer's own special tokens, then EOS. A document's `loss` marks its answer and all after it."""

    takes, gives = Records, Documents

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder,
        add_eos: bool = True,
        min_length: int = 0,
        ignore_fields: Collection[str] = (),
    ) -> None:
        super().__init__(source)
        self._encoder, self._min_length = encoder, min_length
        self._schema, self._unused = RecordSchema(InstructionRecord), UnusedFields(ignore_fields)
        self._used = {"instruction", "output", "id", *({"input"} - {*ignore_fields})}
        self._start = np.array(encoder.prefix, np.int32)
        self._end = np.array(encoder.suffix + ([encoder.need("eos")] if add_eos else []), np.int32)

    def fields_used(self, record: Any) -> Collection[str]:
        return record.keys() & self._used if isinstance(record, dict) else ()

    def _checked(self, record: Any) -> Any:
        checked = self._schema.one(record)
        self._unused.report(record, self._used)
        if not checked["output"].strip():
            count("dropped/empty_answer")
            return DROP
        if "input" in self._used and not is_empty(more := record.get("input")):
            checked["instruction"] = "\n\n".join(filter(None, [checked["instruction"], as_words(more, "input")]))
        return checked

    def apply(self, item: Records) -> Documents:
        records = each_record(item, self._checked)
        joined = encode_joined(self._encoder, [(record["instruction"], record["output"]) for record in records.values])
        start, end, eos = self._start, self._end, [self._encoder.eos_id]
        if end[-1:].tolist() == eos:  # An answer that ends in EOS gets no second.
            joined = [
                (ids[:-1] if len(ids) > before and ids[-1:].tolist() == eos else ids, before) for ids, before in joined
            ]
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


def encode_joined(encoder: Encoder, pairs: Sequence[tuple[str, str]]) -> list[tuple[NDArray[np.int32], int]]:
    """The ids of each question and answer as one text, and how many of them lie wholly before the answer.

    The fast engine gives no offsets, and Hugging Face's cost too much for a whole long text. So Hugging Face tokenizes
    only a few characters around the join, and the ids show whether that sample was divided as the whole text was.
    Unlike adding up token lengths, as chats do, this also serves tokenizers that add a space, such as Llama 2's.
    """
    wholes = unjoin(*encoder.encode([question + answer for question, answer in pairs]))
    # A tail starts as the sample does and ends as the whole does, so it carries a position from one to the other.
    tails = unjoin(*encoder.encode([question[-_AROUND:] + answer for question, answer in pairs]))
    results = []
    for (question, answer), whole, tail in zip(pairs, wholes, tails, strict=True):
        sample, before = _by_offsets(encoder, question[-_AROUND:], answer[:_AROUND])
        shift = len(whole) - len(tail)
        agree = (
            0 < before < len(sample)
            and before + shift > 0
            and sample[: before + 1] == tail[: before + 1].tolist()
            and np.array_equal(tail[before - 1 :], whole[before + shift - 1 :])
        )
        results.append((whole, before + shift if agree else _by_offsets(encoder, question, answer)[1]))
    return results


def _by_offsets(encoder: Encoder, question: str, answer: str) -> tuple[list[int], int]:
    encoding = encoder.backend.encode(question + answer, add_special_tokens=False)
    in_answer = (number for number, (_, end) in enumerate(encoding.offsets) if end > len(question))
    return encoding.ids, next(in_answer, len(encoding))
