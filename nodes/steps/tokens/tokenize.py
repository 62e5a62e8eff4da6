"""From records of text or ready ids to documents."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from numbers import Number
from operator import contains, is_not, itemgetter
from types import GenericAlias
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import FirstRecords, Map
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.steps.tokens.documents import IdArray, document_frame, frame_of_text, framed, long_enough
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.fast_engine import Encoded
from tokenloom.nodes.steps.tokens.ready_ids import check_ids, in_range
from tokenloom.nodes.steps.tokens.ready_records import LOSS_MASKS, READY_FIELDS, Ready, ready_documents
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.errors import OptionError, RecordError
from tokenloom.schemas.form import Form
from tokenloom.schemas.items import Documents, Packed, Records, offsets_of, unjoin
from tokenloom.schemas.reading import Boundaries, Reading
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.fields import top_level

_Content = str | list[Ready]
"""A record's text, or the documents in its ids."""


class Tokenize(Map[Records, Documents]):
    """A record gives its `text_field` if it has one, else its "input_ids". Documents below `min_length` are dropped.

    Ready ids lose the padding that "attention_mask" marks, and have loss where their "labels" and masks say. Those
    that a packer has joined become their documents again.

    Text is framed as `frame` says: by EOS, and BOS if the tokenizer adds one itself ("eos"); by EOS and any BOS that it
    has ("bos_eos"); or by just what it adds itself ("tokenizer"). Ready ids get nothing. `add_bos` and `add_eos` decide
    for both kinds. `eos_id` replaces the tokenizer's. A flat token file without a delimiter is read in records of
    `seq_len`.
    """

    takes, gives = Records, Documents

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder | None = None,
        text_field: str = "text",
        *,
        frame: Literal["eos", "bos_eos", "tokenizer"] = "eos",
        add_bos: bool | None = None,
        add_eos: bool | None = None,
        eos_id: NonNegativeInt | None = None,
        min_length: int = 0,
        seq_len: PositiveInt | None = None,
    ) -> None:
        super().__init__(source)
        self._encoder = encoder
        self.costly &= encoder is not None
        self._min_length = min_length
        self._vocab_size = encoder.vocab_size if encoder else None
        self._text_field = text_field.partition(".")[0]
        self._text = RecordSchema(text_record(text_field), {text_field: "text_field"})
        self._texts = _reader_of_texts(text_field)
        self._ids = RecordSchema(IdsRecord)
        self._text_frame = frame_of_text(encoder, frame, add_bos, add_eos, eos_id) if encoder else ([], [])
        self._ids_frame = document_frame(encoder, bool(add_bos), bool(add_eos), eos_id)

    @classmethod
    def declare(
        cls,
        encoder: Encoder | None,
        text_field: str,
        add_bos: bool | None,
        add_eos: bool | None,
        eos_id: NonNegativeInt | None,
        seq_len: PositiveInt | None,
    ) -> Declaration:
        ending = encoder.eos_id if encoder and eos_id is None else eos_id
        main, masks = top_level(text_field, "input_ids"), READY_FIELDS[1:]
        fields, boundaries = top_level(text_field, "input_ids", *masks), _boundaries(encoder, bool(add_bos or add_eos))
        reading = Reading(fields=fields, optional=masks, eos_id=ending, boundaries=boundaries, span=seq_len, main=main)
        return Declaration(reading=reading, form=Form(eos_id=eos_id), same_each_epoch=True)

    def apply(self, item: Records) -> Documents:
        origins = item.origins
        if ready := self._packed_ids(item.values):
            block, frame = Documents(*ready, origins, item.epoch), self._ids_frame
        elif texts := self._contents(item):
            block, frame = Documents(*self._encode(texts), origins, item.epoch), self._text_frame
        else:
            return self._documents(each_record(item, self._content))
        return long_enough(framed(block, [(frame, np.ones(len(origins), np.bool_))]), self._min_length)

    def _packed_ids(self, records: Sequence[Any]) -> Encoded | None:
        """Those of a token file, unless a record must be looked at alone."""
        if not (isinstance(records, Packed) and records.dtype and records.is_unseen):
            return None
        ids, offsets = records.arrays()
        return (ids.astype(np.int32), offsets) if in_range(ids, self._vocab_size) else None

    def _contents(self, item: Records) -> list[str] | None:
        """Each record's text. None if one has ids or is bad, and so must be looked at alone."""
        with suppress(TypeError, ValidationError):
            if self._encoder and not any(map(contains, item.values, repeat("input_ids"))):
                return self._texts(item.values)
        return None

    def _documents(self, records: Records) -> Documents:
        documents = _one_for_each_document(records)
        if (block := self._of_any(documents)) is None:
            return self._documents(each_record(records, self._in_vocabulary))
        is_text = _are_texts(documents)
        frames = [(self._text_frame, is_text), (self._ids_frame, ~is_text)]
        return long_enough(framed(block, frames), self._min_length)

    def _of_any(self, records: Records) -> Documents | None:
        """None if an id is outside the vocabulary."""
        encoded = self._encode(texts := [one for one in records.values if isinstance(one, str)])
        if len(texts) == len(records.values):
            return Documents(*encoded, records.origins, records.epoch)
        of_texts = iter(unjoin(*encoded))
        parts, flags = zip(
            *[(next(of_texts), None) if isinstance(one, str) else one for one in records.values], strict=True
        )
        if not in_range(ids := joined(parts), self._vocab_size):
            return None
        block = Documents(ids.astype(np.int32), offsets_of(list(map(len, parts))), records.origins, records.epoch)
        if any(map(is_not, flags, repeat(None))):
            pairs = zip(parts, flags, strict=True)
            block.loss = joined([np.ones(len(part), np.bool_) if loss is None else loss for part, loss in pairs])
        return block

    def _encode(self, texts: list[str]) -> Encoded:
        if self._encoder and texts:
            return self._encoder.encode_plain(texts)
        return np.empty(0, np.int32), offsets_of([])

    def _in_vocabulary(self, content: _Content) -> _Content:
        for document in () if isinstance(content, str) else content:
            check_ids(document.ids, self._vocab_size)
        return content

    def fields_used(self, record: Any) -> Collection[str]:
        if not self._is_ready(record):
            return (self._text_field,)
        masks = [name for name in READY_FIELDS[1:] if name != "labels" or _labels_of(record) is not None]
        return ("input_ids", *masks)

    def check_first(self, first: FirstRecords) -> None:
        if self._encoder:
            self._encoder.check_first(first, self._text_of)

    def _text_of(self, record: Any) -> str:
        return "" if self._is_ready(record) else str(self._text.one(record)["text"])

    def _is_ready(self, record: Any) -> bool:
        if not (isinstance(record, dict) and "input_ids" in record):
            return False
        if self._encoder is None or record.get(self._text_field) is None:
            return True
        # Text beside the ids would lose their labels and boundaries, unless it is a field that the user chose.
        return self._text_field == "text" and (_has_loss_flags(record) or self._is_packed(record))

    def _is_packed(self, record: dict[str, Any]) -> bool:
        with suppress(RecordError):  # The text serves where the ids don't.
            return not record.keys().isdisjoint(READY_FIELDS[1:]) and len(self._ready(record)) > 1
        return False

    def _content(self, record: Any) -> _Content:
        if self._is_ready(record):
            return self._ready(record)
        text: str = self._text.one(record)["text"]
        if self._encoder is None:
            raise OptionError("The data holds text, so it needs a tokenizer. Pass a hub name or a folder.")
        return text

    def _ready(self, record: dict[str, Any]) -> list[Ready]:
        ids: IdArray = self._ids.one(record)["input_ids"]
        if len(record) == 1:
            return [Ready(ids, None)]
        documents = ready_documents(record | {"input_ids": ids, "labels": _labels_of(record)})
        return [Ready(ids, None if loss is None or loss.all() else loss) for ids, loss in documents]


