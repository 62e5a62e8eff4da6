"""What the builder can give to a step's constructor, by the names of its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tokenloom.nodes.core.graph_step import GraphStep
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import values_of

OWN_NAMES = (
    "encoder",
    "geometry",
    "global_batch",
    "kept",
    "key",
    "lane",
    "mix_name",
    "named_fields",
    "records_of",
    "rows_at",
    "rows_of",
    "shared",
    "sources",
)
# A node that knew the rank or the batch size could make the stream depend on it.
_OFFERED = {"seed", "shuffle", "shuffle_window", "special_tokens", "epoch_size"}
_WITHHELD = {one.name for one in fields(Options)} - _OFFERED


@dataclass
class Supply:
    options: Options
    encoder: Encoder | None
    of_the_loader: dict[str, Any]
    """The values that are the same for every source."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """Where the nodes of all lanes keep what is costly to make."""

    def to(self, step: GraphStep, source: Source[Any] | None = None, lane: LaneId | None = None) -> dict[str, Any]:
        """`source` is None for the steps that follow the mix."""
        options, encoder = source.options if source else self.options, self.encoder
        values = {name: value for name, value in values_of(options).items() if name not in _WITHHELD}
        if values.get("pad_id") is None:
            values["pad_id"] = (encoder.pad_id if encoder else values.get("eos_id")) or 0
        if purpose := step.node.key_purpose:
            values["key"] = key_of(options.seed, purpose, *([source.name] if source else []))
        return (
            values
            | self.of_the_loader
            | {
                "encoder": encoder,
                "tokenizer": encoder and encoder.tokenizer,
                "shared": self.shared,
                "mix_name": source.name if source and isinstance(self.options.data, Mapping) else None,
                # What `columns` names is the user's choice, unless a transform makes other fields of it.
                "named_fields": () if options.transform else tuple(options.columns or ()),
                "lane": lane or LaneId(),
            }
        )
