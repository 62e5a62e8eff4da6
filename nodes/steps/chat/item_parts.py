"""Bringing a record's images and clips into its chats, each as a part such as {"type": "image", "image": item}."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.cells import decoded
from tokenloom.nodes.steps.chat.left_out import MEDIA, no_video
from tokenloom.nodes.steps.chat.parts import KINDS
from tokenloom.nodes.steps.chat.record_fields import Fields, Normal
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

Part = dict[str, Any]
_WRAPPERS = ("source", "inline_data", "inlineData", "file_data", "fileData")
_NAMES = ("url", "path", "file_uri", "fileUri")
_PLUMBING = {"type", "index", "detail", "cache_control", "format", "mime_type", "width", "height", "sampling_rate"}
_MAY_QUOTE = ("assistant", "system")
"""In these turns a marker may be a tag in code, or a word about markers."""
_FILE = r"data:(image|audio)/.*|{}\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|mp3|ogg)(\?\S*)?"
_IS_FILE, _MAY_BE_FILE = (re.compile(_FILE.format(stem), re.I).fullmatch for stem in (r"\S{1,2000}", ".{1,2000}"))
_NAMED_LIKE_ITEMS = re.compile("image|img|photo|picture|audio|sound|file|path", re.I).search
_MEND = "Mend the record, or leave it out with a filter."


def with_items(fields: Fields, normal: Normal) -> Normal:
    chats, markers = normal.chats, fields.conventions.markers
    for kind in MEDIA if chats else ():
        listed, name = _listed(fields, kind)
        if kind not in markers:
            if name or any(_has(_with_own(chat, kind, None), [kind]) for chat in chats):
                raise _not_taken(kind, name or "content")
            continue
        if other := fields.named((f"rejected_{kind}s",)):
            raise other_items(other)
        marked = [_marked(_with_own(chat, kind, markers[kind]), kind, markers[kind], len(listed)) for chat in chats]
        if listed and not all(_has(chat, [kind]) for chat in marked):
            if _mentions([fields.peek(part) for part in fields.names], kind, markers[kind]):
                raise _marked_elsewhere(kind, name)
            marked = [_opened_by(chat, kind, len(listed)) for chat in marked]
        chats = [_filled(chat, kind, listed, name) for chat in marked]
    if chats and not _has(chats[0], markers):
        _refuse_stray_items(fields, next(iter(markers)))
    return normal._replace(chats=chats)


def parts_of(chat: Chat, kinds: Collection[str]) -> Iterator[Part]:
    for message in chat.messages:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if is_item(part, kinds))


def _has(chat: Chat, kinds: Collection[str]) -> bool:
    return any(parts_of(chat, kinds))


def is_item(part: Any, kinds: Collection[str]) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in kinds


def other_items(field: str) -> RecordError:
    problem = "the sides of the pair have different images or clips, and only their answers may differ"
    return RecordError(problem, _MEND, kind="placeholder_count", field=field)


def _not_taken(kind: str, field: str) -> RecordError:
    if kind == "video":
        return no_video(field)
    problem = f"the record has {kind}, which this processor does not take"
    return RecordError(problem, "Leave these records out with a filter.", kind="has_media", field=field)


def _listed(fields: Fields, kind: str) -> tuple[list[Any], str | None]:
    """The record's items of that kind, and their field."""
    names = [name for name in fields.among((f"{kind}s", kind)) if not is_empty(fields.record[name])]
    if names[1:]:
        problem = f'the record has items in both "{names[0]}" and "{names[1]}"'
        remedy = "Name the one that is not meant in ignore_fields, or join them in a transform."
        raise RecordError(problem, remedy, kind="mistyped_field", field=names[1])
    fields.used.update(names)
    fields.beside = {*fields.beside}.difference(names)
    return (_as_list(fields.record[names[0]]), names[0]) if names else ([], None)


