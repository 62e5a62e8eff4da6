"""Bringing a record's images and clips into its chats, each as a part such as {"type": "image", "image": item}."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.cells import decoded
from tokenloom.nodes.steps.chat.left_out import MEDIA, no_video
from tokenloom.nodes.steps.chat.record_fields import Fields, Normal
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

Part = dict[str, Any]
_WRAPPERS = ("source", "inline_data", "inlineData", "file_data", "fileData")
_NAMES = ("url", "path", "file_uri", "fileUri")
_PLUMBING = {"type", "index", "detail", "cache_control", "format", "mime_type", "width", "height", "sampling_rate"}
_FILE_NAME = re.compile(
    r"(?i)data:(image|audio)/.*|\S{1,2000}\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|mp3|ogg)"
).fullmatch
_MEND = "Mend the record, or leave it out with a filter."


def with_items(fields: Fields, normal: Normal) -> Normal:
    chats, markers = normal.chats, fields.conventions.markers
    for kind in MEDIA if chats else ():
        name = fields.named((f"{kind}s", kind))
        if kind not in markers:
            if name or any(next(parts_of(chat, [kind]), None) for chat in chats):
                raise _not_taken(kind, name)
            continue
        if other := fields.named((f"rejected_{kind}s",)):
            raise other_items(other)
        listed = _as_list(fields.record[name]) if name else []
        chats = [_placed(chat, kind, markers[kind], listed, name) for chat in chats]
        fields.used.update([name] if name else ())
        fields.beside = {*fields.beside} - {name}
    if chats and not next(parts_of(chats[0], markers), None):
        _refuse_stray_items(fields, next(iter(markers)))
    return normal._replace(chats=chats)


def parts_of(chat: Chat, kinds: Collection[str]) -> Iterator[Part]:
    for message in chat.messages:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if is_item(part, kinds))


def is_item(part: Any, kinds: Collection[str]) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in kinds


def other_items(field: str) -> RecordError:
    problem = "the sides of the pair have different images or clips, and only their answers may differ"
    return RecordError(problem, _MEND, kind="placeholder_count", field=field)


def _not_taken(kind: str, name: str | None) -> RecordError:
    if kind == "video":
        return no_video(name or "content")
    remedy = f'Pass ignore_fields=["{name}"] to train without it.' if name else "Leave these records out with a filter."
    problem = f"the record has {kind}, which this processor does not take"
    return RecordError(problem, remedy, kind="has_media", field=name or "content")


def _as_list(value: Any) -> list[Any]:
    """A lone item counts as a list of one."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind not in "OU"
    items = decoded(value) if not is_array and isinstance(value, str | np.ndarray) else value
    return list(items) if isinstance(items, list | tuple) and not isinstance(next(iter(items), ""), float) else [value]


