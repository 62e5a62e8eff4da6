"""The chat encoder: the ids of `apply_chat_template`, and which of them have loss."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom.nodes.chat.align import Span, by_frames, by_gaps
from tokenloom.nodes.chat.shape import Closers, Shape, cannot_tell
from tokenloom.nodes.chat.skeleton import END_OF_THOUGHT, Skeleton
from tokenloom.nodes.chat.span_tokenizer import Rendered, SpanTokenizer
from tokenloom.nodes.chat.spelling import Spellings
from tokenloom.nodes.chat.template import DATE, Template, is_flat, is_plain
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.options.chat import ChatOptions
from tokenloom.schemas.records.chat import Chat

_MOST_SHAPES = 2048
_ARGUMENTS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _ARGUMENTS}}


class ChatEncoder:
    """`render` gives a chat's text and the spans with loss, and `tokenize` takes any such texts. Threads may share it.

    Pass `encoder`, `fingerprint` and `kept` to `graphs.build`. `placeholders` are never escaped or counted.
    """

    def __init__(self, options: ChatOptions, placeholders: Collection[str] = ()) -> None:
        tokenizer = options.tokenizer
        if isinstance(tokenizer, Encoder) and tokenizer.special_tokens == "text":
            tokenizer = tokenizer.tokenizer
        self.encoder = Encoder.of(replace(options, tokenizer=tokenizer, special_tokens="parse"))
        self._template = Template(self.encoder.tokenizer, options)
        self.fingerprint, self.kept = {"chat_template": self._template.digest}, self._template.kept
        self._train_on, self._escapes = options.train_on, options.special_tokens == "text"
        self._spellings = Spellings(self.encoder, placeholders)
        self.tokenize = SpanTokenizer(self.encoder, self._spellings if self._escapes else None).tokenize
        added = [token.content for token in self.encoder.backend.get_added_tokens_decoder().values()]
        self._closers = Closers(self._template, added, self.encoder.tokenizer.eos_token)
        self._shapes: dict[Any, Shape] = {}

    def render(self, chat: Chat, since: int = 0) -> Rendered:
        """Assistant turns before message `since` are only context. Raises a RecordError rather than guess a span."""
        words = _words_of(chat)
        everything = _values_of(chat) if words is None else words
        if everything is None or self._spellings.occur_in(everything):
            chat = self._with_spellings_handled(self._template.readable(chat))
        text = self._template.render(chat)
        if words is None:
            chat = self._template.outline(chat)
            words = _words_of(chat)
        plain = words is not None and END_OF_THOUGHT not in words
        shape = self._shape_of(chat, plain)
        for message, kind in shape.lost:
            if message >= since:
                count(f"cut/{kind}_not_in_template")
        if shape.omits_tools:
            count("cut/tools_not_in_template")
        if self._train_on == "all":
            return Rendered(text, [(0, len(text))])
        if self._train_on == "after_prompt":
            return Rendered(text, [(self._end_of_prompt(chat, text, shape, plain), len(text))])
        spans = self._spans(chat, text, shape, plain)
        if self._train_on == "last":
            since = max([since, *(turn.message for turn in shape.turns)])
        if since:
            spans = [span for span, turn in zip(spans, shape.turns, strict=True) if turn.message >= since]
        return Rendered(text, spans)

    def _with_spellings_handled(self, chat: Chat) -> Chat:
        disguised = Chat(*map(self._spellings.disguised, chat))
        if self._escapes:
            return disguised
        count("parsed/special_token_in_chat", disguised != chat)
        return chat

    def _spans(self, chat: Chat, text: str, shape: Shape, plain: bool) -> list[Span]:
        spans = by_frames(text, shape, chat.messages) if plain else None
        if spans is None:
            skeleton = Skeleton(chat)
            spans = by_gaps(text, shape, skeleton, self._template.attempt(skeleton.hollow))
        return spans

    def _end_of_prompt(self, chat: Chat, text: str, shape: Shape, plain: bool) -> int:
        last = len(chat.messages) - 1
        prompt = self._template.attempt(Chat(chat.messages[:last], chat.tools))
        if text.startswith(prompt) and (prompt or not last):
            return len(prompt)
        # The template prints the earlier messages differently once another follows.
        for (start, _), turn in zip(self._spans(chat, text, shape, plain), shape.turns, strict=True):
            if turn.message == last:
                return start - turn.header
        raise cannot_tell("the chat template rewrites the earlier messages, and the last is not the assistant's")

    def _shape_of(self, chat: Chat, plain: bool) -> Shape:
        if plain:
            outline: Any = tuple([message["role"] for message in chat.messages])
        else:
            outline = json.dumps(Skeleton(chat).messages, default=repr)
        key = outline, chat.tools is None, self.kept.get(DATE)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes.clear()
            skeleton = Skeleton(chat)
            marked = Chat(skeleton.messages, chat.tools and [_ANY_TOOL])
            shape = self._shapes[key] = Shape(self._template, self._closers, marked, skeleton.slots)
        return shape


def _words_of(chat: Chat) -> str | None:
    """All that a plain chat says."""
    return "\0".join([message["content"] for message in chat.messages]) if is_plain(chat) else None


def _values_of(chat: Chat) -> str | None:
    """All the keys and values of a flat chat."""
    if not is_flat(chat):
        return None
    return "\0".join([f"{key}\0{value}" for message in chat.messages for key, value in message.items()])
