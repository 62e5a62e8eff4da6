"""Chats with placeholders for audio, images or any other items (SonicVerse, multi_token)."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.multimodal import MultimodalOptions
from tokenloom.schemas.records.chat import ChatRecord


@graph(MultimodalOptions, records=ChatRecord)
def multimodal(options: MultimodalOptions) -> Steps:
    """One chat to a row. A batch has `input_ids`, `labels`, `attention_mask`, and each modality's items by row."""
    return [nodes.MultimodalRows.step(), nodes.AsRows.step(), nodes.LoadMedia.step(), nodes.LabelMultimodal.step()]
