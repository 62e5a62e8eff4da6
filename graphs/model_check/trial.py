"""Short made-up rows in a loader's layout, and the model to run them through."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.model_check.signature import embedding_of, is_stock, parameters_of, untaken
from tokenloom.nodes.core.node import Map, upstream
from tokenloom.nodes.steps.batch.collate import Collate
from tokenloom.nodes.steps.batch.packed import LabelPacked
from tokenloom.nodes.steps.batch.padded import LabelPadded
from tokenloom.nodes.steps.batch.pairs import LabelPairs
from tokenloom.nodes.steps.batch.to_device import map_tensors
from tokenloom.nodes.steps.media.place_items import PlaceItems
from tokenloom.nodes.tasks.kto import LabelVerdicts
from tokenloom.nodes.tasks.mlm import LabelMasked
from tokenloom.nodes.tasks.prompts.rows import PadPrompts
from tokenloom.schemas.batch import FLASH_KEYS, IGNORE_INDEX, Batch, BatchInfo
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.media import LOADED, BatchItem
from tokenloom.schemas.position import Position
from tokenloom.schemas.rows import Row, Step

Ids = NDArray[np.int64]
_PLAIN_ROWS = (LabelPadded, LabelPairs, LabelVerdicts, PadPrompts, LabelMasked)


class CannotTry(OptionError):
    """The model does not run on a trial's batch, which says nothing of another way to call it."""


def collate_of(assembly: Assembly) -> Collate | None:
    return next((node for node in upstream(assembly.root) if isinstance(node, Collate)), None)


class Trial:
    def __init__(self, assembly: Assembly, model: torch.nn.Module) -> None:
        self.assembly, self.model, self.encoder = assembly, model, assembly.blueprint.encoder
        self._collate, self._embedding = collate_of(assembly), embedding_of(model)
        if self._embedding is None:
            raise CannotTry(f"{type(model).__name__} has no embedding of ids. Pass the model that takes the batches.")
        self._needs_labels = not is_stock(model) and "labels" in parameters_of(model)
        self.embedded_ids: int = self._embedding.num_embeddings
        self.knows_layout = isinstance(self._collate, LabelPacked) or type(self._collate) in _PLAIN_ROWS
        """The other graphs' batches are for a paper's own model."""
        # Special and unused ids gather at the two ends of a vocabulary.
        size = min(self.embedded_ids, self.encoder.vocab_size) if self.encoder else self.embedded_ids
        self._ordinary, self._chance = (size // 4, size // 2 + 1), np.random.default_rng(0)

    def ids(self, length: int) -> Ids:
        return self._chance.integers(*self._ordinary, length)

    def other_than(self, ids: Ids) -> Ids:
        """Each id differs, since a convolution reads only the nearest."""
        low, high = self._ordinary
        return low + (ids - low + self._chance.integers(1, max(2, high - low), len(ids))) % (high - low)

    def with_items(self, ids: Ids) -> Ids:
        """With the tokens of a blank item of each kind after the first. A batch then gets those items."""
        runs = [np.full(item.tokens, token) for token, item in self._blanks.items()]
        return np.concatenate([ids[:1], *runs, ids[1:]])

    @cached_property
    def _blanks(self) -> dict[int, BatchItem]:
        media = processor.media.values() if (processor := self.assembly.form.processor) else ()
        return {medium.token_id: medium.loaded(medium.smallest) for medium in media}

    def _items_in(self, ids: Any) -> list[BatchItem]:
        return [item for token, item in self._blanks.items() for _ in range(int((ids == token).sum()) // item.tokens)]

    def batch(self, documents: Sequence[Ids], batch_size: int | None = None, **keys: Any) -> dict[str, Any]:
        """The documents in one row, without labels. `keys` turns on options of a packed batch."""
        ids = np.concatenate(documents)
        if not isinstance(self._collate, LabelPacked):
            return self.alone(ids)
        # Some kernels keep documents apart in one row, but not in two.
        count = min(2, batch_size or self.assembly.chains.layout.batch_size) if len(documents) > 1 else 1
        items = {LOADED: self._items_in(ids)} if self._blanks else {}
        row = Row({"input_ids": ids, "pieces": list(map(len, documents))} | items, [])
        batch = self._collate.varied(len(ids), **keys).apply(Step([row] * count, list(range(count)), 0, 0, Position()))
        for node in self._later_steps():
            batch = node.apply(batch)
        return {name: value for name, value in batch.items() if name != "labels"}

    def alone(self, document: Ids) -> dict[str, Any]:
        """As in a padded batch."""
        ids = torch.from_numpy(document)[None]
        values = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
        if self.assembly.form.pads_left:
            values["position_ids"] = torch.arange(ids.shape[1])[None]
        batch = Batch.of(values, BatchInfo(0, 0, ids.shape[1] - 1, [False], [0], [None], items=[self._items_in(ids)]))
        with suppress(Exception):  # A step may need what only a real row has.
            for node in self._later_steps():
                batch = node.apply(batch)
        return {name: value for name, value in batch.items() if name != "labels"}

    def one_document(self, ids: Ids) -> dict[str, Any]:
        """Without the offsets, whose refusal by a model is a matter of isolation."""
        return {name: value for name, value in self.batch([ids]).items() if name not in FLASH_KEYS}

    def seen_at(self, batch: Mapping[str, Any], span: slice = slice(None)) -> torch.Tensor:
        """The logits of those columns in the first row or, from a model that gives nothing else, their loss."""
        labels = torch.full_like(batch["input_ids"], IGNORE_INDEX)
        labels[0, span][1:] = batch["input_ids"][0, span][1:]
        inputs = {name: value for name, value in batch.items() if name != "shift_labels"}
        output = self.output(inputs | {"labels": labels} if self._needs_labels else inputs)
        return (output[0, span] if output.ndim == 3 else output).float()

    def output(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """The logits, else the hidden states, else the loss."""
        tensors = self._run(batch)
        return next((tensor for tensor in tensors if tensor.ndim == 3), tensors[0])

    def loss(self, batch: Mapping[str, Any]) -> float:
        if (found := next((tensor for tensor in self._run(batch) if tensor.ndim == 0), None)) is None:
            raise CannotTry("model(**batch) gave no loss. With a loss of your own, check it with loss=False.")
        return float(found)

    def _run(self, batch: Mapping[str, Any]) -> list[torch.Tensor]:
        device, left_out = self._embedding.weight.device, untaken(self.model, batch)
        taken = {name: value for name, value in batch.items() if name not in left_out}
        try:
            output = self.model(**map_tensors(taken, lambda tensor: tensor.to(device)))
        except OptionError:
            raise
        except Exception as error:
            hint = " For a forward without flash attention's keys, pass cu_seqlens=False." * ("cu_seq_" in str(error))
            raise CannotTry(f"model(**batch) failed on a batch of this loader's layout: {error!r}.{hint}") from error
        values = output.values() if isinstance(output, Mapping) else output
        if not isinstance(values, torch.Tensor | Iterable):
            values = getattr(output, "__dict__", {}).values()
        tensors = [output] if torch.is_tensor(output) else list(filter(torch.is_tensor, values))
        if not tensors:
            raise CannotTry("model(**batch) gave no logits. Pass the model that takes the loader's batches.")
        return tensors

    def _later_steps(self) -> list[Map[Batch, Batch]]:
        nodes = list(upstream(self.assembly.root))
        later = nodes[: nodes.index(self._collate)]  # type: ignore[arg-type]
        steps = (node for node in reversed(later) if isinstance(node, Map) and node.gives is Batch)
        return [node.without_peers() if isinstance(node, PlaceItems) else node for node in steps]
