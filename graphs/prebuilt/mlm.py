"""Masked language modelling, as CEPE (Yen et al.) trains its encoder."""

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.domains import with_folders
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.ready_rows import reading_of, ready_tokens, shuffled
from tokenloom.graphs.registry import graph
from tokenloom.nodes.mlm.leading_tokens import LeadingTokens
from tokenloom.nodes.mlm.mask_tokens import MaskTokens
from tokenloom.nodes.pack.concat import ConcatPack
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import Vocabulary
from tokenloom.nodes.tokens.tokenize import Tokenize
from tokenloom.schemas.items import Records, Row
from tokenloom.schemas.options.context import MlmOptions
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.window import TokensRecord


@graph(MlmOptions, records=TokensRecord | text_record("text") | IdsRecord)
def mlm(options: MlmOptions) -> Loader:
    """Ready rows or packed text, with some tokens hidden. A batch has `input_ids`, `labels` and `attention_mask`."""
    encoder = Encoder.of(options)

    def rows(records: BaseNode[Records], source: Source[MlmOptions]) -> BaseNode[Row]:
        own, frame = source.options, (encoder.prefix, encoder.suffix)
        documents = Tokenize(records, encoder, own.text_field, text_frame=frame, min_length=own.min_length)
        return shuffled(ConcatPack(documents, options.seq_len), source)

    return build(
        with_folders(options),
        tokenizer=encoder,
        reading=lambda own: reading_of(own, encoder),
        record_rows=ready_tokens,
        rows=rows,
        batches=lambda steps: MaskTokens(LeadingTokens(steps, options.seq_len, Vocabulary(encoder)), options, encoder),
    )
