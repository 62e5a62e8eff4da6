"""Finding what a chat holds and its row would not: media, and keys that the template does not print."""

from collections.abc import Callable, Collection
from typing import Any

from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.skeleton import REASONING
from tokenloom.nodes.steps.chat.template import Template
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

MEDIA = ("image", "audio", "video")
_OF_SERVICES = ("document", "search_result", "searchResult", "input_file")
"""Any other list is a tool's own result."""
MEDIA_FIELDS = {name: f"<{kind}>" for kind in MEDIA for name in (kind, f"{kind}s")}
# The encoder counts it where these are lost.
_WATCHED = {"role", "content", "tool_calls", *REASONING}


def needs_processor(
    what: str, field: str, kind: str, other: str = "leave these records out with a filter"
) -> RecordError:
    if kind == "video":
        return no_video(field)
    remedy = f"Pass the model's processor in place of tokenizer, or use graphs.multimodal. Or {other}."
    return RecordError(f"{what}, and this graph gives the model only text", remedy, kind="has_media", field=field)


def no_video(field: str) -> RecordError:
    remedy = "List its frames' files as images, or leave these records out with a filter."
    return RecordError("the record has video, which is not read", remedy, kind="has_media", field=field)


def refuse_other_parts(chat: Chat, taken: Collection[str]) -> None:
    for number, message in enumerate(chat.messages):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            kind = str(part.get("type") if isinstance(part, dict) else None)
            what = f'message {number} has a part of type "{kind[:80]}"'
            if kind in MEDIA and kind not in taken:
                raise needs_processor(what, "content", kind)
            if kind not in ("text", *taken) and (message["role"] not in ("tool", "ipython") or kind in _OF_SERVICES):
                remedy = "Make text of it with a transform, or leave these records out with a filter."
                raise RecordError(f"{what}, which is not read", remedy, kind="unknown_part", field="content")


def refuse_placeholders(record: dict[str, Any], chats: list[Chat]) -> None:
    for name, placeholder in MEDIA_FIELDS.items():
        if not is_empty(record.get(name)) and any(placeholder in str(chat.messages) for chat in chats):
            raise needs_processor(f'the chat has {placeholder} for the items in "{name}"', name, placeholder[1:-1])


def unprinted(template: Template, chat: Chat, is_quiet: Callable[[str], bool]) -> list[str]:
    """Their names, as "messages.<key>" and "chat_template_kwargs.<key>"."""
    keys = {
        key: None
        for message in chat.messages
        for key, value in message.items()
        # A result's name only says which call it answers.
        if key not in _WATCHED and not is_empty(value) and (key, message["role"]) != ("name", "tool")
    }
    names = [f"messages.{key}" for key in keys if not (is_quiet(f"messages.{key}") or _prints(template, chat, key))]
    return names + [f"chat_template_kwargs.{name}" for name in chat.variables or () if name not in template.variables]


def _prints(template: Template, chat: Chat, key: str) -> bool:
    if key not in template.words:
        return False
    without = [{name: each[name] for name in each if name != key} for each in chat.messages]
    return template.attempt(chat) != template.attempt(chat._replace(messages=without))
