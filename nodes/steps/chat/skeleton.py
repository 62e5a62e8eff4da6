"""A chat with marks in place of its data. Its rendering shows what the template adds, and where the data goes."""

import re
from typing import Any, Literal, NamedTuple

from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

# Nine letters and digits pass unchanged through trimming, JSON and Mistral's check of call ids.
MARK = re.compile("Qz7xM([0-9a-f]{4})")
SPARE_MARK = "Qz7xMffff"
_MOST_MARKS = 0xFFFF
END_OF_THOUGHT = "</think>"
_ARGUMENTS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _ARGUMENTS}}

REASONING = ("reasoning_content", "thinking", "reasoning")
_NAME = re.compile("Qz7xN[0-9a-f]{4}")
_NAMES = ("name", "id", "tool_call_id")

Kind = Literal["content", "reasoning", "tool_calls"]


def mark_of(number: int) -> str:
    return f"Qz7xM{number:04x}"


def too_many(problem: str) -> RecordError:
    remedy = 'Cut it into shorter chats, or pass on_error="skip" or a filter to leave it out.'
    return RecordError(problem, remedy, kind="too_many_turns")


def refuse_past_the_marks(needed: int) -> None:
    if needed > _MOST_MARKS:
        raise too_many(f"the chat has more than {_MOST_MARKS:,} texts and calls, or as many names and ids")


class Slot(NamedTuple):
    """What a mark stands for."""

    message: int
    kind: Kind


class Skeleton:
    """Chats that differ only in their words have equal `messages`."""

    def __init__(self, chat: Chat) -> None:
        self.slots: list[Slot] = []
        self._names: dict[str, str] = {}
        self.messages: list[dict[str, Any]] = []
        hollow = []
        for message in chat.messages:
            named = self._renamed(message)
            self.messages.append(self._marked(named))
            hollow.append(self.messages[-1] if message["role"] == "assistant" else named)
        refuse_past_the_marks(max(len(self.slots), len(self._names)))
        self._real_names = {stand_in: name for name, stand_in in self._names.items()}
        self.hollow = chat._replace(messages=hollow)
        """The chat with marks in the assistant's turns alone."""

    def with_names(self, text: str) -> str:
        """Puts back the names and ids of calls, which a template may repeat outside the assistant's turn."""
        return _NAME.sub(lambda found: self._real_names.get(found[0], found[0]), text)

    def _renamed(self, fields: dict[str, Any]) -> dict[str, Any]:
        names = [key for key in _NAMES if fields.get(key) and isinstance(fields[key], str)]
        return fields | {key: self._names.setdefault(fields[key], f"Qz7xN{len(self._names):04x}") for key in names}

    def _mark(self, kind: Kind) -> str:
        self.slots.append(Slot(len(self.messages), kind))
        return mark_of(len(self.slots) - 1)

    def _marked(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = message | {key: self._mark("reasoning") for key in REASONING if message.get(key)}
        content = message.get("content")
        if "tool_calls" in message:
            marked["tool_calls"] = list(map(self._call, message["tool_calls"]))
        if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
            marked["content"] = [self._part(part) for part in content]
        elif message["role"] == "assistant" and isinstance(content, str) and END_OF_THOUGHT in content:
            thought = content.partition(END_OF_THOUGHT)[0].strip()
            opening = "<think>" if thought.startswith("<think>") else ""
            inside = self._mark("reasoning") if thought != opening else ""
            marked["content"] = f"{opening}{inside}{END_OF_THOUGHT}{self._mark('content')}"
        elif content or "tool_calls" not in message:
            marked["content"] = self._mark("content")
        return marked

    def _part(self, part: dict[str, Any]) -> dict[str, Any]:
        marked = {key: value if key == "type" else "" for key, value in part.items() if value is not None}
        for key in ("text", *REASONING):
            if key in marked:
                marked[key] = self._mark("content" if key == "text" else "reasoning")
        return marked

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        call = self._renamed(call)
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"])}
        mark = self._mark("tool_calls")
        return call | {"arguments": f'{{"a": "{mark}"}}' if isinstance(call.get("arguments"), str) else {"a": mark}}


def calls_with(arguments: Any) -> list[dict[str, Any]]:
    """A made-up message's one call, of ANY_TOOL."""
    return [{"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments}}]
