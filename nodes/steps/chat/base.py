"""What the nodes that read chats share."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Kept, Once
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map, Out
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.reader import ChatReader, Task
from tokenloom.nodes.steps.chat.record_fields import Conventions
from tokenloom.nodes.steps.chat.roles import Roles
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples
from tokenloom.nodes.steps.chat.template import ANY_DAY, DATE, digest_of_sources, prints_date, sources_of
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError, RecordError
from tokenloom.schemas.form import Form
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.chat import TrainOn


class Limits(NamedTuple):
    seq_len: int
    overlong: str
    min_length: int


def surely_within(examples: Examples, limits: Limits) -> NDArray[np.bool_]:
    """For each, whether `within_limits` would leave it as it is."""
    starts, lengths = examples.offsets[:-1], np.diff(examples.offsets)
    targets = np.append(examples.loss, False)
    targets[starts] = False
    return np.logical_or.reduceat(targets, starts) & (lengths >= limits.min_length) & (lengths <= limits.seq_len)


def cut_before_items(spans: Sequence[tuple[int, int]], seq_len: int) -> int:
    """The last place up to seq_len that lies within none of the items' spans."""
    while starts := [start for start, stop in spans if start < seq_len < stop]:
        seq_len = min(starts)
    return seq_len


def within_limits(sides: Sequence[Example], limits: Limits, cut_at: int | None = None) -> Sequence[Example]:
    """A row's examples, truncated at `cut_at` or seq_len if need be. If one must go all do, with a counted reason."""
    lengths = [len(side.ids) for side in sides]
    longest, cut = max(lengths), 0
    if min(lengths) < limits.min_length:
        count("dropped/too_short")
        return ()
    if longest > limits.seq_len:
        if limits.overlong == "error":
            remedy = 'Raise seq_len, or pass overlong="drop" or "truncate".'
            raise RecordError(f"{longest:,} tokens are more than seq_len={limits.seq_len}", remedy, kind="too_long")
        if limits.overlong == "drop":
            count("dropped/too_long")
            return ()
        limit = limits.seq_len if cut_at is None else cut_at
        sides = [Example(ids[:limit], loss[:limit]) for ids, loss in sides]
        cut = sum(lengths) - sum(len(side.ids) for side in sides)
    for side in sides:
        # Nothing predicts the first token, so it is no target.
        if side.loss.tobytes().find(1, 1) < 0:
            count("dropped/no_target")
            return ()
    if cut:
        count("cut/too_long")
        count("cut/too_long_tokens", cut)
    return sides


class ChatNode(Map[Records, Out]):
    """Its keywords mean what the options of graphs.sft do."""

    takes = Records
    prints_special_tokens = True
    placeholders: Collection[str] = ()
    markers: Mapping[str, re.Pattern[str]] = {}
    task = Task()

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder,
        seq_len: PositiveInt,
        *,
        chat_template: str | Literal[False] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        chat_date: date | None = None,
        train_on: TrainOn = "assistant",
        overlong: Literal["drop", "truncate", "error"] = "drop",
        min_length: NonNegativeInt = 0,
        special_tokens: Literal["text", "parse"] = "parse",
        roles: dict[str, str] | None = None,
        ignore_fields: Collection[str] = (),
        named_fields: tuple[str, ...] = (),
        kept: Kept | None = None,
        once: Once | None = None,
    ) -> None:
        super().__init__(source)
        # A chat encoder takes long to make, and learns the template as it goes, so all lanes use one.
        once = once or Once()
        learnt = None if self.task.kind == "prompts" else train_on
        self.chats: ChatEncoder | JoinedEncoder
        if chat_template is False:
            refuse_without_template(chat_template_kwargs=chat_template_kwargs, chat_date=chat_date, roles=roles)
            self.chats = once(JoinedEncoder, encoder, learnt, special_tokens, self.placeholders)
        else:
            if kept and prints_date(sources_of(encoder.tokenizer, chat_template, chat_template_kwargs)):
                of_the_run = date.fromisoformat(kept.get(DATE))
                chat_date = chat_date or of_the_run
            self.chats = once(
                ChatEncoder,
                encoder,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                chat_date=chat_date,
                train_on=learnt,
                special_tokens=special_tokens,
                placeholders=self.placeholders,
            )
        conventions = Conventions(
            named_fields, tuple(ignore_fields), Roles(roles), chat_template is False, self.markers
        )
        self.reader = ChatReader(self.chats, self.task, conventions)
        self.limits, self.train_on = Limits(seq_len, overlong, min_length), train_on

    @classmethod
    def declare(
        cls,
        encoder: Encoder,
        chat_template: str | Literal[False] | None,
        chat_template_kwargs: dict[str, Any] | None,
        chat_date: date | None,
    ) -> Declaration:
        form = Form(has_answers=cls.task.kind != "prompts", chat_template=chat_template)
        if chat_template is False:
            return Declaration(form=form, fingerprint={"chat_template": "none"})
        sources = sources_of(encoder.tokenizer, chat_template, chat_template_kwargs)
        keeps = {DATE: lambda *_: (chat_date or ANY_DAY).isoformat()} if prints_date(sources) else {}
        return Declaration(form=form, fingerprint={"chat_template": digest_of_sources(*sources)}, keeps=keeps)

    def fields_used(self, record: Any) -> Collection[str]:
        """Those of the record's top-level fields that it reads."""
        return self.reader.fields_used(record)


def refuse_without_template(**options: Any) -> None:
    for name, value in options.items():
        if value:
            raise OptionError(f"{name} does not apply with chat_template=False. Change one of the two.")
