"""Where a template puts the assistant's turns, learnt once for all the chats that share a skeleton."""

import re
from functools import cached_property
from itertools import accumulate, groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenloom.nodes.steps.chat.skeleton import MARK, REASONING, SPARE_MARK, Slot, too_many
from tokenloom.nodes.steps.chat.template import Template
from tokenloom.nodes.steps.tokens.spelt import any_of
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

_OPEN_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
_SAID = ("tool_calls", *REASONING)
_USER, _ASSISTANT = ({"role": role, "content": SPARE_MARK} for role in ("user", "assistant"))
_SHORT_CHAT, _FIRST_MESSAGES = 32, 4
_MOST_PROBED, _PROBED_FOR_EACH = 500_000, 64
"""Messages in the probes of one chat: in all, and for each of its own."""
_NUMBERED = re.compile(r"Qz7x[MN][0-9a-f]{4}|\d\d+")


def cannot_tell(why: str) -> RecordError:
    return RecordError(
        f"cannot tell which tokens are the assistant's: {why}",
        'Pass a chat_template that prints the turn, or train_on="all".',
        kind="span_not_found",
    )


class Turn(NamedTuple):
    """A run of one assistant message's marks, and how much of the template's text around it has loss."""

    message: int
    first: int
    last: int
    """The run's first and last marks, counted in the order printed."""
    opening: str
    closing: str
    header: int
    """The characters between the previous message's end and the opening."""


class Closers:
    """The tokens that may close a turn: all added ones. Those that surely do are EOS and the one that ends a user's."""

    def __init__(self, template: Template, added: list[str], eos: str | None) -> None:
        self.pattern = any_of([token for token in added if token.strip()])
        self._after_user = self.pattern.findall(_after(SPARE_MARK, template.attempt(Chat([_USER]))) or "")
        self.final = {eos, *self._after_user[:1]}

    def end_of_turn(self, own: str, token: re.Match[str]) -> int:
        """Inkling closes every message with one token, and the assistant's whole turn with a second right after it."""
        second = self.pattern.match(own, token.end())
        return (
            second.end()
            if second and token[0] in self._after_user and second[0] not in self._after_user
            else token.end()
        )


class Run(NamedTuple):
    """Marks of one assistant's message that are printed one after another."""

    message: int
    first: int
    last: int
    latest: int
    """The furthest message that has been printed by its end."""
    resumes: bool
    """Whether a part of its message was printed earlier."""
    words_follow: bool
    """Whether it ends in a call, and the words of `latest` are yet to be printed."""


