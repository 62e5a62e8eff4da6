"""A tokenizer's chat template, with its variables and its date fixed."""

import json
import re
from datetime import UTC, date, datetime
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenloom.nodes.chat.skeleton import REASONING
from tokenloom.schemas.errors import OptionError, RecordError
from tokenloom.schemas.options.chat import ChatOptions
from tokenloom.schemas.records.chat import Chat

DATE = "chat_date"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_SCALARS = {str, int, float, bool}
_OWN_ARGUMENTS = {"messages", "conversation", "chat_template", "tokenize", "add_generation_prompt"}


class Template:
    def __init__(self, tokenizer: Any, options: ChatOptions) -> None:
        self._tokenizer, self._kwargs = tokenizer, dict(options.chat_template_kwargs or {})
        for name in sorted(self._kwargs.keys() & {*_OWN_ARGUMENTS, "continue_final_message"}):
            raise OptionError(f"chat_template_kwargs cannot set {name!r}: the loader renders each chat whole.")
        self._tools = self._kwargs.pop("tools", None)
        self._variables = {"documents": None, **tokenizer.special_tokens_map, **self._kwargs}
        choices: list[Any] = [self._tools, []]
        self._sources = [_source_of(tokenizer, options.chat_template, tools) for tools in choices]
        """For chats without tools, and for those with: a tokenizer may have a template for each."""
        self.digest = sha256(json.dumps(self._sources).encode()).hexdigest()[:16]
        self.kept: dict[str, Any] = {}
        """What the loader's state saves: the date, if the template prints it."""
        if any(map(_CLOCK.search, self._sources)):
            self.kept[DATE] = (options.chat_date or datetime.now(UTC).date()).isoformat()

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """`prompt` adds the header of the assistant's next turn."""
        source, compiled = _on_date(self._sources[chat.tools is not None], self.kept.get(DATE))
        messages, tools = chat.messages, chat.tools or self._tools
        try:
            # apply_chat_template first copies and converts a chat, which changes nothing in a flat one.
            if tools is None and (is_plain(chat) or is_flat(chat)):
                text: str = compiled.render(
                    self._variables, messages=messages, tools=None, add_generation_prompt=prompt
                )
            else:
                text = self._tokenizer.apply_chat_template(
                    messages, tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **self._kwargs
                )
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"the chat template refuses the chat ({str(error)[:300].rstrip('.')})"
            raise RecordError(problem, "Mend the record, or pass chat_template.", kind="template_error") from None
        return text

    def attempt(self, chat: Chat, prompt: bool = False) -> str:
        """The rendering of a made-up chat, or nothing if the template refuses it."""
        try:
            return self.render(chat, prompt)
        except RecordError:
            return ""

    def readable(self, chat: Chat) -> Chat:
        """Joins content parts for a template that expects strings, and would print a list's repr or nothing."""
        if not any(_has_parts(message) for message in chat.messages) or self._reads_parts:
            return chat
        return chat._replace(messages=[_joined(each) if _has_parts(each) else each for each in chat.messages])

    def outline(self, chat: Chat) -> Chat:
        """The chat without the keys that the template never names, such as timestamps, which would make it unique."""
        read = self._words
        return Chat([{key: each[key] for key in each if key in read} for each in chat.messages], chat.tools)

    @cached_property
    def _words(self) -> set[str]:
        return {"role", "content", "tool_calls", *REASONING, *re.findall(r"\w+", " ".join(self._sources))}

    @cached_property
    def _reads_parts(self) -> bool:
        parts = [{"type": "text", "text": "Qz7x"}]
        text = self.attempt(Chat([{"role": role, "content": parts} for role in ("user", "assistant")]))
        return text.count("Qz7x") == 2 and not re.search("""Qz7x['"]""", text)


def is_plain(chat: Chat) -> bool:
    """Whether it is only roles and strings."""
    return not chat.tools and all(len(each) == 2 and type(each.get("content")) is str for each in chat.messages)


def is_flat(chat: Chat) -> bool:
    """Whether it is plain but for keys that hold one value each, such as a name or a timestamp."""
    return not chat.tools and all(
        _SCALARS.issuperset(map(type, each.values())) and each.keys().isdisjoint(REASONING) for each in chat.messages
    )


def _has_parts(message: dict[str, Any]) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return False
    # A tool may return any list.
    return message["role"] not in ("tool", "ipython") or (bool(content) and all(map(_is_text, content)))


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    if not all(map(_is_text, message["content"])):
        problem = "a content part is not text, and the chat template reads only text"
        raise RecordError(problem, "Pass a chat_template that reads such parts.", kind="template_error")
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def _source_of(tokenizer: Any, given: str | None, tools: list[Any] | None) -> str:
    try:
        source: str = tokenizer.get_chat_template(given, tools)
        _on_date(source, None)
    except ValueError:
        remedy = "Pass chat_template, or the tokenizer of a chat model."
        raise OptionError(f"The tokenizer has no default chat template. {remedy}") from None
    except TemplateSyntaxError as error:
        raise OptionError(f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).") from None
    if "{{" not in source:
        raise OptionError(f"chat_template={source[:80]!r} prints no message. Pass the template's text, not its path.")
    if re.search(r"strftime_now\s*\(", _CLOCK.sub("", source)):
        raise OptionError("The chat template's date cannot be fixed. Give strftime_now its format as a plain string.")
    return source


@lru_cache(maxsize=32)
def _on_date(source: str, day: str | None) -> tuple[str, Any]:
    """The template with that date written in, as text and compiled in transformers' own sandbox."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    if day:
        source = _CLOCK.sub(lambda call: repr(date.fromisoformat(day).strftime(call[2])), source)
    return source, _compile_jinja_template(source)
