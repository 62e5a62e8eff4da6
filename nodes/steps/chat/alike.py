"""Which turns of a long chat are alike. Probing a turn renders all the chat before it, so one stands for the rest."""

import re
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from tokenloom.nodes.steps.chat.skeleton import Slot, too_many

_SHORT_CHAT, _FIRST_MESSAGES = 32, 4
_MOST_PROBED, _PROBED_FOR_EACH = 500_000, 64
"""Messages in the probes of one chat: in all, and for each of its own."""
_NUMBERED = re.compile(r"Qz7x[MN][0-9a-f]{4}|\d\d+")


class Run(NamedTuple):
    """Boundaries of one assistant's message that are printed one after another."""

    message: int
    first: int
    last: int
    latest: int
    """The furthest message that has been printed by its end."""
    resumes: bool
    """Whether a part of its message was printed earlier."""
    words_follow: bool
    """Whether it ends in a call, and the words of `latest` are yet to be printed."""


def runs_of(messages: list[dict[str, Any]], slots: list[Slot]) -> list[Run]:
    """`slots` are in the order printed."""
    latest = list(accumulate((slot.message for slot in slots), max))
    last_printed = {slot: mark for mark, slot in enumerate(slots)}
    runs, begun = [], set()
    for message, group in groupby(range(len(slots)), lambda mark: slots[mark].message):
        if messages[message]["role"] == "assistant":
            marks = list(group)
            last = marks[-1]
            words_follow = (
                slots[last].kind == "tool_calls" and last_printed.get(Slot(latest[last], "content"), 0) > last
            )
            runs.append(Run(message, marks[0], last, latest[last], message in begun, words_follow))
            begun.add(message)
    return runs


def first_alike(runs: list[Run], messages: list[dict[str, Any]], slots: list[Slot], frames: list[str]) -> list[Run]:
    """For each run, the first that has the same text of the template's around it, among the same kinds of messages."""
    if len(messages) <= _SHORT_CHAT:
        return runs
    outlines = [_unnumbered(repr(message)) for message in messages]
    # A template may remember that it has met a call or a system message, and end or prompt a chat otherwise after one.
    met: dict[tuple[str, ...], int] = {}
    kinds_met = list(accumulate((met.setdefault((each["role"], *sorted(each)), len(met)) for each in messages), max))

    def likeness(run: Run) -> tuple[Any, ...]:
        before = slots[max(0, run.first - 1)]
        near = before.message, run.message - 1, run.message, run.latest
        return (
            *(_unnumbered(frames[mark]) for mark in (run.first, run.last + 1)),
            *(slot.kind for slot in (before, slots[run.first], slots[run.last])),
            *((number - run.message, outlines[number]) for number in near),
            *(kinds_met[number] for number in near),
            min(run.message, _FIRST_MESSAGES),
            run.resumes,
            run.words_follow,
        )

    firsts: dict[tuple[Any, ...], Run] = {}
    alike = [firsts.setdefault(likeness(run), run) for run in runs]
    if sum(run.latest for run in firsts.values()) > _MOST_PROBED + _PROBED_FOR_EACH * len(messages):
        raise too_many(f"the chat has {len(firsts):,} answers that differ in their keys or in the template's framing")
    return alike


def _unnumbered(text: str) -> str:
    """Of the same length, so that a place in one is a place in the other."""
    return _NUMBERED.sub(lambda found: "#" * len(found[0]), text)
