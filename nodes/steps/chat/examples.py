"""From records to tokenized chats, and to pairs of them."""

from collections.abc import Collection, Sequence
from itertools import compress, pairwise
from typing import Any, Literal

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Out, inherits
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.base import ChatNode, Limits, refuse_without_template, surely_within, within_limits
from tokenloom.nodes.steps.chat.consistency import consistency_of
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.reader import Reading, Task
from tokenloom.nodes.steps.chat.record_fields import id_of
from tokenloom.nodes.steps.chat.skeleton import too_many
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples, Rendered
from tokenloom.nodes.steps.chat.stencil import Plain, as_plain
from tokenloom.nodes.steps.tokens.ready_ids import Vocabulary
from tokenloom.nodes.steps.tokens.ready_records import LOSS_MASKS, READY_FIELDS, ready_documents
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.options.chat import TrainOn
from tokenloom.schemas.records.chat import Chat
from tokenloom.schemas.rows import Row, RowBlock

Fields = dict[str, Any]
Side = Rendered | Example
Draft = tuple[Reading | None, list[Plain]]
"""What is known of a record before its turn: how it reads, if that was needed, and its chats if all are plain."""
_MOST_SPLIT_MESSAGES = 100_000
"""Each exchange repeats all those before it, so their sum grows with the square of a chat's length."""
_NO_LABELS = 'Give it "labels" or a "completion_mask", or pass train_on="all" for loss on every token.'


class _Encode(ChatNode[Out]):
    sides_in_row = 1
    """They are kept or dropped together."""

    @checks_keywords
    def __init__(self, source: BaseNode[Records], *arguments: Any, with_records: bool = False, **keywords: Any) -> None:
        super().__init__(source, *arguments, **keywords)
        self._with_records = with_records

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        """From a record's chats, those to render: row after row."""
        raise NotImplementedError

    def fields_of(self, record: Any) -> Fields:
        return {"id": id_of(record), "record": record} if self._with_records else {"id": id_of(record)}

    def encoded(self, block: Records) -> tuple[Examples, Records]:
        """The examples of the rows that are kept, and each row's other fields."""
        readings, texts, ends = self._drafted(block.values)
        sides: list[Side] = []
        fields: list[Fields] = []

        # Whatever can raise or count is done here, in the order of the records.
        def finish(number: int) -> int:
            record, reading = block.values[number], readings[number]
            own: Sequence[Any] = texts[ends[number] : ends[number + 1]]
            if not (own and all(own)):
                own = self.render(record, reading)
            elif reading:
                self.reader.accept(reading)
            rows = len(own) // self.sides_in_row
            fields.extend([self.fields_of(record)] * rows)
            sides.extend(own)
            return rows

        counts = each_record(Records(list(range(len(readings))), block.origins), finish)
        origins = counts.origins.take(np.repeat(np.arange(len(counts.values)), counts.values))
        return self._limited(self._tokenized(sides), Records(fields, origins, block.epoch))

    def _drafted(self, records: list[Any]) -> tuple[list[Reading | None], list[Rendered | None], list[int]]:
        """Each record's reading, what stencils make of all their chats, and the offsets of each one's among those."""
        is_ours = inherits(self, _Encode, "render") or inherits(self, EncodeChats, "render")
        if isinstance(self.chats, JoinedEncoder) or not is_ours:
            return [None] * len(records), [], [0] * (len(records) + 1)
        readings, plain, ends = [], list[Plain](), [0]
        for reading, chats in map(self.draft, records):
            readings.append(reading)
            plain += chats
            ends.append(len(plain))
        return readings, self.chats.render_plain(plain), ends

    def draft(self, record: Any) -> Draft:
        try:
            reading = self.reader.read(record)
            return reading, list(map(as_plain, self.arranged(reading.chats))) if reading.is_usual else []
        except Exception:  # `render` raises it again, in its turn.
            return None, []

    def render(self, record: Any, reading: Reading | None) -> Sequence[Side]:
        """For a record that no stencil fits."""
        chats = self.reader.accept(reading or self.reader.read(record))
        return [self.chats.render(chat) for chat in self.arranged(chats)]

    def _tokenized(self, sides: Sequence[Side]) -> Examples:
        chats, texts = self.chats, [side for side in sides if isinstance(side, Rendered)]
        tokenized = chats.tokenize(texts)
        if isinstance(chats, ChatEncoder) and len(texts) == len(sides):
            return tokenized
        examples = iter(tokenized)
        if isinstance(chats, JoinedEncoder):
            examples = map(chats.ended, map(chats.started, examples), texts)
        return Examples.of([next(examples) if isinstance(side, Rendered) else side for side in sides])

    def _limited(self, examples: Examples, rows: Records) -> tuple[Examples, Records]:
        width, lengths = self.sides_in_row, np.diff(examples.offsets)
        is_sound = np.logical_and.reduce(surely_within(examples, self.limits).reshape(-1, width), 1)
        if width == 2:
            is_sound &= lengths[::2] != lengths[1::2]
        doubtful = np.flatnonzero(~is_sound).tolist()
        changes: dict[int, Example | None] = {row * width + n: None for row in doubtful for n in range(width)}

        def settle(row: int) -> None:
            numbers = range(row * width, (row + 1) * width)
            if sides := _kept([examples[number] for number in numbers], self.limits):
                changes.update(zip(numbers, sides, strict=True))
                is_sound[row] = True

        each_record(Records(doubtful, rows.origins.take(doubtful)), settle)
        fields = list(compress(rows.values, is_sound.tolist()))
        return examples.replaced(changes), Records(fields, rows.origins.take(np.flatnonzero(is_sound)), rows.epoch)


