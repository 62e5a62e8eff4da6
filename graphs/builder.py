"""A graph of the user's own steps."""

from collections.abc import Sequence
from typing import Any

from tokenloom.graphs.blueprint import Blueprint, encoder_for, reads_chats
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.step_options import options_for, refuse_unused
from tokenloom.nodes.core.graph_step import GraphStep
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import parse_options, values_of


def build(data: Any, *, steps: Sequence[GraphStep] = (), **options: Any) -> Loader:
    """A loader from a list of steps, with the lanes, ranks, batching, prefetch and resume of the prebuilt ones.

        graphs.build(data, tokenizer=..., seq_len=2048, batch_size=8,
                     steps=[nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()])

    Args:
        data: As for any graph. Or an instance of `Options`, in which `options` then replace some.
        steps: The nodes from parsed records to batches, each written `Node.step(**keywords)`.
        options: Those of every graph, and any that a step's constructor names. A source of a mix may set the latter.
    """
    if not steps:
        raise OptionError("graphs.build needs steps, such as [nodes.Tokenize.step(), ...], in Python.")
    base = type(data) if isinstance(data, Options) else Options
    settings, encoder = _options_and_encoder(data, options, list(steps) if isinstance(steps, Sequence) else [steps])
    blueprint = Blueprint({"graph": "build", "data": data, "steps": steps, **options}, settings, encoder)
    refuse_unused(settings, base, blueprint.stages(settings))
    return Loader(blueprint)


def _options_and_encoder(data: Any, options: dict[str, Any], steps: list[GraphStep]) -> tuple[Options, Encoder | None]:
    given, chats = options.get("tokenizer"), reads_chats(steps)
    if isinstance(data, Options):
        settings = parse_options(options_for(type(data), steps), values_of(data) | options | {"steps": steps})
        return settings, given if isinstance(given, Encoder) else encoder_for(settings, steps)
    mode = "parse" if chats else given.special_tokens if isinstance(given, Encoder) else "text"
    values = {"data": data, "special_tokens": mode, **options, "steps": steps}
    settings = parse_options(options_for(Options, steps), values)
    return settings, encoder_for(settings, steps)
