"""Chats with loss on the assistant's turns, for supervised fine-tuning."""

from collections.abc import Mapping

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.nodes.batch.packed import LabelPacked
from tokenloom.nodes.batch.padded import LabelPadded, ignoring_with
from tokenloom.nodes.chat.encoder import ChatEncoder
from tokenloom.nodes.chat.examples import EncodeChats
from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.pack.best_fit import BestFitPack
from tokenloom.nodes.pack.group_by_length import GroupByLength
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.shares import Lane
from tokenloom.nodes.sources.source import Source
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.items import Records, Row, Step
from tokenloom.schemas.options.chat import SftOptions
from tokenloom.schemas.records.chat import ChatRecord


@graph(SftOptions, records=ChatRecord)
def sft(options: SftOptions) -> Loader:
    """Chats through the model's own template. A batch has `input_ids`, `attention_mask` and `labels`, or is packed."""
    chats = ChatEncoder(options)
    pad_id = chats.encoder.need("pad")

    def rows(records: BaseNode[Records], source: Source[SftOptions]) -> BaseNode[Row]:
        documents = EncodeChats(records, chats, source.options)
        if options.packing:
            return BestFitPack(documents, options.seq_len, source.shuffle_key("bins"))
        return AsRows(documents)

    def grouped(rows: BaseNode[Row], lane: Lane) -> BaseNode[Row]:
        mixed = isinstance(options.data, Mapping) and len(options.data) > 1
        return GroupByLength(rows, key_of(options.seed, "lengths"), mixed)

    def labelled(steps: BaseNode[Step]) -> BaseNode[Batch]:
        if options.packing:
            return LabelPacked.of(steps, options.seq_len, pad_id, options)
        return LabelPadded(steps, pad_id, left=options.padding_side == "left", multiple=options.pad_to_multiple_of)

    return build(
        options,
        tokenizer=chats.encoder,
        rows=rows,
        lane=grouped if options.group_by_length else None,
        batches=lambda steps: ignoring_with(labelled(steps), options.ignore_index),
        fingerprint=chats.fingerprint,
        kept=chats.kept,
    )
