"""Doc-aware packing: a document stays at one place in the batch, from step to step."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map, Stage, State
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.tasks.focused.held import Held, RowsAt
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Row


def _whole(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else joined(parts)


class _Slot:
    def __init__(self, documents: list[Held]) -> None:
        self.documents = deque(documents)
        self.tokens = sum(len(held.ids) - held.used for held in documents)

    def add(self, document: Row) -> None:
        self.documents.append(held := Held(document))
        self.tokens += len(held.ids)

    def cut(self, seq_len: int) -> Row:
        """Up to `seq_len` + 1 tokens, of which the last stays, to start the next row."""
        if self.tokens <= 1:
            return Row({"input_ids": np.empty(0, np.int32), "loss": np.empty(0, bool)}, [], filler=True)
        first = self.documents[0]
        wanted = inputs = min(seq_len, self.tokens - 1)
        offset, ids, losses, origins = first.used, [], [], []
        sources: dict[str, int] = {}
        while True:
            held = self.documents[0]
            ids.append(held.ids[held.used : held.used + wanted + 1])
            losses.append(held.loss[held.used : held.used + wanted + 1])
            origins.append(held.row.origins)
            if taken := min(wanted, len(ids[-1])):
                source = held.row.fields["source"]
                sources[source] = sources.get(source, 0) + taken
            held.used, wanted = held.used + taken, wanted - taken
            if held.used < len(held.ids):
                break
            self.documents.popleft()
        self.tokens -= inputs
        fields = {"input_ids": _whole(ids), "loss": _whole(losses), "sources": sources}
        return Row(fields, Origins.join(origins), inputs, first.row.epoch, offset)


class SlotPack(Stage[Row, Row]):
    """Takes a row for each document, and at each step gives `slot_rows` rows of each of its slots in turn.

    Once the documents end, a slot that has run dry gives fillers, so that the others keep their places. Without
    `keep_tail` the stream ends there instead. A slot may lag any distance behind the source, so no position could
    rebuild it cheaply, and the state holds its tokens. Only a very long document is made again, by `rows_at`.
    """

    takes = gives = Row
    after_mix = True

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Row],
        seq_len: PositiveInt,
        global_batch: PositiveInt,
        slot_rows: PositiveInt = 1,
        *,
        keep_tail: bool = True,
        lanes: PositiveInt = 1,
        epoch_size: int | None = None,
        sources: Mapping[str, Source[Any]] | None = None,
        rows_at: RowsAt | None = None,
    ) -> None:
        super().__init__(source)
        slots = global_batch // slot_rows
        if slots % lanes:
            raise OptionError(
                f"lanes={lanes} must divide the {slots} slots of a global batch of {global_batch} rows. "
                "The number of ranks always does."
            )
        if (epoch_size or 0) % global_batch:
            raise OptionError(
                f"epoch_size={epoch_size} must be a multiple of the global batch of {global_batch} rows, since "
                "doc-aware packing moves all slots at each step."
            )
        self._seq_len, self._slot_count, self._slot_rows = seq_len, slots // lanes, slot_rows
        self._files = {(file.source, file.name): file for own in (sources or {}).values() for file in own.files}
        self._keep_tail, self._rows_at = keep_tail, rows_at

    @classmethod
    def declare(cls, slot_rows: PositiveInt, global_batch: PositiveInt) -> Declaration:
        fingerprint = {"the global batch size": global_batch}
        return Declaration(rows_together=slot_rows, weighs_tokens=True, fingerprint=fingerprint)

    def restore(self, state: State | None) -> State | None:
        saved = state["slots"] if state else [[]] * self._slot_count
        self._slots = [
            _Slot([held for one in slot if (held := Held.restored(one, self._files, self._rows_at))]) for slot in saved
        ]
        self._served: int = state["served"] if state else 0
        return state["source"] if state else None

    def get_state(self) -> State:
        slots = [[held.state(self._rows_at is not None) for held in slot.documents] for slot in self._slots]
        return {"source": self.source.state_dict(), "slots": slots, "served": self._served}

    def next(self) -> Row:
        if not self._served and not self._fill() and not self._has_tail():
            raise StopIteration
        row = self._slots[self._served // self._slot_rows].cut(self._seq_len)
        self._served = (self._served + 1) % (self._slot_count * self._slot_rows)
        # The same code makes every row, so a step's last stands for the rest.
        return row if self._served else self.checked(row)

    def _fill(self) -> bool:
        """Whether the documents sufficed for a full step."""
        for slot in self._slots:
            while slot.tokens <= self._seq_len * self._slot_rows:
                try:
                    slot.add(self.pull())
                except StopIteration:
                    return False
        return True

    def _has_tail(self) -> bool:
        left = sum(max(0, slot.tokens - 1) for slot in self._slots)
        if self._keep_tail:
            return left > 0
        count("cut/tail_tokens", left)
        self._slots = [_Slot([]) for _ in self._slots]
        return False


class PadDocuments(Map[Row, Row]):
    """A document's first token loses its loss too, since the last padding of another comes before it."""

    takes = gives = Row
    costly = False

    @checks_keywords
    def __init__(self, source: BaseNode[Row], multiple: PositiveInt, pad_id: int) -> None:
        super().__init__(source)
        self._multiple, self._pad_id = multiple, pad_id

    def apply(self, item: Row) -> Row:
        ids, loss = item.fields["input_ids"], item.fields["loss"]
        room = -len(ids) % self._multiple
        ids = np.concatenate([ids, np.full(room, self._pad_id, ids.dtype)])
        loss = np.concatenate([loss, np.zeros(room, bool)])
        loss[0] = False
        return replace(item, fields={**item.fields, "input_ids": ids, "loss": loss}, tokens=len(ids))
