"""Parting a record into what is asked and the answer that the model must not see."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any

from tokenloom.nodes.steps.chat.cells import decoded
from tokenloom.nodes.steps.chat.known_forms import ASKED, CHATS, no_form
from tokenloom.nodes.steps.chat.left_out import MEDIA_FIELDS, needs_processor
from tokenloom.nodes.steps.chat.messages import Messages, messages_of, roles_in, spells_messages, transcript_of
from tokenloom.nodes.steps.chat.normalise import chat_of, prompt_of, says, side_of
from tokenloom.nodes.steps.chat.plain_text import prompt_text
from tokenloom.nodes.steps.chat.record_fields import Fields, Normal
from tokenloom.nodes.steps.chat.rejected import rejected_in
from tokenloom.nodes.tasks.prompts.answers import answer_in, without_answer
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

_MEDIA = tuple(MEDIA_FIELDS)
_MAY_ASK = (*dict.fromkeys(ASKED), "context", "choices", "options", "passage", "body")
"""Fields that may be a part of the question. Any other is taken to be meant for the rewards."""


def prompt_in(fields: Fields) -> Normal:
    """Its one note is the answer."""
    if not fields.conventions.markers and (name := fields.named(_MEDIA)):
        other = f'pass ignore_fields=["{name}"] to ask without them'
        raise needs_processor(f'the record has items in "{name}"', name, name.lower().removesuffix("s"), other)
    messages, cut = (_text_in(fields), []) if fields.conventions.joined else _messages_in(fields)
    if not messages:
        return Normal([], why_none="dropped/empty_question")
    chat = Chat(messages) if fields.conventions.joined else chat_of(fields, messages, [])
    fields.beside = fields.record.keys() - fields.used - {*_unasked(fields, chat.messages)}
    fields.used |= fields.beside
    return Normal([chat], [answer_in(fields, cut)])


def _text_in(fields: Fields) -> Messages:
    if "prompt" not in fields.names:
        problem = f'the prompt is a part of "{fields.names["answer"]}", and chat_template=False takes plain text'
        remedy = 'Pass a chat_template, or name the text with columns={"prompt": ...}.'
        raise RecordError(problem, remedy, kind="missing_field", field="prompt")
    _leave_a_prompt_whole(fields)
    return _whole_question(fields, [{"role": "user", "content": prompt_text(fields)}])


def _messages_in(fields: Fields) -> tuple[Messages, Messages]:
    """The prompt's, and those of an answer that followed it."""
    if "prompt" not in fields.names:
        if not (whole := _whole_chat(fields)):
            raise no_form(fields.record, fields.kind, fields.conventions.named)
        return without_answer(whole)
    name, value = fields.names["prompt"], fields.peek("prompt")
    turns = transcript_of(value) if isinstance(value, str) else []
    if isinstance(value, str) and not (turns or spells_messages(value, fields.conventions.roles)):
        return _asked_in_words(fields, value.strip())
    fields.take("prompt")
    messages, cut = without_answer(turns or prompt_of(fields)[0])
    if any(str(message.get("content") or "").strip() or "tool_calls" in message for message in cut):
        problem = f'"{name}" ends with a message of the assistant, which may be the answer or its given start'
        remedy = f'If it is the answer, pass columns={{"messages": "{name}"}}. For a start, give the whole prompt as '
        raise RecordError(problem, f"{remedy}text, with chat_template=False.", kind="mistyped_field", field=name)
    return messages, []


def _asked_in_words(fields: Fields, words: str) -> tuple[Messages, Messages]:
    """Many datasets keep a copy of one message beside the chat. It may be the system's, or an earlier question."""
    name = fields.names["prompt"]
    whole = [] if name in fields.conventions.named else _whole_chat(fields)
    if says(whole, words):
        asked = [n for n, message in enumerate(whole) if message["role"] == "user" and says([message], words)]
        same = [n for n in asked if str(whole[n]["content"]).strip() == words]
        return without_answer(_up_to_the_answer(whole, (same or asked)[-1]) if asked else whole)
    before, cut = without_answer(whole)
    if before and not all(text.strip() in words for text in _texts_in(before[-1].get("content"))):
        chat = fields.names["answer"]
        remedy = f'Pass ignore_fields=["{chat}"] to ask the first, or ignore_fields=["{name}"] to ask the chat.'
        raise RecordError(f'"{name}" and "{chat}" ask different things', remedy, kind="mistyped_field", field=name)
    _leave_a_prompt_whole(fields)
    return _whole_question(fields, prompt_of(fields)[0]), cut


def _whole_chat(fields: Fields) -> Messages:
    """None where the record has no chat, or only an answer in its place. A pair's ends where its sides part."""
    if "answer" not in fields.names:
        return []
    whole = _chat_in(fields, "answer", fields.take("answer"))
    for value in rejected_in(fields) if whole else ():
        if other := _chat_in(fields, "rejected", value):
            whole = _up_to_the_answer(whole, sum(takewhile(bool, map(eq, whole, other))))
    return whole


def _chat_in(fields: Fields, part: str, value: Any) -> Messages:
    name, roles = fields.names[part], fields.conventions.roles
    if isinstance(value, str) and (turns := transcript_of(value)):
        return turns
    if name.lower() in CHATS:
        return side_of(fields, part, value, [])
    return messages_of(value, name, roles) if roles_in(decoded(value), roles) & {"user", "system"} else []


def _up_to_the_answer(messages: Messages, start: int) -> Messages:
    """To the end of the first answer from that message on."""
    has_answer = False
    for number, message in enumerate(messages[start:], start):
        if has_answer and message["role"] == "user":
            return messages[:number]
        has_answer = has_answer or message["role"] == "assistant"
    return messages


def _leave_a_prompt_whole(fields: Fields) -> None:
    """A "prompt" is often made of the fields beside it, or is to be judged by them, so none is joined to it."""
    if fields.names["prompt"].lower() == "prompt":
        fields.names = {part: name for part, name in fields.names.items() if part not in ("input", "context")}


def _whole_question(fields: Fields, messages: Messages) -> Messages:
    for name in _unasked(fields, messages):
        problem = f'"{name}" may be more of the question, or be meant for the rewards alone'
        remedy = f'To ask it, join it to the question in a transform. To keep it out, pass ignore_fields=["{name}"].'
        raise RecordError(problem, remedy, kind="mistyped_field", field=name)
    return messages


def _unasked(fields: Fields, messages: Messages) -> Iterator[str]:
    for name in fields.among(_MAY_ASK):
        if name not in fields.used and not all(says(messages, text.strip()) for text in _texts_in(fields.record[name])):
            yield name


def _texts_in(value: Any) -> list[str]:
    if isinstance(value := value if isinstance(value, str) else decoded(value), dict | list | tuple):
        inner = (
            [each for key, each in value.items() if key not in ("type", "role")] if isinstance(value, dict) else value
        )
        return [text for each in inner for text in _texts_in(each)]
    return [] if value is None or value != value else [str(value)]
