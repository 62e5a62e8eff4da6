"""A graph of the user's own steps."""

from collections.abc import Sequence
from typing import Any

from tokenloom.graphs.blueprint import Blueprint, encoder_for, reads_chats
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.step_options import options_for, refuse_unused
from tokenloom.nodes.core.graph_step import GraphStep
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.parsing import parse_options


def build(data: Any, *, steps: Sequence[GraphStep] = (), **options: Any) -> Loader:
    """A loader from a list of steps, with the lanes, ranks, batching, prefetch and resume of the prebuilt ones.

        graphs.build(data, tokenizer=..., seq_len=2048, batch_size=8,
                     steps=[nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()])

    Args:
        data: As for any graph.
        steps: The nodes from parsed records to batches, each written `Node.step(**keywords)`.
        options: Those of every graph, and any that a step's constructor names. A source of a mix may set the latter.
    """
    if not steps:
        raise OptionError("graphs.build needs steps, such as [nodes.Tokenize.step(), ...], in Python.")
    listed, given = list(steps) if isinstance(steps, Sequence) else [steps], options.get("tokenizer")
    mode = "parse" if reads_chats(listed) else given.special_tokens if isinstance(given, Encoder) else "text"
    settings = parse_options(options_for(listed), {"data": data, "special_tokens": mode, **options, "steps": listed})
    recipe = {"graph": "build", "data": data, "steps": steps, **options}
    blueprint = Blueprint(recipe, settings, encoder_for(settings, listed))
    refuse_unused(settings, blueprint.stages(settings))
    return Loader(blueprint)
