"""From a block of records to tokenized chats: what the nodes of all kinds of them share."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Out
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.chat.base import ChatNode, surely_within, within_limits
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.reader import Reading
from tokenloom.nodes.steps.chat.record_fields import id_of
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples, Rendered
from tokenloom.nodes.steps.chat.stencil import Plain, as_plain
from tokenloom.nodes.steps.media.files import reading_from
from tokenloom.nodes.steps.media.in_chats import Cut, ItemsInChats
from tokenloom.nodes.steps.media.processor import Processor
from tokenloom.nodes.steps.media.root import Roots
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.records.chat import Chat

RowFields = dict[str, Any]
Side = Rendered | Example
Draft = tuple[Reading | None, list[Plain], Sequence[RowFields]]
"""What is known of a record before its turn: its chats if all are plain, and how it reads or else its rows' notes."""


class Encode(ChatNode[Out]):
    sides_in_row = 1
    """They are kept or dropped together."""

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        *arguments: Any,
        with_records: bool = False,
        processor: Processor | None = None,
        sources: Mapping[str, Source[Any]] | None = None,
        media_root: Any = None,
        **keywords: Any,
    ) -> None:
        self.markers = processor.markers if processor else {}
        super().__init__(source, *arguments, **keywords)
        self._with_records, self._roots = with_records, Roots(sources, media_root) if processor and sources else None
        self._items = processor and ItemsInChats(processor, self.chats.encoder, self.limits.overlong)
        is_ours = type(self).render.__module__.startswith("tokenloom.")
        self._has_stencils = is_ours and isinstance(self.chats, ChatEncoder) and not processor

    @classmethod
    def declare(cls, processor: Processor | None) -> Declaration:  # type: ignore[override]
        return Declaration(fingerprint={"processor": processor.fingerprint} if processor else {})

    def arranged(self, chats: list[Chat]) -> list[Chat]:
        """From a record's chats, those to render: row after row."""
        return chats

    def fields_of(self, record: Any) -> RowFields:
        return {"id": id_of(record), "record": record} if self._with_records else {"id": id_of(record)}

    def notes_of(self, reading: Reading) -> Sequence[RowFields]:
        """The further fields of each of its rows, for a task whose reading has notes."""
        return reading.normal.notes

    def encoded(self, block: Records) -> tuple[Examples, Records]:
        """The examples of the rows that are kept, and each row's other fields."""
        readings, all_notes, texts, ends = self._drafted(block.values)
        sides: list[Side] = []
        fields: list[RowFields] = []

        # Whatever can raise or count is done here, in the order of the records.
        def finish(number: int) -> int:
            record, reading = block.values[number], readings[number]
            own: Sequence[Any] = texts[ends[number] : ends[number + 1]]
            if not (own and all(own)):
                with reading_from(self._roots.of(block.origins[number][0])) if self._roots else nullcontext():
                    own = self.render(record, reading)
            elif reading:
                self.reader.accept(reading)
            rows, shared = len(own) // self.sides_in_row, self.fields_of(record)
            notes = rows and (self.notes_of(reading) if reading else all_notes[number])
            fields.extend(map(shared.__or__, notes) if notes else [shared] * rows)
            sides.extend(own)
            return rows

        counts = each_record(Records(list(range(len(readings))), block.origins), finish)
        origins = counts.origins.take(np.repeat(np.arange(len(counts.values)), counts.values))
        examples, cuts = self._tokenized(sides), None
        if self._items:
            examples, cuts = self._items.placed(examples, sides, fields, self.limits.seq_len)
        return self._limited(examples, Records(fields, origins, block.epoch), cuts)

    def _drafted(self, records: list[Any]) -> tuple[list[Reading | None], list[Any], list[Rendered | None], list[int]]:
        """The records' readings and notes, what stencils make of their chats, and each one's offset among those."""
        readings, all_notes, plain, ends = [], [], list[Plain](), [0]
        for reading, chats, notes in map(self.draft, records):
            readings.append(reading)
            all_notes.append(notes)
            plain += chats
            ends.append(len(plain))
        texts = self.chats.render_plain(plain) if self._has_stencils else []  # type: ignore[union-attr]
        return readings, all_notes, texts, ends

    def draft(self, record: Any) -> Draft:
        reading = None
        try:
            reading = self.reader.read(record)
            if reading.is_usual and self._has_stencils:
                plain = list(map(as_plain, self.arranged(reading.normal.chats)))
                # A block's readings would keep the garbage collector busy.
                return (None, plain, self.notes_of(reading)) if self.reader.is_clear(reading) else (reading, plain, ())
        except Exception:  # It is raised again in the record's turn.
            pass
        return reading, [], ()

    def render(self, record: Any, reading: Reading | None) -> Sequence[Side]:
        """For a record that no stencil fits."""
        chats = self.arranged(self.reader.accept(reading or self.reader.read(record)))
        if self._items:
            return self._items.expanded(chats, self.sides_in_row, self.chats.render)
        return list(map(self.chats.render, chats))

    def _tokenized(self, sides: Sequence[Side]) -> Examples:
        chats, texts = self.chats, [side for side in sides if isinstance(side, Rendered)]
        tokenized = chats.tokenize(texts)
        if isinstance(chats, ChatEncoder) and len(texts) == len(sides):
            return tokenized
        examples = iter(tokenized)
        if isinstance(chats, JoinedEncoder):
            examples = map(chats.ended, map(chats.started, examples), texts)
        return Examples.of([next(examples) if isinstance(side, Rendered) else side for side in sides])

    def is_sound(self, examples: Examples) -> NDArray[np.bool_]:
        """For each row, whether `settled` would surely leave it as it is."""
        return surely_within(examples, self.limits)

    def settled(self, sides: Sequence[Example], cut_at: int | None) -> Sequence[Example]:
        """A row's examples as they are kept, or none with a counted reason."""
        return within_limits(sides, self.limits, cut_at)

    def _limited(self, examples: Examples, rows: Records, cuts: Sequence[Cut] | None) -> tuple[Examples, Records]:
        width, is_sound = self.sides_in_row, self.is_sound(examples)
        doubtful = np.flatnonzero(~is_sound).tolist()
        changes: dict[int, Example | None] = {row * width + n: None for row in doubtful for n in range(width)}

        def settle(row: int) -> None:
            numbers = range(row * width, (row + 1) * width)
            cut_at, lost = cuts[row] if cuts else (None, 0)
            if sides := self.settled([examples[number] for number in numbers], cut_at):
                count("cut/items", lost)
                changes.update(zip(numbers, sides, strict=True))
                is_sound[row] = True

        each_record(Records(doubtful, rows.origins.take(doubtful)), settle)
        return examples.replaced(changes), rows_where(is_sound, rows)


def rows_where(is_kept: NDArray[np.bool_], rows: Records) -> Records:
    fields = list(compress(rows.values, is_kept.tolist()))
    return Records(fields, rows.origins.take(np.flatnonzero(is_kept)), rows.epoch)


def as_documents(examples: Examples, rows: Records) -> Documents:
    return Documents(examples.ids, examples.offsets, rows.origins, rows.epoch, examples.loss, rows.values)
