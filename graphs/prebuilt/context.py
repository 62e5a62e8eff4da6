"""Windows of text with contexts: CEPE (Yen et al.), SharedLLM (Han et al.) and RePlug (Shi et al.)."""

from tokenloom import nodes
from tokenloom.graphs.builder.sources import with_domain_lists
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.context import ContextOptions
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.window import WindowRecord


@graph(ContextOptions, records=WindowRecord | text_record("text") | IdsRecord, adjust=with_domain_lists)
def context(options: ContextOptions) -> Steps:
    """Ready windows or raw text, as `input_ids` and `labels` with `encoder_input_ids` and `encoder_attention_mask`."""
    before, stride = options.previous_tokens, options.window_stride
    if options.windows == "concat":
        windows = nodes.ConcatPack.step(seq_len=before + stride, overlap=before, keep_tail=False)
    else:
        unread = before - options.context_tokens if options.filled_with == "previous" else before
        windows = nodes.DocumentWindows.step(prev_len=before, seq_len=stride, unread=unread)
    return [
        nodes.Tokenize.step(frame="bos_eos", seq_len=None),
        windows,
        *([nodes.ShortenWindows.step(by=stride - options.seq_len)] if stride > options.seq_len else []),
        *([nodes.ShuffleCutRows.step()] if options.shuffle else []),
        nodes.ReadyRows.step(also_read=["prev_token_ids", *["context_scores"] * (options.placement == "replug")]),
        nodes.BuildContexts.step(),
        *([nodes.AddPassages.step()] if options.filled_with == "retrieved" else []),
        *([nodes.AddTeacher.step()] if options.has_teacher else []),
        *([nodes.MaskContexts.step()] if options.mask_prob and options.num_context else []),
        nodes.PlaceContexts.step(),
    ]
