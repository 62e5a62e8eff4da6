"""Rows that say where their slices end, for semi-autoregressive training as in SemiNAT."""

from collections.abc import Collection
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import FirstRecords, Map
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.records.unused import UnusedFields, is_empty
from tokenloom.nodes.steps.batch.collate import Collate, padded
from tokenloom.nodes.steps.chat.cells import decoded
from tokenloom.nodes.steps.chat.marks import refuse_other_marks, take_flag
from tokenloom.nodes.steps.chat.roles import CALL, Roles, unknown_role
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.items import Records, offsets_of, unjoin
from tokenloom.schemas.options.sliced import Variant
from tokenloom.schemas.reading import Reading
from tokenloom.schemas.records.chat import SlicedChat
from tokenloom.schemas.records.document import text_record
from tokenloom.schemas.records.fields import top_level
from tokenloom.schemas.rows import Row, RowBlock, Rows, Step

NO_SLICE = -1
_CHAT_FIELDS, _KEYS = ("messages", "id"), ("role", "content", "split_pos")
Columns = dict[str, NDArray[Any]]


class SlicedRows(Map[Records, RowBlock]):
    """A subclass gives each record's columns at full length. This class drops, cuts and counts."""

    takes, gives = Records, RowBlock

    def __init__(
        self, source: BaseNode[Records], encoder: Encoder, seq_len: int, min_length: int, assistant_only: bool
    ) -> None:
        super().__init__(source)
        self._encoder, self._seq_len, self._min_length = encoder, seq_len, min_length
        self._assistant_only, self._last_position = assistant_only, seq_len - 2 if assistant_only else seq_len

    def check(self, record: Any) -> Any:
        """What `columns` needs of a record. Raises a RecordError for a bad one."""
        raise NotImplementedError

    def columns(self, records: list[Any]) -> list[Columns]:
        raise NotImplementedError

    def apply(self, item: Records) -> RowBlock:
        checked = each_record(item, lambda record: (self.check(record), record.get("id")))
        whole = self.columns([record for record, _ in checked.values])
        rows = []
        for columns, (_, name), origin in zip(whole, checked.values, checked.origins.singly(), strict=True):
            if reason := self._reason_to_drop(columns):
                count(f"dropped/{reason}")
            else:
                cut = self._cut(columns)
                rows.append(Row({**cut, "id": name}, origin, len(cut["input_ids"]), item.epoch))
        return RowBlock(rows, item.epoch)

    def _reason_to_drop(self, columns: Columns) -> str | None:
        if len(columns["input_ids"]) < self._min_length:
            return "too_short"
        if self._assistant_only and (columns["labels"][: self._seq_len] == IGNORE_INDEX).all():
            return "no_target"
        return None

    def _cut(self, columns: Columns) -> Columns:
        cut = {name: column[: self._seq_len] for name, column in columns.items()}
        inside = cut["slice_pos"] <= self._last_position
        cut["slice_pos"] = np.where(inside, cut["slice_pos"], NO_SLICE)
        count("suspect/slice_past_end", _is_past_end(columns))
        count("cut/tokens", len(columns["input_ids"]) - len(cut["input_ids"]))
        count("cut/slices", len(columns["slice_pos"]) - int(np.count_nonzero(inside)))
        return cut


def _is_past_end(columns: Columns) -> bool:
    return bool(columns["slice_pos"].max(initial=0) > len(columns["input_ids"]))


