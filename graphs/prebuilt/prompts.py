"""Prompts to generate from, for reinforcement learning and evaluation."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph, labelled
from tokenloom.schemas.options.chat import PromptOptions
from tokenloom.schemas.records.chat import PromptRecord


@graph(PromptOptions, records=PromptRecord)
def prompts(options: PromptOptions) -> Steps:
    """A batch for `model.generate(**batch)`. The messages, answers and other fields are in `batch.info.prompts`."""
    return [nodes.EncodePrompts.step(), nodes.AsRows.step(), *labelled(options, nodes.PadPrompts.step())]
