"""From records to documents, by a list of fields."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.records.each import each_record
from tokenloom.nodes.tokens.documents import IdArray, documents_of, unjoin
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import check_ids
from tokenloom.nodes.tokens.tokenize import document_frame
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.options.focused import FocusedOptions
from tokenloom.schemas.records.document import text_record
from tokenloom.schemas.records.field_list import SOURCE_FIELD, Part, field_list_record, names_in, parts_of
from tokenloom.schemas.records.fields import top_level


class _Draft(NamedTuple):
    contents: list[str | IdArray]
    losses: list[bool]
    source: str


class TokenizeFields(Map[Records, Documents]):
    """Tokenizes each field alone. A document's extras hold its "source": `mix_name`, else the record's own."""

    takes, gives = Records, Documents

    def __init__(
        self, source: BaseNode[Records], encoder: Encoder, options: FocusedOptions, mix_name: str | None = None
    ) -> None:
        super().__init__(source)
        self._encoder, self._options, self._mix_name = encoder, options, mix_name
        frame = document_frame(encoder, options.add_bos, options.add_eos)
        self._start, self._end = (np.array(ids, np.int32) for ids in frame)
        if key := options.fields_from_example:
            self._own_list = RecordSchema(text_record(key), {key: "fields_from_example"})
        else:
            for role in names_in(parts_of(options.fields), "token"):
                encoder.need(role)

    def apply(self, item: Records) -> Documents:
        records = each_record(item, self._draft)
        drafts: list[_Draft] = records.values
        texts = [content for draft in drafts for content in draft.contents if isinstance(content, str)]
        encoded = iter(unjoin(*self._encoder.encode(texts)))
        parts = [[next(encoded) if isinstance(part, str) else part for part in draft.contents] for draft in drafts]
        losses = [
            [np.full(len(part), loss) for part, loss in zip(document, draft.losses, strict=True)]
            for document, draft in zip(parts, drafts, strict=True)
        ]
        extras = [{"source": draft.source} for draft in drafts]
        return documents_of(
            parts, records.origins, item.epoch, min_length=self._options.min_length, losses=losses, extras=extras
        )

    def _draft(self, record: Any) -> _Draft:
        options = self._options
        parts = self._parts_of(record)
        values = _schema_of(parts, None if options.fields_from_example else "fields").one(record)
        contents = [self._content(part, values) for part in parts]
        if isinstance(contents[0], str):
            contents[0] = options.prepend_text + contents[0]
        source = record.get(SOURCE_FIELD) if self._mix_name is None else self._mix_name
        losses = [False, *(part.loss for part in parts), True]
        return _Draft([self._start, *contents, self._end], losses, "other" if source is None else str(source))

    def _parts_of(self, record: Any) -> tuple[Part, ...]:
        key = self._options.fields_from_example
        fields = self._own_list.one(record)["text"] if key else self._options.fields
        try:
            return parts_of(fields, bool(self._options.prepend_text))
        except ValueError as error:
            raise RecordError(f'in "{key}", {error}', "Mend that list.", kind="bad_field_list", field=key) from None

    def _content(self, part: Part, values: dict[str, Any]) -> str | IdArray:
        if part.kind == "text":
            return self._options.subfield_separator.join([values[name] for name in part.names])
        (name,) = part.names
        if part.kind == "ids":
            return check_ids(values[name], self._encoder.vocab_size, name)
        return np.array([self._encoder.need(name)])


@lru_cache(1024)
def _schema_of(parts: tuple[Part, ...], named_by: str | None) -> RecordSchema:
    # Only where the option is a single name can a message guess its whole value.
    names = names_in(parts, "text")
    return RecordSchema(field_list_record(parts), {names[0]: named_by} if named_by and len(names) == 1 else None)


def fields_read(options: FocusedOptions) -> tuple[str, ...] | None:
    """The top-level fields that TokenizeFields may look at, or None for all."""
    if options.fields_from_example:
        return None
    parts = parts_of(options.fields)
    return top_level(*names_in(parts, "text"), *names_in(parts, "ids"), SOURCE_FIELD)