def _are_equal(sides: Sequence[Example]) -> bool:
    return sides[0].ids.tobytes() == sides[1].ids.tobytes()


def _kept(sides: Sequence[Example], limits: Limits) -> Sequence[Example]:
    sides = within_limits(sides, limits)
    if len(sides) == 2 and _are_equal(sides):
        count("dropped/equal_sides")
        return ()
    return sides


class EncodeChats(_Encode[Documents]):
    """Each chat, or with `split_turns` each of its user turns, becomes a document with a loss mask."""

    gives = Documents

    @checks_keywords
    def __init__(self, source: BaseNode[Records], *arguments: Any, split_turns: bool = False, **keywords: Any) -> None:
        super().__init__(source, *arguments, **keywords)
        self._split_turns, self._vocabulary = split_turns, Vocabulary(self.chats.encoder)
        if isinstance(self.chats, JoinedEncoder):
            refuse_without_template(split_turns=split_turns)

    @classmethod
    def declare(cls) -> Declaration:  # type: ignore[override]
        return Declaration(same_each_epoch=True)

    def fields_used(self, record: Any) -> Collection[str]:
        return record.keys() & {*READY_FIELDS, "id", "uuid"} if self._is_ready(record) else super().fields_used(record)

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        return [part for chat in chats for part in _exchanges(chat)] if self._split_turns else chats

    def draft(self, record: Any) -> Draft:
        if not self._split_turns and (chat := self.reader.plain(record)):
            return None, [chat]
        return (None, []) if _has_ids(record) else super().draft(record)

    def render(self, record: Any, reading: Reading | None) -> Sequence[Side]:
        if not self._is_ready(record):
            return super().render(record, reading)
        self.reader.unused.report(record, READY_FIELDS)
        return _ready_examples(record, self._vocabulary, self.train_on, self._split_turns)

    def _is_ready(self, record: Any) -> bool:
        """Ids without labels give way to a chat beside them, which knows what has loss."""
        return _has_ids(record) and (_has_labels(record) or not self.reader.fields_used(record))

    def apply(self, item: Records) -> Documents:
        examples, rows = self.encoded(item)
        return Documents(examples.ids, examples.offsets, rows.origins, item.epoch, examples.loss, rows.values)


def _exchanges(chat: Chat) -> list[Chat]:
    """For each user's turn after the prompt, the chat up to all that answers it, with what came before as prompt."""
    starts, roles = [0], set[str]()
    for number, message in enumerate(chat.messages):
        if message["role"] == "user" and {"user", "assistant"} <= roles:
            starts.append(number)
            roles.clear()
        roles.add(message["role"])
    exchanges = [(start, end) for start, end in pairwise([*starts, len(chat.messages)]) if end > chat.since]
    if (total := sum(end for _, end in exchanges)) > _MOST_SPLIT_MESSAGES:
        raise too_many(
            f"split_turns makes {total:,} messages of this chat, which is more than {_MOST_SPLIT_MESSAGES:,}"
        )
    return [
        chat._replace(messages=chat.messages[:end], since=max(start, chat.since), repeats_earlier=True)
        for start, end in exchanges
    ]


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


class EncodePairs(_Encode[RowBlock]):
    """Each pair becomes a row with "chosen", "chosen_loss", "rejected" and "rejected_loss"."""

    gives = RowBlock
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
        self.task = Task(pairs=True, own_fields=("consistency",) if consistency else ())
        super().__init__(source, *arguments, train_on=train_on, **keywords)
        self._consistency = consistency

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        parts_at = _where_they_part(*chats) if chats else None
        return chats if parts_at is None else [side._replace(parts_at=parts_at) for side in chats]

    def fields_of(self, record: Any) -> Fields:
        fields = super().fields_of(record)
        return fields | {"consistency": consistency_of(record)} if self._consistency else fields

    def apply(self, item: Records) -> RowBlock:
        examples, pairs = self.encoded(item)
        sides, rows = iter(examples), []
        for chosen, rejected, fields, origin in zip(sides, sides, pairs.values, pairs.origins.singly(), strict=True):
            fields |= {"chosen": chosen.ids, "chosen_loss": chosen.loss}
            fields |= {"rejected": rejected.ids, "rejected_loss": rejected.loss}
            rows.append(Row(fields, origin, len(chosen.ids) + len(rejected.ids), item.epoch))
        return RowBlock(rows, item.epoch)


def _has_ids(record: Any) -> bool:
    return isinstance(record, dict) and "input_ids" in record and not is_empty(record["input_ids"])


def _has_labels(record: dict[str, Any]) -> bool:
    return not all(is_empty(record.get(name)) for name in ("labels", *LOSS_MASKS))


def _ready_examples(record: dict[str, Any], vocabulary: Vocabulary, train_on: str, split_turns: bool) -> list[Example]:
    documents = ready_documents(record)
    is_labelled = documents[0].loss is not None
    if not is_labelled and train_on != "all":
        problem = "the record has ready ids, and nothing that tells its prompt from its answer"
        raise RecordError(problem, _NO_LABELS, kind="ids_without_labels", field="input_ids")
    if split_turns or (is_labelled and train_on != "assistant"):
        option = "split_turns" if split_turns else f'train_on="{train_on}"'
        problem = f"{option} does not apply to ready ids, whose labels or masks say what has loss"
        raise RecordError(problem, "Leave it out for these records.", kind="option_not_for_ids", field="input_ids")
    return [
        Example(
            vocabulary.check(ids, "input_ids").astype(np.int32), np.ones(len(ids), np.bool_) if loss is None else loss
        )
        for ids, loss in documents
    ]
