"""Decoding the items of this rank's rows, and running the processor on each."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import compress
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.io.records.each import blame
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.media.load import LoadMedia
from tokenloom.nodes.steps.media.processor import Processor
from tokenloom.schemas.media import HELD_BYTES, LOADED, BatchItem
from tokenloom.schemas.rows import Row, Step


class LoadItems(LoadMedia):
    """LoadMedia with a processor's modalities. A packed chat whose item is bad gets blank ones, and loses its loss.

    Any other such row leaves the step, so that no mean counts it, unless it is the last: that becomes a filler.
    """

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        processor: Processor,
        sources: Mapping[str, Source[Any]],
        rows_of: Callable[[Source[Any]], Iterable[Row]],
        media_root: Any = None,
    ) -> None:
        super().__init__(source, processor.modalities, sources, rows_of, media_root)

    def apply(self, item: Step) -> Step:
        rows, are_kept = zip(*map(self._with_items, item.rows), strict=True)
        kept = list(compress(rows, are_kept)) or [rows[0].as_filler()]
        numbers = list(compress(item.global_rows, are_kept)) or item.global_rows[:1]
        return Step(kept, numbers, item.number, item.epoch, item.after)

    def _with_items(self, row: Row) -> tuple[Row, bool]:
        """And whether it stays."""
        chats, items, are_sound = row.fields.get("extras") or [row.fields], list[BatchItem](), []
        for number, (chat, place) in enumerate(zip(chats, row.origins, strict=False)):
            # A filler copies another rank's row, and that rank counts it.
            with uncounted() if row.filler else nullcontext():
                try:
                    loaded = self.loaded(chat["items"], place[0])
                    are_sound.append(True)
                except Exception as error:
                    blame(error, place)
                    blank = {kind: [one._replace(source=None) for one in own] for kind, own in chat["items"].items()}
                    loaded = self.loaded(blank, place[0])
                    are_sound.append(False)
            items += [one._replace(document=number) for own in loaded.values() for one in own]
        fields = {name: value for name, value in row.fields.items() if name not in ("items", HELD_BYTES)}
        is_packed = "extras" in fields
        if is_packed and not all(are_sound):
            fields["loss"] = fields["loss"] & np.repeat(are_sound, fields["pieces"])
        return row.with_fields(fields | {LOADED: items}), is_packed or all(are_sound)
