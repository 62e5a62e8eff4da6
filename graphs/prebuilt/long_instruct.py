"""SharedLLM's loaders for long instructions (arXiv 2410.19318)."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.long_instruct import LongInstructOptions
from tokenloom.schemas.records.chat import InstructionRecord


@graph(LongInstructOptions, records=InstructionRecord)
def long_instruct(options: LongInstructOptions) -> Steps:
    """Instructions whose start goes to an encoder as contexts, and whose end goes to the decoder with the answer."""
    return [
        nodes.TokenizeInstructions.step(),
        nodes.AsRows.step(),
        nodes.SplitInstruction.step(),
        nodes.PadInstructions.step(least_contexts=options.num_context if options.split == "encoder_first" else 1),
    ]
