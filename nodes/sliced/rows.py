"""From chats or texts to rows with slice positions, as in SemiNAT."""

from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.records.each import each_record
from tokenloom.nodes.tokens.documents import unjoin
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.items import Records, Row, RowBlock, offsets_of
from tokenloom.schemas.options.sliced import SlicedOptions
from tokenloom.schemas.records.document import text_record
from tokenloom.schemas.records.sliced import SlicedChat

NO_SLICE = -1
Columns = dict[str, NDArray[Any]]


class SlicedRows(Map[Records, RowBlock]):
    """A subclass gives each record's columns at full length. This class drops, cuts and counts."""

    takes, gives = Records, RowBlock

    def __init__(self, source: BaseNode[Records], encoder: Encoder, options: SlicedOptions) -> None:
        super().__init__(source)
        self._encoder, self._options = encoder, options
        self._assistant_only = options.variant in ("multi_round", "mask_input")
        self._last_position = options.seq_len - 2 if self._assistant_only else options.seq_len

    def check(self, record: Any) -> Any:
        """What `columns` needs of a record. Raises a RecordError for a bad one."""
        raise NotImplementedError

    def columns(self, records: list[Any]) -> list[Columns]:
        raise NotImplementedError

    def apply(self, item: Records) -> RowBlock:
        checked = each_record(item, lambda record: (self.check(record), record.get("id")))
        whole = self.columns([record for record, _ in checked.values])
        rows = []
        for columns, (_, name), place in zip(whole, checked.values, checked.origins, strict=True):
            if reason := self._reason_to_drop(columns):
                count(f"dropped/{reason}")
            else:
                cut = self._cut(columns)
                rows.append(Row({**cut, "id": name}, [place], len(cut["input_ids"]), item.epoch))
        return RowBlock(rows, item.epoch)

    def _reason_to_drop(self, columns: Columns) -> str | None:
        if len(columns["input_ids"]) < self._options.min_length:
            return "too_short"
        if self._assistant_only and (columns["labels"][: self._options.seq_len] == IGNORE_INDEX).all():
            return "no_target"
        return None

    def _cut(self, columns: Columns) -> Columns:
        cut = {name: column[: self._options.seq_len] for name, column in columns.items()}
        inside = cut["slice_pos"] <= self._last_position
        cut["slice_pos"] = np.where(inside, cut["slice_pos"], NO_SLICE)
        count("suspect/slice_past_end", bool(columns["slice_pos"].max(initial=0) > len(columns["input_ids"])))
        count("cut/tokens", len(columns["input_ids"]) - len(cut["input_ids"]))
        count("cut/slices", len(columns["slice_pos"]) - int(np.count_nonzero(inside)))
        return cut


class SliceChats(SlicedRows):
    """Tokenizes each message alone, and passes on the positions that the records hold."""

    _schema = RecordSchema(SlicedChat)

    def check(self, record: Any) -> Any:
        return self._schema.one(record)["messages"]

    def columns(self, records: list[Any]) -> list[Columns]:
        messages = list(chain.from_iterable(records))
        ids, offsets = self._encoder.encode([message["content"] for message in messages])
        trained = np.array([not self._assistant_only or message["role"] == "assistant" for message in messages], bool)
        labels = np.where(trained.repeat(np.diff(offsets)), ids, IGNORE_INDEX)
        slices = [len(message["split_pos"]) for message in messages]
        positions = np.fromiter(chain.from_iterable(message["split_pos"] for message in messages), np.int64)
        slice_labels = np.where(trained, 1, NO_SLICE).repeat(slices)

        chat_starts = offsets_of(list(map(len, records)))
        token_edges, slice_edges = offsets[chat_starts].tolist(), offsets_of(slices)[chat_starts].tolist()
        return [
            {
                "input_ids": ids[a:b],
                "labels": labels[a:b],
                "slice_pos": positions[i:j],
                "slice_labels": slice_labels[i:j],
            }
            for (a, b), (i, j) in zip(pairwise(token_edges), pairwise(slice_edges), strict=True)
        ]


class SliceTexts(SlicedRows):
    """Puts a position after the first token, after every `slice_len` more, and at the end."""

    def __init__(self, source: BaseNode[Records], encoder: Encoder, options: SlicedOptions) -> None:
        super().__init__(source, encoder, options)
        self._schema = RecordSchema(text_record(options.text_field), {options.text_field: "text_field"})

    def check(self, record: Any) -> Any:
        return self._schema.one(record)["text"]

    def columns(self, records: list[Any]) -> list[Columns]:
        first_label, step = self._options.first_label, self._options.slice_len
        return [
            {
                "input_ids": ids,
                "labels": ids if first_label is None else np.append(first_label, ids),
                "slice_pos": np.append(np.arange(1, len(ids), step), len(ids)),
            }
            for ids in unjoin(*self._encoder.encode(records))
        ]