def _boundaries(encoder: Encoder | None, are_added: bool) -> Boundaries:
    if encoder is None:
        return Boundaries(are_added=are_added)
    # GPT-2's and Qwen's <|endoftext|> has several roles, so one that pads or stands for unknown text may end documents.
    unknown = {number for number, spelling in encoder.special.items() if "unk" in spelling.lower()}
    within_texts = {encoder.bos_id, *unknown} - {encoder.pad_id}
    return Boundaries(encoder.bos_id, tuple(encoder.special.keys() - within_texts), are_added)


def _are_texts(records: Records) -> NDArray[np.bool_]:
    return np.fromiter(map(isinstance, records.values, repeat(str)), np.bool_, len(records.values))


def _one_for_each_document(records: Records) -> Records:
    lists = [[one] if isinstance(one, str) else one for one in records.values]
    documents, origins = list(chain.from_iterable(lists)), records.origins
    if len(documents) > len(origins):
        origins = origins.take(np.repeat(np.arange(len(lists)), list(map(len, lists))))
    return Records(documents, origins, records.epoch)


@cache
def _reader_of_texts(text_field: str) -> Callable[[Sequence[Any]], list[str]]:
    schema: Any = GenericAlias(list, text_record(text_field))
    validate = TypeAdapter(schema).validator.validate_python

    def texts_of(records: Sequence[Any]) -> list[str]:
        texts: list[Any] = list(map(dict.get, records, repeat(text_field)))
        # Pydantic would copy each record, and has nothing to add to such texts.
        return texts if set(map(type, texts)) == {str} else list(map(itemgetter("text"), validate(records)))

    return texts_of


def _labels_of(record: dict[str, Any]) -> Any:
    """A single number is the class of the whole text, which says nothing of its tokens."""
    return None if isinstance(labels := record.get("labels"), Number) else labels


def _has_loss_flags(record: dict[str, Any]) -> bool:
    return any(flags is not None for flags in (_labels_of(record), *map(record.get, LOSS_MASKS)))
