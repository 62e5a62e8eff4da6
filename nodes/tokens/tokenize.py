"""From records of text or ready ids to documents."""

from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.arrays import joined
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.records.each import each_record
from tokenloom.nodes.tokens.documents import IdArray, documents_of, unjoin
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import check_ids, in_range
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.records.document import IdsRecord, text_record

Frame = tuple[list[int], list[int]]
"""The ids that go before a document, and those that go after it."""


class Tokenize(Map[Records, Documents]):
    """A record gives its `text_field` if it has one, else its "input_ids". Each kind has its own frame."""

    takes, gives = Records, Documents

    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder | None,
        text_field: str = "text",
        *,
        text_frame: Frame | None = None,
        ids_frame: Frame = ([], []),
        min_length: int = 0,
    ) -> None:
        super().__init__(source)
        self._encoder, self._min_length = encoder, min_length
        self._vocab_size = encoder.vocab_size if encoder else None
        self._text_field = text_field.partition(".")[0]
        self._text = RecordSchema(text_record(text_field), {text_field: "text_field"})
        self._ids = RecordSchema(IdsRecord)
        frames = text_frame or document_frame(encoder, add_eos=encoder is not None), ids_frame
        self._text_frame, self._ids_frame = ([np.array(ids, np.int32) for ids in frame] for frame in frames)

    def apply(self, item: Records) -> Documents:
        records = each_record(item, self._content)
        if not in_range(joined([ids for ids in records.values if not isinstance(ids, str)]), self._vocab_size):
            records = each_record(records, self._in_vocabulary)
        texts = [content for content in records.values if isinstance(content, str)]
        encoded = iter(unjoin(*self._encoder.encode(texts)) if self._encoder and texts else ())
        (text_start, text_end), (ids_start, ids_end) = self._text_frame, self._ids_frame
        parts = [
            (text_start, next(encoded), text_end) if isinstance(content, str) else (ids_start, content, ids_end)
            for content in records.values
        ]
        return documents_of(parts, records.origins, item.epoch, min_length=self._min_length)

    def _in_vocabulary(self, content: str | IdArray) -> str | IdArray:
        return content if isinstance(content, str) else check_ids(content, self._vocab_size)

    def _content(self, record: Any) -> str | IdArray:
        encoder = self._encoder
        has_ids = isinstance(record, dict) and "input_ids" in record
        if has_ids and (encoder is None or record.get(self._text_field) is None):
            ids: IdArray = self._ids.one(record)["input_ids"]
            return ids
        text: str = self._text.one(record)["text"]
        if encoder is None:
            raise OptionError("The data holds text, so it needs a tokenizer. Pass a hub name or a folder.")
        return text


def document_frame(encoder: Encoder | None, add_bos: bool | None = None, add_eos: bool = True) -> Frame:
    """BOS, by default if the tokenizer adds one itself, and EOS."""
    if encoder is None:
        if add_bos or add_eos:
            raise OptionError("add_bos and add_eos need a tokenizer, to know those ids.")
        return [], []
    if add_bos is None:
        add_bos = encoder.bos_id in encoder.prefix
    return (
        [encoder.need("bos", ", or add_bos=False")] if add_bos else [],
        [encoder.need("eos", ", or add_eos=False")] if add_eos else [],
    )