def _as_list(value: Any) -> list[Any]:
    """A lone item counts as a list of one."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind not in "OU"
    items = decoded(value) if not is_array and isinstance(value, str | np.ndarray) else value
    return list(items) if isinstance(items, list | tuple) and not isinstance(next(iter(items), ""), float) else [value]


def _with_own(chat: Chat, kind: str, marker: re.Pattern[str] | None) -> Chat:
    """Places the items that a message lists itself, as Ollama's do."""
    messages = list(chat.messages)
    for number, message in enumerate(messages):
        if key := next((key for key in (f"{kind}s", kind) if not is_empty(message.get(key))), None):
            listed, rest = _as_list(message[key]), {name: message[name] for name in message if name != key}
            alone = Chat([_split(rest, kind, marker) if marker else rest])
            alone = alone if _has(alone, [kind]) else _opened_by(alone, kind, len(listed))
            messages[number] = _filled(alone, kind, listed, f"messages.{key}").messages[0]
    return chat._replace(messages=messages)


def _marked(chat: Chat, kind: str, marker: re.Pattern[str], items: int) -> Chat:
    """With parts in place of the markers. Those that may be quoted count only if the others leave items over."""
    messages = [one if one["role"] in _MAY_QUOTE else _split(one, kind, marker) for one in chat.messages]
    if 0 < len(list(parts_of(Chat(messages), [kind]))) < items:
        messages = [_split(one, kind, marker) for one in chat.messages]
    return chat._replace(messages=messages)


def _mentions(value: Any, kind: str, marker: re.Pattern[str]) -> bool:
    if isinstance(value, dict):
        return KINDS.get(str(value.get("type"))) == kind or _mentions(list(value.values()), kind, marker)
    if isinstance(value, list | tuple):
        return any(_mentions(inner, kind, marker) for inner in value)
    return isinstance(value, str) and bool(marker.search(value))


def _marked_elsewhere(kind: str, name: str | None) -> RecordError:
    problem = f"no question says where the {kind} goes, and an answer or a system prompt seems to"
    remedy = f"If it belongs to a question, write <{kind}> there too. If not, write it as a content part of a chat."
    return RecordError(problem, remedy, kind="placeholder_count", field=name)


def _opened_by(chat: Chat, kind: str, items: int) -> Chat:
    """With so many parts before its first question."""
    messages = list(chat.messages)
    at = next((number for number, one in enumerate(messages) if one["role"] == "user"), 0)
    words = messages[at].get("content") or []
    parts = _words(words) if isinstance(words, str) else words
    messages[at] = messages[at] | {"content": [{"type": kind}] * items + parts}
    return chat._replace(messages=messages)


def _filled(chat: Chat, kind: str, listed: list[Any], name: str | None) -> Chat:
    """The listed items go to the parts that hold none."""
    parts = list(parts_of(chat, [kind]))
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

    return chat._replace(messages=list(map(filled, chat.messages))) if parts else chat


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
    read = {*fields.used.difference(fields.beside), *fields.conventions.ignored, fields.names.get("answer"), "id"}
    for name, value in fields.record.items():
        if name not in read and (found := _path_to_an_item(str(name), value)):
            remedy = f'To use it, pass columns={{"{kind}s": "{found}"}}. If not, pass ignore_fields=["{name}"].'
            raise RecordError(f'"{found}" seems to hold an image or clip', remedy, kind="has_media", field=name)


def _path_to_an_item(name: str, value: Any) -> str | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, str):
        return name if (_MAY_BE_FILE if _NAMED_LIKE_ITEMS(name) else _IS_FILE)(first) else None
    if not isinstance(first, Mapping):
        return name if isinstance(first, bytes) or hasattr(first, "getexif") else None
    if first.keys() >= {"bytes", "path"} or first.keys() >= {"array", "sampling_rate"}:
        return name
    inner = (_path_to_an_item(f"{name}.{key}", each) for key, each in first.items())
    return next(filter(None, inner), None) if first is value else None
