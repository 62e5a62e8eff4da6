"""SharedLLM's loaders for long instructions (arXiv 2410.19318)."""

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.nodes.instruct.collate import PadInstructions
from tokenloom.nodes.instruct.split import SplitInstruction
from tokenloom.nodes.instruct.tokenize import TokenizeInstructions
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.items import Records, Row
from tokenloom.schemas.options.long_instruct import LongInstructOptions
from tokenloom.schemas.records.instruction import InstructionRecord


@graph(LongInstructOptions, records=InstructionRecord)
def long_instruct(options: LongInstructOptions) -> Loader:
    """Instructions whose start goes to an encoder as contexts, and whose end goes to the decoder with the answer."""
    encoder = Encoder.of(options)
    eos_id = encoder.need("eos")
    least_contexts = options.num_context if options.split == "encoder_first" else 1

    def rows(records: BaseNode[Records], source: Source[LongInstructOptions]) -> BaseNode[Row]:
        documents = TokenizeInstructions(records, encoder, source.options.add_eos, source.options.min_length)
        return SplitInstruction(AsRows(documents), options)

    return build(
        options,
        tokenizer=encoder,
        rows=rows,
        batches=lambda steps: PadInstructions(steps, options.context_size, least_contexts, eos_id),
    )
