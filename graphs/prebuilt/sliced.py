"""Chats or texts with the positions of their slices, for semi-autoregressive training (SemiNAT)."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.sliced import SlicedOptions
from tokenloom.schemas.records.chat import SlicedChat


@graph(SlicedOptions, records=SlicedChat)
def sliced(options: SlicedOptions) -> Steps:
    """One record to a row of `seq_len`. A batch has `input_ids`, `labels`, `attention_mask` and `slice_pos`."""
    slicer = nodes.SliceTexts if options.variant == "pretrain" else nodes.SliceChats
    return [slicer.step(), nodes.AsRows.step(), nodes.PadSliced.step()]