class Shape:
    def __init__(self, template: Template, closers: Closers, chat: Chat, slots: list[Slot]) -> None:
        """`chat` is a skeleton's, and `slots` says what its marks stand for."""
        self._template, self._closers, self._chat = template, closers, chat
        text = template.attempt(chat)
        self.omits_tools = bool(chat.tools and text) and text == template.attempt(chat._replace(tools=None))
        pieces = MARK.split(text)
        self.frames: list[str] = pieces[::2]
        """The template's own text: before each mark, and after the last."""
        self.marks = [f"Qz7xM{number}" for number in pieces[1::2]]
        printed = [int(number, 16) for number in pieces[1::2]]
        self.slots = [slots[number] for number in printed]
        self.lost = sorted({slots[n] for n in set(range(len(slots))) - set(printed)}) if any(pieces) else []
        """What the template does not print, or prints only some of, as gpt-oss does with a message's calls."""

    @cached_property
    def turns(self) -> list[Turn]:
        runs = _runs_of(self._chat.messages, self.slots)
        alike = _first_alike(runs, self._chat.messages, self.slots, self.frames)
        probed = {run: (*self._header(run), len(self._closing(run))) for run in dict.fromkeys(alike)}
        turns: list[Turn] = []
        for (message, first, last, *_), like in zip(runs, alike, strict=True):
            previous_end, start, end = probed[like]
            if turns and turns[-1].last == first - 1:
                start = max(start, len(turns[-1].closing))
            opening, closing = self.frames[first][start:], self.frames[last + 1][:end]
            turns.append(Turn(message, first, last, opening, closing, max(0, start - previous_end)))
        printed = {turn.message for turn in turns}
        for number, each in enumerate(self._chat.messages):
            if each["role"] == "assistant" and number not in printed:
                raise cannot_tell(f"the chat template does not print message {number} as it is given")
        return turns

    @cached_property
    def lacks_stop(self) -> bool:
        """Whether no added token ends the last turn."""
        closing = self.turns[-1].closing if self.turns else None
        return closing is not None and all(
            each.end() < len(closing) for each in self._closers.pattern.finditer(closing)
        )

    def _header(self, run: Run) -> tuple[int, int]:
        """Where the header starts and ends in the frame before a turn. The model writes what follows the header."""
        message, frame, mark = run.message, self.frames[run.first], self.marks[run.first - 1] if run.first else ""
        if run.resumes:  # A turn that goes on after a tool's result has no second header.
            return len(frame), len(frame)
        earlier = self._chat.messages[:message]
        closed, prompted = (self._frame_after(mark, earlier, prompt) or "" for prompt in (False, True))
        start = len(_shared(frame, closed))
        if frame.startswith(prompted) and not closed.startswith(prompted):
            return start, len(prompted)
        # There is no generation prompt, or it is not what stands here. So the header is what a plain answer has.
        answer = {key: value for key, value in self._chat.messages[message].items() if key not in _SAID} | _ASSISTANT
        plain = [self._frame_after(mark, [*earlier, *more]) for more in ([answer], [answer, _USER])]
        if plain == [None, None]:
            raise cannot_tell(f"the chat template shows no header for message {message}")
        end = max(len(_shared(frame, other or "")) for other in plain)
        # White space alone is no header: a Mistral model writes the space that starts its answer.
        return start, start if frame[start:end].isspace() else end

    def _closing(self, run: Run) -> str:
        """The frame after a turn, up to its end-of-turn token. What would be there if the chat ended is the turn's."""
        frame, in_call = self.frames[run.last + 1], self.slots[run.last].kind == "tool_calls"
        so_far = self._chat.messages[: run.latest + 1]
        if run.words_follow:
            # Gemma 4 prints a message's words after the results of its calls, so the model stops before them.
            so_far[-1] = so_far[-1] | {"content": ""}
        alone = self._frame_after(self.marks[run.last], so_far)
        own, end = _shared(frame, alone or ""), 0
        for token in self._closers.pattern.finditer(frame):
            if token.start() > len(own) or (0 < end < token.start() and not in_call):
                break
            if token[0] in self._closers.final:
                return frame[: self._closers.end_of_turn(own, token)]
            if token.end() <= len(own):
                end = token.end()
        if alone is None:
            raise cannot_tell(f"the chat template shows no end for message {run.latest}")
        return own.rstrip() if in_call else frame[:end]

    def _frame_after(self, mark: str, messages: list[dict[str, Any]], prompt: bool = False) -> str | None:
        return _after(mark, self._template.attempt(self._chat._replace(messages=messages), prompt))


def _after(mark: str, text: str) -> str | None:
    """The text from a mark, or from the start for "", to the next mark."""
    at = text.rfind(mark) if mark else 0
    return MARK.split(text[at + len(mark) :], maxsplit=1)[0] if text and at >= 0 else None


def _shared(frame: str, other: str) -> str:
    """How two frames both start, short of a tag in which they part."""
    same = commonprefix([frame, other])  # noqa: RUF071
    return same if same in (frame, other) else _OPEN_TAG.sub("", same)


def _runs_of(messages: list[dict[str, Any]], slots: list[Slot]) -> list[Run]:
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


def _first_alike(runs: list[Run], messages: list[dict[str, Any]], slots: list[Slot], frames: list[str]) -> list[Run]:
    """For each run, the first that has the same text of the template's around it, among the same kinds of messages.

    Probing a turn renders all the chat before it, so in a long chat one stands for the rest.
    """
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
