"""From a record to the chats that the encoder renders, with a report of what is left over."""

from collections.abc import Collection
from typing import Any, NamedTuple

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.records.unused import UnusedFields
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.joined import JoinedEncoder
from tokenloom.nodes.steps.chat.known_forms import Names, fields_by_part
from tokenloom.nodes.steps.chat.normalise import normalise
from tokenloom.nodes.steps.chat.plain_text import as_they_are
from tokenloom.nodes.steps.chat.record_fields import Normal
from tokenloom.nodes.steps.chat.roles import ROLES, USUAL_ROLES, count_unknown
from tokenloom.nodes.steps.chat.template import is_plain
from tokenloom.nodes.steps.chat.text_only import MEDIA_FIELDS, refuse_media_parts, refuse_placeholders
from tokenloom.nodes.steps.chat.unprinted import unprinted
from tokenloom.nodes.steps.chat.usual import usual_chat
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

_REMEDIES = dict.fromkeys(MEDIA_FIELDS, "it to graphs.multimodal as a modality's data_key") | {
    "consistency": 'consistency="per_pair" to graphs.dpo'
}
_BLANK = "Such messages are kept as they are. If that is not meant, remove their records with a filter."


class Task(NamedTuple):
    """What the node that reads the chats does with a record."""

    pairs: bool = False
    media: bool = False
    own_fields: Collection[str] = ()
    """Fields that the node reads itself, and so are no part of the chat."""


class ChatReader:
    def __init__(
        self, encoder: ChatEncoder | JoinedEncoder, task: Task, ignore_fields: Collection[str], named: Names
    ) -> None:
        self._encoder, self._task, self._named = encoder, task, named
        self._has_short_cut = isinstance(encoder, ChatEncoder) and not task.pairs
        self.unused = UnusedFields(ignore_fields, _REMEDIES)

    def chats(self, record: Any) -> list[Chat]:
        """One chat, both sides of a pair, or none for a record that is dropped."""
        record = self._without_own_fields(record)
        if self._has_short_cut and record.keys().isdisjoint(MEDIA_FIELDS):
            names = fields_by_part(record, named=self._named)
            if chat := usual_chat(record, names):
                self.unused.report(record, names.values())
                self._count_blanks(chat)
                return [chat]
        chats, used = self._normal(record)
        if not chats:
            count("dropped/marked_bad", advice='A false "label" or "kto_tag" marks an answer as not to be learnt.')
        for chat in chats[:1]:  # Silence is a fair answer to reject.
            self._count_blanks(chat)
        self._report(record, chats, used)
        return chats

    def _count_blanks(self, chat: Chat) -> None:
        """A table's empty cell would teach a model to say nothing, or to answer no question."""
        for message in chat.messages:
            if len(message) == 2 and type(words := message.get("content")) is str and (not words or words.isspace()):
                if message["role"] == "assistant":
                    count("suspect/empty_answer", advice=_BLANK)
                elif message["role"] == "user" and isinstance(self._encoder, ChatEncoder):
                    count("suspect/empty_question", advice=_BLANK)

    def fields_used(self, record: Any) -> Collection[str]:
        if not isinstance(record, dict):
            return ()
        try:
            used = self._normal(self._without_own_fields(record)).used
        except RecordError:
            return ()
        return used | (record.keys() & {*self._task.own_fields, "id", "uuid"})

    def _without_own_fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict | list):
            raise RecordError("the record should be an object", "Mend the record.", kind="mistyped_field")
        if isinstance(record, list):
            return {"messages": record}
        own = self._task.own_fields
        return {name: value for name, value in record.items() if name not in own} if own else record

    def _normal(self, record: dict[str, Any]) -> Normal:
        if isinstance(self._encoder, JoinedEncoder):
            return as_they_are(record, self._task.pairs, self._named)
        chats, used = normalise(record, self._task.pairs, self._named)
        if not self._task.media and not record.keys().isdisjoint(MEDIA_FIELDS):
            refuse_placeholders(record, chats)
        for number, chat in enumerate(chats):
            if not _is_usual(chat):
                if not self._task.media:
                    refuse_media_parts(chat)
                chats[number] = self._encoder.dialect.adapted(chat)
        return Normal(chats, used)

    def _report(self, record: dict[str, Any], chats: list[Chat], used: set[str]) -> None:
        inner: list[str] = []
        if isinstance(self._encoder, ChatEncoder) and (unusual := [chat for chat in chats if not _is_usual(chat)]):
            inner = [name for chat in unusual for name in unprinted(self._encoder.template, chat, self.unused.is_quiet)]
            for role in sorted({each["role"] for chat in unusual for each in chat.messages} - ROLES.keys()):
                count_unknown(role)
        if isinstance(request := record.get("input"), dict) and "input" in used:
            record = record | request
        self.unused.report(record, used, inner)


def _is_usual(chat: Chat) -> bool:
    """Whether it holds nothing to adapt or to report."""
    return not chat.variables and is_plain(chat) and USUAL_ROLES.issuperset([each["role"] for each in chat.messages])