class SliceChats(SlicedRows):
    """Tokenizes each message alone, and passes on the positions that the records hold."""

    _schema = RecordSchema(SlicedChat)

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder,
        seq_len: PositiveInt,
        variant: Literal["multi_round", "mask_input", "single_round"] = "multi_round",
        min_length: NonNegativeInt = 0,
        ignore_fields: Collection[str] = (),
        roles: dict[str, str] | None = None,
    ) -> None:
        super().__init__(source, encoder, seq_len, min_length, assistant_only=variant != "single_round")
        self._unused, self._roles = UnusedFields(ignore_fields), Roles(roles)

    @classmethod
    def declare(cls) -> Declaration:
        return Declaration(reading=Reading(main=_CHAT_FIELDS))  # The other fields are read to be reported.

    def fields_used(self, record: Any) -> Collection[str]:
        return record.keys() & _CHAT_FIELDS if isinstance(record, dict) else ()

    def check(self, record: Any) -> Any:
        if isinstance(record, dict) and isinstance(record.get("messages"), str):
            record = record | {"messages": decoded(record["messages"])}
        messages = self._schema.one(record)["messages"]
        keys: list[str] = []
        for number, (message, given) in enumerate(zip(messages, record["messages"], strict=True)):
            own = given | {"role": self._roles[message["role"]]}
            message["has_loss"] = not self._assistant_only or self._has_loss(own, f"messages.{number}")
            keys += [f"messages.{key}" for key in own if key not in _KEYS and not is_empty(own[key])]
        self._unused.report(record, _CHAT_FIELDS, keys)
        return messages

    def check_first(self, first: FirstRecords) -> None:
        """Another tokenizer makes some texts longer and others shorter, so far from all show it."""
        answers = first.answers(lambda record: _is_past_end(self.columns([self.check(record)])[0]))
        places = [place for is_past_end, place in answers if is_past_end]
        if 4 * len(places) > len(answers):
            problem = f"{len(places)} of the first {len(answers)} records of source {first.source!r} have a split_pos"
            remedy = "Pass the tokenizer and the special_tokens that the positions were made with, or make them again."
            raise OptionError(printable(f"{places[0][0].describe(places[0][1])}: {problem} past their end. {remedy}"))

    def _has_loss(self, message: dict[str, Any], where: str) -> bool:
        """It removes the marks that it follows."""
        if message["role"] not in self._roles.known:
            raise unknown_role(message["role"])
        if message["role"] == CALL:
            message["role"] = "assistant"
        flag = take_flag(message, where) if len(message) > len(_KEYS) else None
        refuse_other_marks(message, False, self._unused.is_quiet)
        return message["role"] == "assistant" and flag is not False

    def columns(self, records: list[Any]) -> list[Columns]:
        messages = list(chain.from_iterable(records))
        ids, offsets = self._encoder.encode([message["content"] for message in messages])
        trained = np.array([message["has_loss"] for message in messages], bool)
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

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        encoder: Encoder,
        seq_len: PositiveInt,
        text_field: str = "text",
        *,
        slice_len: PositiveInt = 8,
        first_label: NonNegativeInt | None = None,
        min_length: NonNegativeInt = 0,
    ) -> None:
        super().__init__(source, encoder, seq_len, min_length, assistant_only=False)
        self._slice_len, self._first_label = slice_len, first_label
        self._schema = RecordSchema(text_record(text_field), {text_field: "text_field"})

    @classmethod
    def declare(cls, text_field: str) -> Declaration:
        return Declaration(reading=Reading(fields=top_level(text_field, "id")))

    def check_first(self, first: FirstRecords) -> None:
        self._encoder.check_first(first, self.check)

    def check(self, record: Any) -> str:
        return str(self._schema.one(record)["text"])

    def columns(self, records: list[Any]) -> list[Columns]:
        first_label, step = self._first_label, self._slice_len
        return [
            {
                "input_ids": ids,
                "labels": ids if first_label is None else np.append(first_label, ids),
                "slice_pos": np.append(np.arange(1, len(ids), step), len(ids)),
            }
            for ids in unjoin(*self._encoder.encode_plain(records))
        ]


class PadSliced(Collate):
    """Pads every column on the right to `seq_len`."""

    @checks_keywords
    def __init__(self, source: BaseNode[Step], seq_len: int, pad_id: int, variant: Variant = "multi_round") -> None:
        super().__init__(source)
        self.refuse_hidden_tokens()
        self._seq_len = seq_len
        self._padding = {"input_ids": pad_id, "labels": IGNORE_INDEX, "slice_pos": NO_SLICE}
        if variant == "multi_round":
            self._padding["slice_labels"] = NO_SLICE

    def arrays(self, rows: Rows) -> dict[str, Any]:
        width = self._seq_len
        batch = {name: padded(rows.views(name), pad, width) for name, pad in self._padding.items()}
        lengths = np.array(list(map(len, rows.views("input_ids"))))[:, None]
        return batch | {"attention_mask": (np.arange(width) < lengths).astype(np.int64)}

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        super().mask_fillers(arrays, fillers)
        if "slice_labels" in arrays:
            arrays["slice_labels"][fillers] = NO_SLICE
