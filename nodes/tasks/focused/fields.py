"""From records to documents, by a list of fields."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from pydantic import NonNegativeInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import FirstRecords, Map
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.steps.tokens.documents import IdArray, document_frame, documents_of
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_ids import check_ids
from tokenloom.schemas.errors import OptionError, RecordError
from tokenloom.schemas.items import Documents, Records, unjoin
from tokenloom.schemas.reading import Reading
from tokenloom.schemas.records.document import text_record
from tokenloom.schemas.records.field_list import SOURCE_FIELD, Part, field_list_record, names_in, parts_of
from tokenloom.schemas.records.fields import top_level


class _Draft(NamedTuple):
    contents: list[str | IdArray]
    losses: list[bool]
    source: str


class TokenizeFields(Map[Records, Documents]):
    """Tokenizes each field alone. Its keywords mean what the options of graphs.focused do.

    A document's extras hold its "source": `mix_name`, else the record's own.
    """

    takes, gives = Records, Documents

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder,
        fields: str = "text",
        *,
        fields_from_example: str | None = None,
        subfield_separator: str = " ",
        prepend_text: str = "",
        add_bos: bool = True,
        add_eos: bool = True,
        min_length: NonNegativeInt = 0,
        mix_name: str | None = None,
    ) -> None:
        super().__init__(source)
        self._encoder, self._fields, self._key, self._mix_name = encoder, fields, fields_from_example, mix_name
        self._separator, self._prepended, self._min_length = subfield_separator, prepend_text, min_length
        self._start, self._end = (np.array(ids, np.int32) for ids in document_frame(encoder, add_bos, add_eos))
        if fields_from_example:
            self._own_list = RecordSchema(
                text_record(fields_from_example), {fields_from_example: "fields_from_example"}
            )

    @classmethod
    def declare(cls, encoder: Encoder, fields: str, fields_from_example: str | None, prepend_text: str) -> Declaration:
        needed = None if fields_from_example else _fields_in(fields, bool(prepend_text), encoder)
        reading = Reading(fields=needed, optional=(SOURCE_FIELD,))
        return Declaration(reading=reading, same_each_epoch=True)

    def apply(self, item: Records) -> Documents:
        records = each_record(item, self._draft)
        drafts: list[_Draft] = records.values
        texts = [content for draft in drafts for content in draft.contents if isinstance(content, str)]
        encoded = iter(unjoin(*self._encoder.encode_plain(texts)))
        parts = [[next(encoded) if isinstance(part, str) else part for part in draft.contents] for draft in drafts]
        if self._encoder.special_tokens == "parse":
            parts = list(map(_framed_once, parts, drafts))
        losses = [
            [np.full(len(part), loss) for part, loss in zip(document, draft.losses, strict=True)]
            for document, draft in zip(parts, drafts, strict=True)
        ]
        extras = [{"source": draft.source} for draft in drafts]
        return documents_of(
            parts, records.origins, item.epoch, min_length=self._min_length, losses=losses, extras=extras
        )

    def fields_used(self, record: Any) -> Collection[str]:
        parts = self._parts_of(record)
        others = [self._key] if self._key else []
        others += [SOURCE_FIELD] if self._mix_name is None else []
        return top_level(*names_in(parts, "text"), *names_in(parts, "ids"), *others)

    def check_first(self, first: FirstRecords) -> None:
        self._encoder.check_first(first, self._text_of)

    def _text_of(self, record: Any) -> str:
        return " ".join(content for content in self._draft(record).contents if isinstance(content, str))

    def _draft(self, record: Any) -> _Draft:
        parts = self._parts_of(record)
        values = _schema_of(parts, None if self._key else "fields").one(record)
        contents = [self._content(part, values) for part in parts]
        if isinstance(contents[0], str):
            contents[0] = self._prepended + contents[0]
        source = record.get(SOURCE_FIELD) if self._mix_name is None else self._mix_name
        losses = [False, *(part.loss for part in parts), True]
        return _Draft([self._start, *contents, self._end], losses, "other" if source is None else str(source))

    def _parts_of(self, record: Any) -> tuple[Part, ...]:
        key = self._key
        fields = self._own_list.one(record)["text"] if key else self._fields
        try:
            return parts_of(fields, bool(self._prepended))
        except ValueError as error:
            raise RecordError(f'in "{key}", {error}', "Mend that list.", kind="bad_field_list", field=key) from None

    def _content(self, part: Part, values: dict[str, Any]) -> str | IdArray:
        if part.kind == "text":
            return self._separator.join([values[name] for name in part.names])
        (name,) = part.names
        if part.kind == "ids":
            return check_ids(values[name], self._encoder.vocab_size, name)
        return np.array([self._encoder.need(name)])


def _fields_in(fields: str, has_prefix: bool, encoder: Encoder) -> tuple[str, ...]:
    try:
        parts = parts_of(fields, has_prefix)
    except ValueError as error:
        raise OptionError(f"fields={fields!r}: {error}.") from None
    for role in names_in(parts, "token"):
        encoder.need(role)
    return top_level(*names_in(parts, "text"), *names_in(parts, "ids"), SOURCE_FIELD)


def _framed_once(parts: list[IdArray], draft: _Draft) -> list[IdArray]:
    """A text that spells its own BOS or EOS gets no second one."""
    start, *inner, end = parts
    if isinstance(draft.contents[1], str) and np.array_equal(inner[0][:1], start):
        inner[0] = inner[0][1:]
    if isinstance(draft.contents[-2], str) and np.array_equal(inner[-1][-1:], end):
        inner[-1] = inner[-1][:-1]
    return [start, *inner, end]


@lru_cache(1024)
def _schema_of(parts: tuple[Part, ...], named_by: str | None) -> RecordSchema:
    # Only where the option is a single name can a message guess its whole value.
    names = names_in(parts, "text")
    return RecordSchema(field_list_record(parts), {names[0]: named_by} if named_by and len(names) == 1 else None)
