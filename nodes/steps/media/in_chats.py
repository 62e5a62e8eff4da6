"""Giving the items of chats the tokens that a processor would, from their headers alone."""

import pickle
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.chat.align import Span
from tokenloom.nodes.steps.chat.base import cut_before_items
from tokenloom.nodes.steps.chat.item_parts import is_item, other_items, parts_of
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples, Rendered
from tokenloom.nodes.steps.media.files import bytes_held_by
from tokenloom.nodes.steps.media.processor import Processor, part_for
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.spelt import any_of
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.media import HELD_BYTES, Measured
from tokenloom.schemas.records.chat import Chat


class Expanded(Rendered):
    """With each item's expansion in place of its placeholder."""

    items: list[tuple[str, Measured]]
    """With their kinds, in the order of the text."""


class Cut(NamedTuple):
    """Where a row would be truncated, and how many items that would remove."""

    at: int
    lost: int


class ItemsInChats:
    def __init__(self, processor: Processor, encoder: Encoder, overlong: str) -> None:
        self._processor, self._media, self._encoder, self._overlong = processor, processor.media, encoder, overlong
        self._kinds = {medium.placeholder: kind for kind, medium in self._media.items()}
        self._ids = [medium.token_id for medium in self._media.values()]
        filled = {medium.token for medium in self._media.values()} | {str(getattr(processor.loaded, "video_token", ""))}
        self._reserved = any_of({*self._kinds, *filled.intersection(encoder.special.values())})
        self._margins: dict[tuple[str, str], Span] = {}

    def expanded(self, chats: Sequence[Chat], sides_in_row: int, render: Callable[[Chat], Rendered]) -> list[Expanded]:
        """Those of one record, or none if it is dropped."""
        parts = [list(parts_of(chat, self._media)) for chat in chats]
        if sides_in_row > 1 and not all(map(_are_same, parts[::2], parts[1::2])):
            raise other_items("rejected")
        sources = {id(part[part["type"]]): (part["type"], part[part["type"]]) for own in parts for part in own}
        try:
            measured = {key: (kind, self._media[kind].measured(item)) for key, (kind, item) in sources.items()}
        except RecordError as error:
            if error.kind != "too_long" or self._overlong == "error":
                raise
            count("dropped/too_long_clip")
            return []
        items = ([measured[id(part[part["type"]])] for part in own] for own in parts)
        return [self._expanded(render(self._bare(chat)), own) for chat, own in zip(chats, items, strict=True)]

    def _bare(self, chat: Chat) -> Chat:
        def bare(message: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(content := message.get("content"), list):
                return message
            return message | {
                "content": [part_for(one["type"]) if is_item(one, self._media) else one for one in content]
            }

        return chat._replace(messages=list(map(bare, chat.messages)))

    def _expanded(self, chat: Rendered, items: list[tuple[str, Measured]]) -> Expanded:
        found = list(self._reserved.finditer(chat.text))
        printed = Counter(match[0] for match in found)
        wanted = Counter(self._media[kind].placeholder for kind, _ in items)
        for token in (printed - wanted) + (wanted - printed):
            raise _misprinted(token, printed[token], wanted[token])
        # A template may print a turn's images before its clips.
        waiting = {kind: iter([item for item in items if item[0] == kind]) for kind in self._media}
        items = [next(waiting[self._kinds[match[0]]]) for match in found]
        texts = [item.expansion.text for _, item in items]
        shifts = [0, *accumulate(len(text) - len(match[0]) for text, match in zip(texts, found, strict=True))]
        starts, each = [match.start() for match in found], iter(texts)
        spans = [tuple(edge + shifts[bisect_left(starts, edge)] for edge in span) for span in chat.spans]
        expanded = Expanded(self._reserved.sub(lambda _: next(each), chat.text), spans)  # type: ignore[arg-type]
        expanded.items = items
        return expanded

    def placed(
        self, examples: Examples, chats: Sequence[Any], rows: list[dict[str, Any]], seq_len: int
    ) -> tuple[Examples, list[Cut]]:
        """The tokenized chats with their runs whole. Each of `rows` gets the items that a truncation would leave it."""
        widened, cuts = list(map(self._widened, examples, chats)), []
        for number, fields in enumerate(rows):
            width = len(chats) // len(rows)
            sides = zip(*(spans for _, spans in widened[number * width : (number + 1) * width]), strict=True)
            spans = [(min(own)[0], max(stop for _, stop in own)) for own in sides]
            cut_at = cut_before_items(spans, seq_len)
            items = chats[number * width].items[: sum(stop <= cut_at for _, stop in spans)]
            by_kind = {kind: [item for own, item in items if own == kind] for kind in self._media}
            rows[number] = fields | {"items": by_kind, HELD_BYTES: sum(bytes_held_by(item.source) for _, item in items)}
            cuts.append(Cut(cut_at, len(spans) - len(items)))
        return Examples.of([example for example, _ in widened]), cuts

    def _widened(self, example: Example, chat: Expanded) -> tuple[Example, list[Span]]:
        """And the tokens of each item, none of which has loss."""
        ids, loss = example
        if prefix := self._processor.prefix:
            ids, loss = np.insert(ids, 0, prefix), np.insert(loss, 0, [False] * len(prefix))
        if not chat.items:
            return Example(ids, loss), []
        places, copies = np.flatnonzero(np.isin(ids, self._ids)), np.ones(len(ids), np.int64)
        copies[places] = [run for _, item in chat.items for run in item.expansion.runs]
        ids, loss, ends, spans, first = ids.repeat(copies), loss.repeat(copies), copies.cumsum()[places], [], 0
        for kind, item in chat.items:
            runs, (before, after) = item.expansion.runs, self._margins_of(kind, item.expansion.text)
            spans.append((max(0, int(ends[first]) - runs[0] - before), int(ends[first + len(runs) - 1]) + after))
            loss[slice(*spans[-1])] = False
            first += len(runs)
        return Example(ids, loss), spans

    def _margins_of(self, kind: str, text: str) -> Span:
        """How many of an item's tokens come before its first run, and after its last."""
        if (kind, text) not in self._margins:
            ids = self._encoder.encode([text.strip().join(self._processor.frames[kind])])[0].tolist()
            token = self._media[kind].token_id
            self._margins[kind, text] = ids.index(token), ids[::-1].index(token)
        return self._margins[kind, text]


def _are_same(chosen: list[dict[str, Any]], rejected: list[dict[str, Any]]) -> bool:
    def is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
        first, second = one[one["type"]], other[other["type"]]
        return first is second or pickle.dumps(first) == pickle.dumps(second)

    return len(chosen) == len(rejected) and all(map(is_same, chosen, rejected))


def _misprinted(token: str, printed: int, wanted: int) -> RecordError:
    if printed < wanted:
        remedy = "The template leaves some out. Move the items to the user's turns, or pass another chat_template."
    else:
        remedy = 'If a message spells that token as plain text, pass special_tokens="text". Otherwise mend the record.'
    problem = f"the rendered chat has {printed} of {token}, but the record has {wanted} such items"
    return RecordError(problem, remedy, kind="placeholder_count")
