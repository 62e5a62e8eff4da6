"""Adding to a batch all that the model takes for its items."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from math import isqrt
from typing import Any, Self

import numpy as np
import torch
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.steps.media.idle import with_idle_ids
from tokenloom.nodes.steps.media.processor import GRID, Processor
from tokenloom.schemas.batch import FLASH_KEYS, Batch
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.form import Form
from tokenloom.schemas.media import BatchItem

_NO_FLASH = "Flash attention would join the chats of this packed batch. loader.check(model) tells what to pass."


class PlaceItems(Map[Batch, Batch]):
    """Adds the processor's tensors and token types, and a packed row's positions along the height and the width.

    Among several ranks, a batch without an item gets a blank one that no target sees. All ranks then use all the
    parameters, as DDP and FSDP need.
    """

    takes = gives = Batch

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Batch],
        processor: Processor,
        pad_id: int,
        *,
        has_peers: bool = False,
        isolate: bool = True,
        cu_seqlens: bool | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        super().__init__(source)
        self._processor, self._pad_id, self._multiple = processor, pad_id, pad_to_multiple_of or 1
        self._has_peers, self._stops_flash = has_peers, isolate and cu_seqlens is None
        self._idle: dict[str, BatchItem] = {}

    @classmethod
    def declare(cls, processor: Processor) -> Declaration:
        return Declaration(form=Form(processor=processor))

    def without_peers(self) -> Self:
        other = copy(self)
        other._has_peers = False
        return other

    def apply(self, item: Batch) -> Batch:
        batch, rows = dict(item), len(item.info.filler)
        own = list(map(item.info.items_of, range(rows)))
        lines = [list(items) for items in own * (len(batch["input_ids"]) // rows)]
        for kind, medium in self._processor.media.items():
            if self._has_peers and not any(one.kind == kind for line in lines for one in line):
                idle = self._idle[kind] = self._idle.get(kind) or medium.loaded(medium.smallest)
                batch, line = with_idle_ids(batch, medium.token_id, idle.tokens, self._pad_id, self._multiple)
                lines[line].append(idle._replace(tensors={name: one.clone() for name, one in idle.tensors.items()}))
        lines = list(map(self._located, lines, batch["input_ids"].numpy()))
        inputs, slices = self._processor.inputs(batch["input_ids"], lines)
        batch |= inputs
        self._fit_positions(batch, lines)
        each = iter(slices)
        placed = [[one._replace(tensors={}, slices=next(each)) for one in line] for line in lines]
        return Batch.of(
            batch, replace(item.info, items=[line[: len(was)] for line, was in zip(placed, own, strict=False)])
        )

    def _located(self, items: list[BatchItem], ids: Any) -> list[BatchItem]:
        items = list(items)
        for kind, medium in self._processor.media.items():
            places, at = np.flatnonzero(ids == medium.token_id), 0
            if len(places) != (wanted := sum(one.tokens for one in items if one.kind == kind)):
                found = f"A row has {len(places):,} of {medium.token}, but its items need {wanted:,}."
                raise SchemaError(f"{found} A step of your own must leave an item's tokens as they are.")
            for number, one in enumerate(items):
                if one.kind == kind:
                    items[number], at = one._replace(start=int(places[at])), at + one.tokens
        return items

    def _fit_positions(self, batch: dict[str, Any], lines: Sequence[Sequence[BatchItem]]) -> None:
        processor, positions = self._processor, batch.get("position_ids", torch.empty(0))
        if "attention_mask" in batch:
            if processor.has_grids:  # Given positions of the usual shape, these models would skip the grids.
                batch.pop("position_ids", None)
            return
        if processor.has_grids:
            batch["position_ids"] = torch.from_numpy(np.stack(list(map(_with_grids, positions.numpy(), lines)), 1))
        elif processor.has_blocks:
            batch["position_ids"] = _as_indices(positions)
        if self._stops_flash and (len(lines) > 1 or processor.has_blocks) and FLASH_KEYS[0] not in batch:
            # Flash attention finds the chats of one row by their positions, but silently joins those of several. Real
            # offsets would reach the vision tower too. These make its kernels fail, and no other attention reads them.
            batch |= dict.fromkeys(FLASH_KEYS, _NO_FLASH)


def _as_indices(positions: torch.Tensor) -> torch.Tensor:
    """Gemma's sliding layers look a token's type up by its position, so that must be its index in the row.

    Every other chat counts from the row's end, which leaves a jump between two. Rotary positions are relative.
    """
    width = positions.shape[1]
    return torch.arange(width) - width * ((positions == 0).cumsum(1) % 2 == 0)


def _with_grids(positions: Any, items: Sequence[BatchItem]) -> Any:
    """A row's positions in the text, and in time, height and width. An image counts for its longer side."""
    steps, within = np.ones_like(positions), np.zeros((3, len(positions)), np.int64)
    for item in (one for one in items if one.kind == "image"):
        _, height, width = item.tensors[GRID][0].tolist()
        merged, span = isqrt(height * width // item.tokens), slice(item.start, item.start + item.tokens)
        within[1:, span] = np.divmod(np.arange(item.tokens), width // merged)
        steps[span], steps[span.stop - 1] = 0, max(height, width) // merged
    before = steps.cumsum() - steps
    return np.vstack([positions, within + before - before[np.arange(len(positions)) - positions]])
