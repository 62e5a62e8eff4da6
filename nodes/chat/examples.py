"""From records to tokenized chats, and to pairs of them."""

from functools import partial
from itertools import islice, pairwise
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.chat.encoder import ChatEncoder
from tokenloom.nodes.chat.forms import chat_of, consistency_of, id_of, pair_of
from tokenloom.nodes.chat.limits import within_limits
from tokenloom.nodes.chat.span_tokenizer import Rendered
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map, Out
from tokenloom.nodes.records.each import DROP, each_record
from tokenloom.nodes.tokens.documents import documents_of
from tokenloom.schemas.items import Documents, Records, Row, RowBlock
from tokenloom.schemas.options.chat import DpoOptions, PaddedChatOptions, SftOptions
from tokenloom.schemas.records.chat import Chat

Fields = dict[str, Any]


class _Encode(Map[Records, Out]):
    takes = Records

    def __init__(self, source: BaseNode[Records], chats: ChatEncoder, options: PaddedChatOptions) -> None:
        super().__init__(source)
        self._chats, self._options = chats, options

    def render(self, record: Any) -> list[list[Rendered]]:
        """The record's rows, each as the texts that are kept or dropped together."""
        raise NotImplementedError

    def fields_of(self, record: Any) -> Fields:
        return {"id": id_of(record), "record": record} if self._options.with_records else {"id": id_of(record)}

    def encoded(self, block: Records) -> Records:
        """Each row that is kept, as its examples and its other fields."""
        records = each_record(block, lambda record: (self.render(record), self.fields_of(record)))
        examples = iter(self._chats.tokenize([text for rows, _ in records.values for row in rows for text in row]))
        tokenized = Records([], [], block.epoch)
        for (rows, fields), place in zip(records.values, records.origins, strict=True):
            for row in rows:
                tokenized.values.append((list(islice(examples, len(row))), fields))
                tokenized.origins.append(place)
        return each_record(tokenized, partial(_kept, self._options))


def _kept(options: PaddedChatOptions, row: tuple[Any, Fields]) -> Any:
    sides = within_limits(row[0], options)
    return (sides, row[1]) if sides else DROP


class EncodeChats(_Encode[Documents]):
    """Each chat, or with `split_turns` each of its user turns, becomes a document with a loss mask."""

    gives = Documents
    _options: SftOptions

    def render(self, record: Any) -> list[list[Rendered]]:
        chat = chat_of(record)
        if not self._options.split_turns:
            return [[self._chats.render(chat)]]
        return [[self._chats.render(Chat(chat.messages[:end], chat.tools), start)] for start, end in _exchanges(chat)]

    def apply(self, item: Records) -> Documents:
        rows = self.encoded(item)
        return documents_of(
            [[example.ids] for (example,), _ in rows.values],
            rows.origins,
            item.epoch,
            losses=[[example.loss] for (example,), _ in rows.values],
            extras=[fields for _, fields in rows.values],
        )


def _exchanges(chat: Chat) -> list[tuple[int, int]]:
    """The ranges of messages that each hold a user's turn and all that answers it."""
    roles = [message["role"] for message in chat.messages]
    starts = [0]
    for number, role in enumerate(roles):
        if role == "user" and {"user", "assistant"} <= set(roles[starts[-1] : number]):
            starts.append(number)
    return list(pairwise([*starts, len(roles)]))


def _prompt_of(chat: Chat) -> list[tuple[Any, ...]]:
    """What is said before the assistant's last message."""
    said = [(message["role"], message.get("content"), message.get("tool_calls")) for message in chat.messages]
    return said[: max(number for number, (role, *_) in enumerate(said) if role == "assistant")]


class EncodePairs(_Encode[RowBlock]):
    """Each pair becomes a row with "chosen", "chosen_loss", "rejected" and "rejected_loss"."""

    gives = RowBlock
    _options: DpoOptions

    def render(self, record: Any) -> list[list[Rendered]]:
        chosen, rejected = pair_of(record)
        if self._options.train_on in ("last", "after_prompt") and _prompt_of(chosen) != _prompt_of(rejected):
            count("suspect/sides_differ_before_last_turn")
        return [[self._chats.render(chosen), self._chats.render(rejected)]]

    def fields_of(self, record: Any) -> Fields:
        fields = super().fields_of(record)
        return fields | {"consistency": consistency_of(record)} if self._options.consistency else fields

    def apply(self, item: Records) -> RowBlock:
        pairs, rows = self.encoded(item), []
        for ((chosen, rejected), fields), place in zip(pairs.values, pairs.origins, strict=True):
            fields |= {"chosen": chosen.ids, "chosen_loss": chosen.loss}
            fields |= {"rejected": rejected.ids, "rejected_loss": rejected.loss}
            rows.append(Row(fields, [place], len(chosen.ids) + len(rejected.ids), item.epoch))
        return RowBlock(rows, item.epoch)
