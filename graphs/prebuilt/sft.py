"""Chats with loss on the assistant's turns, for supervised fine-tuning."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph, labelled
from tokenloom.schemas.options.chat import SftOptions
from tokenloom.schemas.records.chat import ChatRecord


@graph(SftOptions, records=ChatRecord)
def sft(options: SftOptions) -> Steps:
    """Chats through the model's own template. A batch has `input_ids`, `attention_mask` and `labels`, or is packed."""
    if options.packing:
        return [
            nodes.EncodeChats.step(),
            nodes.BestFitPack.step(),
            *labelled(options, nodes.LabelPacked.step()),
            nodes.IgnoreWith.step(),
        ]
    return [
        nodes.EncodeChats.step(),
        nodes.AsRows.step(),
        *([nodes.GroupByLength.step()] if options.group_by_length else []),
        *labelled(options, nodes.LabelPadded.step()),
        nodes.IgnoreWith.step(),
    ]
