"""From a record to the chats that the encoder renders, with a report of what is left over."""

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.records.unused import UnusedFields
from tokenloom.nodes.steps.chat.cells import decoded, mistyped
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.item_parts import with_items
from tokenloom.nodes.steps.chat.left_out import MEDIA_FIELDS, refuse_other_parts, refuse_placeholders, unprinted
from tokenloom.nodes.steps.chat.marks import LOSS_FLAGS, refuse_other_marks
from tokenloom.nodes.steps.chat.normalise import normalise
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.record_fields import Conventions, Fields, Normal
from tokenloom.nodes.steps.chat.roles import USUAL_ROLES, Roles, unknown_role
from tokenloom.nodes.steps.chat.stencil import Outline, Plain
from tokenloom.nodes.steps.chat.template import MANY_MESSAGES
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.form import Kind
from tokenloom.schemas.records.chat import Chat

_REMEDIES = dict.fromkeys(MEDIA_FIELDS, "processor, or a modality of graphs.multimodal") | {
    "consistency": 'consistency="per_pair" to graphs.dpo'
}
_COPIES = ("prompt", "text", "messages")
"""Many datasets keep a second copy of the question or the chat under these names."""
_LISTS = {"messages": ("role", "content"), "conversations": ("from", "value")}
"""The commonest fields of whole chats, with the keys of their messages."""
Record = dict[str, Any]


class Task(NamedTuple):
    """What the node that reads the chats does with a record."""

    kind: Kind = "chats"
    read: Callable[[Fields], Normal] = normalise
    media: bool = False
    own_fields: Collection[str] = ()
    """Fields that the node reads itself, and so are no part of the chat."""


class Reading(NamedTuple):
    fields: Fields
    normal: Normal
    is_usual: bool
    """Whether the chats hold nothing to adapt, to report, to refuse or to drop."""


class ChatReader:
    def __init__(self, encoder: ChatEncoder | JoinedEncoder, task: Task, conventions: Conventions) -> None:
        self._encoder, self._task, self._conventions = encoder, task, conventions
        self._blanks = {"", *encoder.stop_tokens}
        self._longest_blank = max(map(len, self._blanks))
        self.unused = UnusedFields(conventions.ignored, _REMEDIES)
        self._only_list = lru_cache(maxsize=64)(partial(_only_list, conventions.named))
        self._outline = lru_cache(maxsize=256)(partial(_outline, conventions.roles))

    def chats(self, record: Any) -> list[Chat]:
        """Row after row, or none for a record that is dropped."""
        return self.accept(self.read(record))

    def read(self, record: Any) -> Reading:
        """The first half of `chats`, which counts nothing."""
        fields = Fields(self._flat(record), self._task.kind, self._conventions)
        normal = self._task.read(fields)
        if self._conventions.markers:
            normal = with_items(fields, normal)
        return Reading(fields, normal, all(map(self._is_usual, normal.chats)))

    def accept(self, reading: Reading) -> list[Chat]:
        fields, normal, is_usual = reading
        record, used, chats = fields.record, fields.used, normal.chats
        inner: list[str] = []
        if isinstance(encoder := self._encoder, ChatEncoder):
            if not (self._task.media or self._conventions.markers) and not MEDIA_FIELDS.keys().isdisjoint(record):
                refuse_placeholders(record, chats)
            for number, chat in () if is_usual else enumerate(chats):
                self._refuse_what_is_unclear(encoder, chat)
                chats[number] = chat = encoder.dialect.adapted(chat)
                encoder.template.refuse_if_slow(chat)
                inner += unprinted(encoder.template, chat, self._is_quiet)
        if len(used) < len(record) or inner:
            used.update(name for name in _COPIES if name in record and chats and _repeats(record[name], chats[0]))
            self.unused.report(record, used, inner)
        if not chats:
            count(normal.why_none)
        elif not is_usual and (reason := self._what_is_blank(chats[0], normal.may_be_silent)):
            count(f"dropped/empty_{reason}")
            return []
        return chats

    def is_clear(self, reading: Reading) -> bool:
        """Whether `accept` would do nothing for one that is usual."""
        record, used = reading.fields.record, reading.fields.used
        is_used = len(used) == len(record) or all(self.unused.is_quiet(str(name)) for name in record.keys() - used)
        return is_used and bool(reading.normal.chats) and MEDIA_FIELDS.keys().isdisjoint(record)

    def plain(self, record: Any) -> Plain | None:
        """The chat of a record that only lists the usual roles' words in turn, and so needs no normalising."""
        if type(record) is not dict or not (name := self._only_list(*record)) or type(record[name]) is not list:
            return None
        said = self._said(record[name], *_LISTS[name])
        outline = said and self._outline(*said[0])
        return (outline, tuple(said[1])) if said and outline else None

    def fields_used(self, record: Any) -> Collection[str]:
        if not isinstance(record, dict):
            return ()
        try:
            fields = self.read(record).fields
        except RecordError:
            return ()
        return record.keys() & {
            *fields.used.difference(fields.beside),
            *(record.keys() - fields.record.keys()),
            "id",
            "uuid",
        }

    def _flat(self, record: Any) -> dict[str, Any]:
        """Without the fields that the node reads itself."""
        if not isinstance(record, dict):
            if isinstance(record, list):
                return {"messages": record}
            raise RecordError("the record should be an object", "Mend the record.", kind="mistyped_field")
        own = self._task.own_fields
        return _unnested({name: value for name, value in record.items() if name not in own} if own else record)

    def _is_usual(self, chat: Chat) -> bool:
        said = None if chat.tools or chat.variables else self._said(chat.messages, "role", "content")
        return said is not None and USUAL_ROLES.issuperset(said[0])

    def _said(self, messages: list[Any], role_key: str, content_key: str) -> tuple[list[str], list[str]] | None:
        """The roles and the words, if the messages have nothing else and none is blank."""
        roles, said, longest_blank = [], [], self._longest_blank
        for message in messages:
            if type(message) is not dict or len(message) != 2:
                return None
            role, words = message.get(role_key), message.get(content_key)
            if type(role) is not str or type(words) is not str:
                return None
            if len(bare := words.strip()) <= longest_blank and bare in self._blanks:
                return None
            roles.append(role)
            said.append(words)
        return (roles, said) if len(said) <= MANY_MESSAGES else None

    def _is_quiet(self, name: str) -> bool:
        """The marks that are left have been checked."""
        return self.unused.is_quiet(name) or name.removeprefix("messages.") in LOSS_FLAGS

    def _refuse_what_is_unclear(self, encoder: ChatEncoder, chat: Chat) -> None:
        if not self._task.media:
            refuse_other_parts(chat, self._conventions.markers)
        for message in chat.messages:
            if (role := message["role"]) not in self._conventions.roles.known and not encoder.dialect.knows(role):
                raise unknown_role(role)
            refuse_other_marks(message, encoder.train_on == "all", self.unused.is_quiet)

    def _what_is_blank(self, chat: Chat, may_be_silent: bool) -> str | None:
        """A table's empty cell would teach a model to say nothing, or to answer no question."""
        messages = chat.messages
        blank = [number for number, message in enumerate(messages) if _is_blank(message, self._blanks)]
        if not blank:
            return None
        if self._task.kind == "prompts":
            return "question" if blank[-1] == len(messages) - 1 and messages[-1]["role"] != "tool" else None
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if isinstance(self._encoder, JoinedEncoder):
            return "answer" if answers and {*answers} <= {*blank} and not may_be_silent else None
        learnt = answers[-1:] if self._encoder.train_on in ("last", "after_prompt") else answers
        if not may_be_silent and any(number >= chat.since for number in {*learnt} & {*blank} - {*chat.muted}):
            return "answer"
        return "question" if len({*blank, *answers}) == len(messages) > len(answers) else None


