"""Masked language modelling, as CEPE (Yen et al.) trains its encoder."""

from tokenloom import nodes
from tokenloom.graphs.builder.sources import with_domain_lists
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.context import MlmOptions
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.window import TokensRecord


@graph(MlmOptions, records=TokensRecord | text_record("text") | IdsRecord, adjust=with_domain_lists)
def mlm(options: MlmOptions) -> Steps:
    """Ready rows or packed text, with some tokens hidden. A batch has `input_ids`, `labels` and `attention_mask`."""
    return [
        nodes.Tokenize.step(frame="tokenizer", seq_len=None),
        nodes.ConcatPack.step(),
        *([nodes.ShuffleCutRows.step()] if options.shuffle else []),
        nodes.ReadyRows.step(also_read=()),
        nodes.LeadingTokens.step(),
        nodes.MaskTokens.step(),
        nodes.LabelMasked.step(),
    ]