def _placed(chat: Chat, kind: str, marker: re.Pattern[str], listed: list[Any], name: str | None) -> Chat:
    """The listed items go to the parts that hold none. If there is no such part, they open the first question."""
    messages = [one if one["role"] == "assistant" else _split(one, kind, marker) for one in chat.messages]
    if len(list(parts_of(Chat(messages), [kind]))) < len(listed):  # Otherwise an answer's marker is a tag in code.
        messages = [_split(one, kind, marker) for one in chat.messages]
    if listed and not next(parts_of(Chat(messages), [kind]), None):
        at = next((number for number, one in enumerate(messages) if one["role"] == "user"), 0)
        words = messages[at].get("content") or []
        parts = [{"type": "text", "text": words}] if isinstance(words, str) else words
        messages[at] = messages[at] | {"content": [{"type": kind} for _ in listed] + parts}
    parts = list(parts_of(Chat(messages), [kind]))
    found = [_item_in(part, kind) for part in parts]
    numbers = [part.get("index") for part, (item, _) in zip(parts, found, strict=True) if item is None]
    order = numbers if all(type(one) is int for one in numbers) else range(len(numbers))
    if set(order) != set(range(len(listed))):
        raise _miscounted(kind, len(numbers), len(listed), name, has_own=len(parts) > len(numbers))
    waiting, own = map(listed.__getitem__, order), iter(found)  # type: ignore[arg-type]

    def filled(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(content := message.get("content"), list):
            return message
        content, unused = list(content), Part()
        for number in (number for number, part in enumerate(content) if is_item(part, [kind])):
            item, others = next(own)
            content[number], unused = {"type": kind, kind: next(waiting) if item is None else item}, unused | others
        return unused | message | {"content": content}

    return chat._replace(messages=list(map(filled, messages))) if parts else chat


def _split(message: dict[str, Any], kind: str, marker: re.Pattern[str]) -> dict[str, Any]:
    """With a part in place of each marker in its text."""
    content = message.get("content")
    given = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts: list[Any] = []
    for part in given if isinstance(given, list) else ():
        first, *others = marker.split(str(part.get("text"))) if is_item(part, ["text"]) else [None]
        parts += _words(first) if others else [part]
        for words in others:
            parts += [{"type": kind}, *_words(words)]
    return message | {"content": parts} if any(is_item(part, [kind]) for part in parts) else message


def _words(text: str | None) -> list[Part]:
    return [{"type": "text", "text": text}] if text else []


def _item_in(part: Part, kind: str) -> tuple[Any, Part]:
    """As transformers, OpenAI, Anthropic, Gemini or Bedrock write it, or None. Then the keys that nothing reads."""
    part = {key: value for key, value in part.items() if not is_empty(value)}
    inner = next((key for key in (kind, f"{kind}_url", f"input_{kind}", *_WRAPPERS) if key in part), None)
    keys = {*_PLUMBING, *_NAMES, "bytes", "base64", "data", "array", inner}
    unused = {key: value for key, value in part.items() if key not in keys}
    if inner:
        return _item_in(part[inner], kind)[0] if isinstance(part[inner], dict) else part[inner], unused
    content = next((part[key] for key in ("bytes", "base64", "data") if key in part), None)
    if isinstance(content, str):
        return content if content.startswith("data:") else f"data:;base64,{content}", unused
    name = next((part[key] for key in _NAMES if key in part), None)
    more = {key: part[key] for key in ("width", "height", "array", "sampling_rate") if key in part}
    if content is None and name is None and "array" not in more:
        return None, unused
    return name if content is None and not more else {"bytes": content, "path": name} | more, unused


def _miscounted(kind: str, wanted: int, given: int, name: str | None, has_own: bool) -> RecordError:
    held = f'"{name}" lists {given}' if name else f'there is none under "{kind}s" or "{kind}"'
    if not name:
        remedy = (
            f'Name their field with columns={{"{kind}s": ...}}. If <{kind}> is plain text, respell it in a transform.'
        )
    elif has_own:
        remedy = f'If "{name}" only repeats those inside the chat, pass ignore_fields=["{name}"]. Else mend the record.'
    else:
        remedy = f"Each needs one <{kind}> or one part of that type. {_MEND}"
    problem = f"the chat asks for {wanted} of the record's {kind} items, but {held}"
    return RecordError(problem, remedy, kind="placeholder_count", field=name or f"{kind}s")


def _refuse_stray_items(fields: Fields, kind: str) -> None:
    """The model would otherwise be asked about an image that it never sees."""
    read = {*fields.used.difference(fields.beside), *fields.conventions.ignored, "id", "uuid"}
    for name, value in fields.record.items():
        if name not in read and name != fields.names.get("answer") and _looks_like_an_item(value):
            remedy = f'To use it, pass columns={{"{kind}s": "{name}"}}. To leave it out, pass ignore_fields=["{name}"].'
            raise RecordError(f'"{name}" seems to hold an image or clip', remedy, kind="has_media", field=name)


def _looks_like_an_item(value: Any) -> bool:
    value = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(value, Mapping):
        return value.keys() >= {"bytes", "path"} or value.keys() >= {"array", "sampling_rate"}
    return isinstance(value, bytes) or hasattr(value, "getexif") or (isinstance(value, str) and bool(_FILE_NAME(value)))
