"""The rendering of all plain chats with one outline, as a text with holes for their words."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tokenloom.nodes.steps.chat.skeleton import MARK, SPARE_MARK, mark_of
from tokenloom.nodes.steps.chat.span_tokenizer import Rendered
from tokenloom.nodes.steps.chat.trace import Question, filled
from tokenloom.schemas.records.chat import Chat


class Outline(NamedTuple):
    """A plain chat less its words. The fields are those of `Chat`."""

    roles: tuple[str, ...]
    since: int = 0
    muted: tuple[int, ...] = ()
    parts_at: int | None = None

    def marked(self) -> Chat:
        messages = [{"role": role, "content": mark_of(number)} for number, role in enumerate(self.roles)]
        return Chat(messages, since=self.since, muted=self.muted, parts_at=self.parts_at)


Words = tuple[str, ...]
Plain = tuple[Outline, Words]
"""A chat of only the usual roles and their words, none of which are blank."""


def as_plain(chat: Chat) -> Plain:
    outline = Outline(tuple([each["role"] for each in chat.messages]), chat.since, chat.muted, chat.parts_at)
    return outline, tuple([each["content"] for each in chat.messages])


class Stencil:
    def __init__(self, marked: Rendered, questions: Collection[Question], size: int) -> None:
        """`marked` and `questions` have the marks of a `Trace` of that size."""
        self._text, self._questions = marked.text, questions
        holes = list(MARK.finditer(marked.text))
        self._holes = [int(hole[1], 16) for hole in holes]
        self._trims = any(int(number, 16) >= size for number in MARK.findall(f"{marked.text}{questions}"))
        starts, edges = [hole.start() for hole in holes], [edge for span in marked.spans for edge in span]
        self._holes_before = np.array([bisect_left(starts, edge) for edge in edges], np.int64)
        self._edges = np.array(edges, np.int64) - len(SPARE_MARK) * self._holes_before
        """Where the spans would start and end without any words."""

    def fill(self, chats: Sequence[Words]) -> list[Rendered | None]:
        """None for each whose words the template treats otherwise than marks."""
        columns: list[Sequence[str]] = list(zip(*chats, strict=True))
        if self._trims:
            columns += [list(map(str.strip, column)) for column in columns]
        try:
            answers = [list(question.holds_for(columns)) for question in self._questions]
        except Exception:  # The template would raise it too, for one of them.
            return [None] * len(chats)
        lengths = np.array([[0] * len(chats), *(list(map(len, columns[hole])) for hole in self._holes)])
        edges = (lengths.cumsum(0)[self._holes_before] + self._edges[:, None]).tolist()
        # Tuples, since so many lists would set off the garbage collector.
        spans = zip(*map(zip, edges[::2], edges[1::2]), strict=True) if edges else [()] * len(chats)
        texts: list[Rendered | None] = list(map(Rendered, filled(self._text, columns), spans))
        for number in np.flatnonzero(~np.all(answers, 0)) if answers else ():
            texts[number] = None
        return texts
