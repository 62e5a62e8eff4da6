"""Chats or texts with the positions of their slices, for semi-autoregressive training (SemiNAT)."""

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sliced.collate import PadSliced
from tokenloom.nodes.sliced.rows import SliceChats, SliceTexts
from tokenloom.nodes.storage.reading import Reading
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.options.sliced import SlicedOptions
from tokenloom.schemas.records.fields import top_level
from tokenloom.schemas.records.sliced import SlicedChat


@graph(SlicedOptions, records=SlicedChat)
def sliced(options: SlicedOptions) -> Loader:
    """One record to a row of `seq_len`. A batch has `input_ids`, `labels`, `attention_mask` and `slice_pos`."""
    encoder = Encoder.of(options)
    pad_id = encoder.need("pad")
    reads_text = options.variant == "pretrain"
    slicer = SliceTexts if reads_text else SliceChats
    return build(
        options,
        tokenizer=encoder,
        reading=lambda own: Reading(fields=top_level(own.text_field if reads_text else "messages", "id")),
        rows=lambda records, source: AsRows(slicer(records, encoder, source.options)),
        batches=lambda steps: PadSliced(steps, options.seq_len, pad_id, slice_labels=options.variant == "multi_round"),
    )
