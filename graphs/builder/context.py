"""What the builder can give to a step, by the names of its constructor's parameters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tokenloom.nodes.core.declaration import Kept, Once
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.core.step import GraphStep, Offer
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import values_of
from tokenloom.schemas.rows import Row

# A node that knew the rank or the batch size could make the stream depend on it.
_OFFERED = {"seed", "shuffle", "shuffle_window", "special_tokens", "epoch_size"}
_WITHHELD = {one.name for one in fields(Options)} - _OFFERED


@dataclass(frozen=True, kw_only=True)
class Context:
    """A step gets those of these fields, and of its graph's options, that it names."""

    encoder: Encoder | None
    geometry: Geometry
    global_batch: int
    """The rows in a step, over all ranks. A step whose rows depend on it must declare it in its fingerprint."""
    lanes: int
    has_peers: bool = False
    """For the steps after the batcher: whether there are other ranks, or a launcher that acts as if there were."""
    sources: Mapping[str, Source[Any]]
    once: Once = field(default_factory=Once)

    # These are made of the steps' declarations, so only a constructor gets them.
    kept: Kept | None = None
    records_of: Callable[[Source[Any]], Iterable[Records]] | None = None
    rows_of: Callable[[Source[Any]], Iterable[Row]] | None = None
    """Like `records_of`, one pass over a source."""
    rows_at: Callable[[DataFile, int, int], Iterable[Row]] | None = None
    """The rows of the record at a position, in an epoch. Only for the first step after the mix, and if they can be."""

    # These differ from node to node.
    lane: LaneId = field(default_factory=LaneId)
    key: int | None = None
    """For a class with a `key_purpose`."""
    mix_name: str | None = None
    """Its source's, if the data is a mix."""
    named_fields: tuple[str, ...] = ()
    """Those that the user has chosen with `columns`, unless a transform makes others of them."""

    def offer_to(self, step: GraphStep, options: Options, source: Source[Any] | None = None) -> Offer:
        """`options` are the graph's. `source` is None for the steps that follow the mix."""
        own, encoder, purpose = source.options if source else options, self.encoder, step.node.key_purpose
        values = {name: value for name, value in values_of(own).items() if name not in _WITHHELD}
        if values.get("pad_id") is None:
            values["pad_id"] = (encoder.pad_id if encoder else values.get("eos_id")) or 0
        if encoder and encoder.processor and values.get("processor") is not None:
            values["processor"] = encoder.processor
        return {
            **values,
            **vars(self),
            "tokenizer": encoder and encoder.tokenizer,
            "key": key_of(own.seed, purpose, *([source.name] if source else [])) if purpose else None,
            "mix_name": source.name if source and isinstance(options.data, Mapping) else None,
            "named_fields": () if own.transform else tuple(own.columns or ()),
        }
