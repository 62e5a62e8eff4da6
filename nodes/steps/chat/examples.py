"""From records to the chats of fine-tuning."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.base import refuse_without_template
from tokenloom.nodes.steps.chat.encode import Draft, Encode, Side, as_documents
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.reader import Reading
from tokenloom.nodes.steps.chat.skeleton import too_many
from tokenloom.nodes.steps.chat.span_tokenizer import Example
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.nodes.steps.tokens.ready_records import LOSS_MASKS, READY_FIELDS, ready_documents
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.records.chat import Chat

_MOST_SPLIT_MESSAGES = 100_000
"""Each exchange repeats all those before it, so their sum grows with the square of a chat's length."""
_NO_LABELS = 'Give it "labels" or a "completion_mask", or pass train_on="all" for loss on every token.'


class EncodeChats(Encode[Documents]):
    """Each chat, or with `split_turns` each of its user turns, becomes a document with a loss mask."""

    gives = Documents

    @checks_keywords
    def __init__(self, source: BaseNode[Records], *arguments: Any, split_turns: bool = False, **keywords: Any) -> None:
        super().__init__(source, *arguments, **keywords)
        self._split_turns, self._vocabulary = split_turns, Vocabulary(self.chats.encoder)
        if isinstance(self.chats, JoinedEncoder):
            refuse_without_template(split_turns=split_turns)

    @classmethod
    def declare(cls) -> Declaration:  # type: ignore[override]
        return Declaration(same_each_epoch=True)

    def fields_used(self, record: Any) -> Collection[str]:
        return record.keys() & {*READY_FIELDS, "id", "uuid"} if self._is_ready(record) else super().fields_used(record)

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        return [part for chat in chats for part in _exchanges(chat)] if self._split_turns else chats

    def draft(self, record: Any) -> Draft:
        if not self._split_turns and (chat := self.reader.plain(record)):
            return None, [chat], ()
        return (None, [], ()) if _has_ids(record) else super().draft(record)

    def render(self, record: Any, reading: Reading | None) -> Sequence[Side]:
        if not self._is_ready(record):
            return super().render(record, reading)
        self.reader.unused.report(record, READY_FIELDS)
        return _ready_examples(record, self._vocabulary, self.train_on, self._split_turns)

    def _is_ready(self, record: Any) -> bool:
        """Ids without labels give way to a chat beside them, which knows what has loss. So do all, with a processor."""
        return _has_ids(record) and not self._items and (_has_labels(record) or not self.reader.fields_used(record))

    def apply(self, item: Records) -> Documents:
        return as_documents(*self.encoded(item))


def _exchanges(chat: Chat) -> list[Chat]:
    """For each user's turn after the prompt, the chat up to all that answers it, with what came before as prompt."""
    starts, roles = [0], set[str]()
    for number, message in enumerate(chat.messages):
        if message["role"] == "user" and {"user", "assistant"} <= roles:
            starts.append(number)
            roles.clear()
        roles.add(message["role"])
    exchanges = [(start, end) for start, end in pairwise([*starts, len(chat.messages)]) if end > chat.since]
    if (total := sum(end for _, end in exchanges)) > _MOST_SPLIT_MESSAGES:
        raise too_many(
            f"split_turns makes {total:,} messages of this chat, which is more than {_MOST_SPLIT_MESSAGES:,}"
        )
    return [
        chat._replace(messages=chat.messages[:end], since=max(start, chat.since), repeats_earlier=True)
        for start, end in exchanges
    ]


def _has_ids(record: Any) -> bool:
    return isinstance(record, dict) and "input_ids" in record and not is_empty(record["input_ids"])


def _has_labels(record: dict[str, Any]) -> bool:
    return not all(is_empty(record.get(name)) for name in ("labels", *LOSS_MASKS))


def _ready_examples(record: dict[str, Any], vocabulary: Vocabulary, train_on: str, split_turns: bool) -> list[Example]:
    documents = ready_documents(record)
    is_labelled = documents[0].loss is not None
    if not is_labelled and train_on != "all":
        problem = "the record has ready ids, and nothing that tells its prompt from its answer"
        raise RecordError(problem, _NO_LABELS, kind="ids_without_labels", field="input_ids")
    if split_turns or (is_labelled and train_on != "assistant"):
        option = "split_turns" if split_turns else f'train_on="{train_on}"'
        problem = f"{option} does not apply to ready ids, whose labels or masks say what has loss"
        raise RecordError(problem, "Leave it out for these records.", kind="option_not_for_ids", field="input_ids")
    return [
        Example(
            vocabulary.check(ids, "input_ids").astype(np.int32), np.ones(len(ids), np.bool_) if loss is None else loss
        )
        for ids, loss in documents
    ]
