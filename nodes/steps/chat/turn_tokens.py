"""The tokens that open or close a turn: which they are, and what closes one in a template that has none."""

import re
from typing import Any

from tokenloom.nodes.steps.chat.align import Span
from tokenloom.nodes.steps.chat.skeleton import ANY_TOOL, SPARE_MARK, calls_with
from tokenloom.nodes.steps.chat.template import Template
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.spelt import any_of
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

_OF_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_MESSAGES: list[dict[str, Any]] = [{"role": role, "content": SPARE_MARK} for role in ("system", "user", "assistant")]
_SYSTEM, _USER, _ANSWER = _MESSAGES
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "call12345", "content": "a"}
_QUESTION = {"role": "user", "content": "a"}


class TurnTokens:
    """A message that spells one must not forge a turn."""

    def __init__(self, template: Template, encoder: Encoder, added: re.Pattern[str]) -> None:
        """`added` matches the tokenizer's added tokens."""
        tokenizer, alone = encoder.tokenizer, template.attempt(Chat([_USER, _ANSWER]))
        chats = [_USER, _ANSWER] * 2, [_SYSTEM, _USER, _ANSWER]
        printed = {token for messages in chats for token in added.findall(template.attempt(Chat(messages)))}
        call: list[dict[str, Any]] = [_USER, _ANSWER | {"content": "", "tool_calls": calls_with({"a": SPARE_MARK})}]
        # The tags of a call or a result are often part of the words, as Qwen's are. Those are not flagged special.
        after_call = template.attempt(Chat([*call, _RESULT], [ANY_TOOL])).rpartition(SPARE_MARK)[2]
        printed |= set(added.findall(after_call)) & set(encoder.special.values())
        own = [token for token in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token) if token]
        self.all = {token for token in printed if not _OF_THOUGHT.search(token)} | set(filter(added.fullmatch, own))
        closing = added.findall(alone.rpartition(SPARE_MARK)[2]) + added.findall(alone.partition(SPARE_MARK)[2])[:1]
        self.stops = self.all & {tokenizer.eos_token, *closing}
        """Those that an answer may end with."""
        self._stop = any_of(self.stops)
        question, prompted = (template.attempt(Chat([_USER]), prompt) for prompt in (False, True))
        self._header = prompted.removeprefix(question).strip()

    def without_own_stops(self, chat: Chat) -> Chat:
        """The template ends each answer itself."""
        return chat._replace(messages=[self._unstopped(message) for message in chat.messages])

    def refuse_rendered(self, chat: Chat) -> None:
        for message in chat.messages:
            words = message.get("content")
            if message["role"] != "user" or not (self._header and isinstance(words, str)):
                continue
            if words.lstrip().startswith(tuple(self.all)) and words.rstrip().endswith(self._header):
                remedy = 'Pass chat_template=False to take the texts as they are, or special_tokens="text" to quote it.'
                raise RecordError("the question is in the chat template already", remedy, kind="rendered_already")

    def _unstopped(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if message["role"] != "assistant" or not content:
            return message
        if isinstance(content, str):
            return message | {"content": self._less_stops(content)}
        last = content[-1]
        return message | {
            "content": [*content[:-1], last | {"text": self._less_stops(last["text"])} if "text" in last else last]
        }

    def _less_stops(self, words: str) -> str:
        if "<s>" in words:  # Its "</s>" closes a tag of HTML.
            return words
        end = len(words)
        for stop in reversed([*self._stop.finditer(words)]):
            if words[stop.end() : end].strip():
                break
            end = stop.start()
        return words[:end]


class Stops:
    """GLM, for one, ends its turn by writing the header of whoever speaks next."""

    def __init__(self, template: Template, added: re.Pattern[str]) -> None:
        """`added` matches the tokenizer's added tokens."""
        self._template, self._added = template, added
        before, mark, after = template.attempt(Chat([_QUESTION, _ANSWER])).rpartition(SPARE_MARK)
        self.has_own = not (before and mark) or added.search(after) is not None
        """Whether the template ends an answer with a token of its own."""
        self.header = "" if self.has_own else self._header_after(_ANSWER, "user")
        """The user's, if that is what ends an answer."""
        self.headers: set[str] = set()
        if self.header:
            self._after_call = (
                self._header_after(_ANSWER | {"tool_calls": calls_with({"a": "a"})}, "tool") or self.header
            )
            self.headers = {self.header, self._after_call, self._header_after(_ANSWER, "system")} - {""}

    def closed(self, chat: Chat, text: str) -> str:
        """The text with the header that ends its last answer, which the template leaves out."""
        last = chat.messages[-1]
        return (
            text if last["role"] != "assistant" else text + (self._after_call if "tool_calls" in last else self.header)
        )

    def with_header(self, text: str, span: Span) -> Span:
        start, stop = span
        found = self._added.search(text, stop)
        ends_turn = found and found[0] in self.headers and not text[stop : found.start()].strip()
        return (start, found.end()) if found and ends_turn else span

    def _header_after(self, answer: dict[str, Any], role: str) -> str:
        tools = [ANY_TOOL] if "tool_calls" in answer else None
        alone, followed = (
            self._template.attempt(Chat([_QUESTION, answer, *more], tools)).rpartition(SPARE_MARK)[2]
            for more in ([], [{"role": role, "content": "a"}])
        )
        found = self._added.match(followed.removeprefix(alone).lstrip())
        return found[0] if found else ""
