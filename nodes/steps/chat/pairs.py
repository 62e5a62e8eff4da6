"""From records to preference pairs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.chat.cells import decoded
from tokenloom.nodes.steps.chat.consistency import consistency_of
from tokenloom.nodes.steps.chat.encode import Encode, RowFields
from tokenloom.nodes.steps.chat.normalise import normalise
from tokenloom.nodes.steps.chat.reader import Task
from tokenloom.nodes.steps.chat.record_fields import Fields, Normal
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.chat import TrainOn
from tokenloom.schemas.records.chat import Chat
from tokenloom.schemas.rows import Row, RowBlock

_MOST_MARGIN = float(np.finfo(np.float32).max)


def parted(sides: list[Chat]) -> list[Chat]:
    """Pair after pair, with the place at which each parts."""
    marked: list[Chat] = []
    for pair in zip(sides[::2], sides[1::2], strict=True):
        at = _where_they_part(*pair)
        marked += pair if at is None else [side._replace(parts_at=at) for side in pair]
    return marked


def _where_they_part(chosen: Chat, rejected: Chat) -> int | None:
    """The first message in which the sides differ, if that comes before the last answer of either."""
    said = [
        [(one["role"], one.get("content"), one.get("tool_calls")) for one in side.messages]
        for side in (chosen, rejected)
    ]
    before = [each[: max((n for n, (role, *_) in enumerate(each) if role == "assistant"), default=0)] for each in said]
    if before[0] == before[1]:
        return None
    return next((n for n, (one, other) in enumerate(zip(*before, strict=False)) if one != other), min(map(len, before)))


def are_equal(sides: Sequence[Example]) -> bool:
    return sides[0].ids.tobytes() == sides[1].ids.tobytes()


def _with_margins(fields: Fields) -> Normal:
    normal = normalise(fields)
    name = fields.named(("margin",))
    if not (name and normal.chats):
        return normal
    fields.used.add(name)
    pairs = len(normal.chats) // 2
    margins = given if isinstance(given := decoded(fields.record[name]), list | tuple) else [given] * pairs
    with suppress(TypeError, ValueError, OverflowError):
        if len(margins) == pairs and all(type(one) is not bool and abs(float(one)) < _MOST_MARGIN for one in margins):
            return normal._replace(notes=[{"margin": float(one)} for one in margins])
    problem = f'"{name}" should be a number, or a list of one for each rejected answer'
    remedy = f'Mend the record, or pass ignore_fields=["{name}"].'
    raise RecordError(problem, remedy, kind="mistyped_field", field=name)


class EncodePairs(Encode[RowBlock]):
    """Each pair becomes a row with "chosen", "chosen_loss", "rejected" and "rejected_loss", and any "margin"."""

    gives = RowBlock
    task = Task("pairs", _with_margins)
    sides_in_row = 2

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        *arguments: Any,
        train_on: TrainOn = "last",
        consistency: Literal["per_pair", "mean"] | None = None,
        **keywords: Any,
    ) -> None:
        self.task = self.task._replace(own_fields=("consistency",) if consistency else ())
        super().__init__(source, *arguments, train_on=train_on, **keywords)
        self._consistency = consistency

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        return parted(chats)

    def is_sound(self, examples: Examples) -> NDArray[np.bool_]:
        within, lengths = super().is_sound(examples), np.diff(examples.offsets)
        is_sound: NDArray[np.bool_] = within[::2] & within[1::2] & (lengths[::2] != lengths[1::2])
        return is_sound

    def settled(self, sides: Sequence[Example], cut_at: int | None) -> Sequence[Example]:
        sides = super().settled(sides, cut_at)
        if sides and are_equal(sides):
            count("dropped/equal_sides")
            return ()
        return sides

    def fields_of(self, record: Any) -> RowFields:
        fields = super().fields_of(record)
        return fields | {"consistency": consistency_of(record)} if self._consistency else fields

    def apply(self, item: Records) -> RowBlock:
        examples, pairs = self.encoded(item)
        sides, rows = iter(examples), []
        for chosen, rejected, fields, origin in zip(sides, sides, pairs.values, pairs.origins.singly(), strict=True):
            fields = fields | {"chosen": chosen.ids, "chosen_loss": chosen.loss}
            fields |= {"rejected": rejected.ids, "rejected_loss": rejected.loss}
            rows.append(Row(fields, origin, len(chosen.ids) + len(rejected.ids), item.epoch))
        return RowBlock(rows, item.epoch)