def _only_list(named: Collection[str], *names: Any) -> str | None:
    """The field with the messages, if all others only say where the record came from."""
    telling = {*named, *(name for name in names if not UnusedFields().is_quiet(str(name)))}
    return next((name for name in _LISTS if name in names and telling == {name}), None)


def _outline(known: Roles, *spellings: str) -> Outline | None:
    roles = tuple(known[spelling] for spelling in spellings)
    take_turns = all(one != other for one, other in pairwise(roles))
    return Outline(roles) if roles and take_turns and USUAL_ROLES.issuperset(roles) else None


def _repeats(value: Any, chat: Chat) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list) and value == chat.messages
    said = [words.strip() for message in chat.messages if isinstance(words := message.get("content"), str)]
    return value.strip() in said or (bool(said) and value.rstrip().endswith(said[-1]))


def _is_blank(message: dict[str, Any], blanks: Collection[str]) -> bool:
    words = message.get("content")
    if isinstance(words, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in words):
        words = "".join(str(part.get("text")) for part in words)
    return isinstance(words, str) and words.strip() in blanks and "tool_calls" not in message


def _unnested(record: Record) -> Record:
    """Any other record is returned itself."""
    if "preferred_output" in record and isinstance(request := decoded(record.get("input")), dict):  # OpenAI
        return _without(record, "input") | request
    if "contents" in record and (scored := decoded(record.get("completions"))):  # Gemini
        sides = _sides(scored, "completions", "score", (1, 0))
        return _without(record, "completions") | {name: side.get("completion") for name, side in sides.items()}
    messages = record.get("messages")
    if type(messages) is list and messages and type(last := messages[-1]) is dict and last.get("candidates"):  # Bedrock
        sides = _sides(last["candidates"], "candidates", "preferenceLabel", ("preferred", "non-preferred"))
        answers = {name: {"role": "assistant", "content": side.get("content")} for name, side in sides.items()}
        return record | {"messages": messages[:-1]} | answers
    if type(chosen := record.get("chosen")) is dict and "messages" in chosen:  # LMFlow
        rejected = record.get("rejected")
        if not isinstance(rejected, dict) or any(chosen.get(key) != rejected.get(key) for key in ("system", "tools")):
            raise mistyped("rejected", 'an object with the "system" and "tools" of "chosen"')
        return (
            _without(chosen, "messages") | record | {"chosen": chosen["messages"], "rejected": rejected.get("messages")}
        )
    return record


def _without(record: Record, name: str) -> Record:
    return {key: value for key, value in record.items() if key != name}


def _sides(items: Any, field: str, key: str, marks: tuple[Any, Any]) -> dict[str, Record]:
    found = [each.get(key) if isinstance(each, dict) else None for each in items] if isinstance(items, list) else []
    if len(found) != 2 or not all(mark in found for mark in marks):
        raise mistyped(field, f'two objects, whose "{key}" is {marks[0]!r} and {marks[1]!r}')
    return {name: items[found.index(mark)] for name, mark in zip(("chosen", "rejected"), marks, strict=True)}
