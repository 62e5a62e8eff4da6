"""Finding a shape's turns in the real rendering. Every character without loss is checked against that rendering."""

from typing import Any

from tokenloom.nodes.steps.chat.shape import Shape, Turn, cannot_tell
from tokenloom.nodes.steps.chat.skeleton import MARK, Skeleton

Span = tuple[int, int]


def by_frames(text: str, shape: Shape, messages: list[dict[str, Any]]) -> list[Span] | None:
    """Each turn's span, if the text is the frames with the contents between them, whole or trimmed."""
    frames = shape.frames
    if not text.startswith(frames[0]):
        return None
    at, found = len(frames[0]), []
    for (message, _), frame in zip(shape.slots, frames[1:], strict=True):
        content = messages[message]["content"]
        if not text.startswith(content + frame, at):
            content = content.strip()
            if not text.startswith(content + frame, at):
                return None
        found.append((at, at + len(content)))
        at += len(content) + len(frame)
    if at != len(text):
        return None
    return [(found[turn.first][0] - len(turn.opening), found[turn.last][1] + len(turn.closing)) for turn in shape.turns]


def by_gaps(text: str, shape: Shape, skeleton: Skeleton, hollow: str, said: list[dict[str, Any]]) -> list[Span]:
    """Each turn's span, whatever the template does to it: what the text has between the gaps of the hollow chat's.

    A turn that runs into the next without a gap ends where its words do. `said` holds the chat's messages.
    """
    gaps = [skeleton.with_names(gap) for gap in _gaps(shape, hollow)]
    if len(gaps) == 1:
        return []
    start, stop = len(gaps[0]), len(text) - len(gaps[-1])
    if start > stop or not text.startswith(gaps[0]) or not text.endswith(gaps[-1]):
        raise cannot_tell("what the chat template prints around the answers depends on their words")
    # The end-of-turn token helps to place a gap, unless a call's own text stands in its closing.
    ends = ["" if shape.slots[turn.last].kind == "tool_calls" else turn.closing for turn in shape.turns]
    spans = []
    for turn, end, gap in zip(shape.turns, ends, gaps[1:-1], strict=False):
        at = text.find(end + gap, start, stop) if end + gap else _end_of_words(text, start, turn, said)
        if at < 0:
            raise cannot_tell("what the chat template prints between the answers depends on their words")
        spans.append((start, at + len(end)))
        start = at + len(end) + len(gap)
    spans.append((start, stop))
    # Each gap was placed as early as it can be. It is sure only if it can be no later.
    for (_, gap_start), (_, limit), end, gap in zip(spans, spans[1:], ends, gaps[1:], strict=False):
        if end + gap and text.rfind(end + gap, 0, limit) + len(end) != gap_start:
            raise cannot_tell("an answer holds the very text that follows it")
    return spans


def _end_of_words(text: str, start: int, turn: Turn, said: list[dict[str, Any]]) -> int:
    """Or -1. Gemma 4 prints the words that come with a call after its result, and goes straight on with the answer."""
    content = said[turn.message].get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    for words in ("".join(texts), "".join(map(str.strip, texts))):
        if turn.last - turn.first < len(texts) and text.startswith(turn.opening + words, start):
            return start + len(turn.opening + words)
    return -1


def _gaps(shape: Shape, hollow: str) -> list[str]:
    """The text before, between and after the turns."""
    marks = list(MARK.finditer(hollow))
    if [mark[0] for mark in marks] != [
        each for turn in shape.turns for each in shape.marks[turn.first : turn.last + 1]
    ]:
        raise cannot_tell("which turns the chat template prints depends on the other messages' words")
    gaps, at, seen = [], 0, 0
    for turn in shape.turns:
        first, seen = marks[seen], seen + turn.last - turn.first + 1
        start, stop = first.start(), marks[seen - 1].end()
        if not (hollow.endswith(turn.opening, at, start) and hollow.startswith(turn.closing, stop)):
            raise cannot_tell(f"how the chat template frames message {turn.message} depends on the others' words")
        gaps.append(hollow[at : start - len(turn.opening)])
        at = stop + len(turn.closing)
    return [*gaps, hollow[at:]]
