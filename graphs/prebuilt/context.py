"""Windows of text with contexts: CEPE (Yen et al.), SharedLLM (Han et al.) and RePlug (Shi et al.)."""

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.domains import with_folders
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.ready_rows import reading_of, ready_tokens, shuffled
from tokenloom.graphs.registry import graph
from tokenloom.graphs.side_data import side_data
from tokenloom.graphs.sources import source_options
from tokenloom.nodes.context.choose import ChooseContexts
from tokenloom.nodes.context.join import Join
from tokenloom.nodes.context.mask_contexts import MaskContexts
from tokenloom.nodes.context.place import PlaceContexts
from tokenloom.nodes.context.side_records import Passages, Teacher
from tokenloom.nodes.context.windows import DocumentWindows, SplitWindows
from tokenloom.nodes.pack.concat import ConcatPack
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import Vocabulary
from tokenloom.nodes.tokens.tokenize import Tokenize, document_frame
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.items import Documents, Records, Row, Step
from tokenloom.schemas.options.context import ContextOptions
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.window import WindowRecord


@graph(ContextOptions, records=WindowRecord | text_record("text") | IdsRecord)
def context(options: ContextOptions) -> Loader:
    """Ready windows or raw text, as `input_ids` and `labels` with `encoder_input_ids` and `encoder_attention_mask`."""
    needs_tokenizer = options.filled_with in ("dummy", "retrieved")
    encoder = Encoder.of(options) if needs_tokenizer or options.tokenizer is not None else None
    vocabulary = Vocabulary(encoder)
    eos_id = encoder.need("eos") if encoder and options.filled_with == "dummy" else 0
    sources = source_options(options)
    readers: dict[str, Passages | Teacher] = {}
    if encoder and options.filled_with == "retrieved":
        readers["retrieval"] = Passages(options, encoder.need("pad"), vocabulary)
    if any(own.distill is not None for own, _ in sources.values()):
        readers["distill"] = Teacher(options.seq_len)
    sides = {option: side_data(options, option, reader.columns) for option, reader in readers.items()}
    columns = ["prev_token_ids", *["context_scores"] * (options.placement == "replug")]

    def batches(steps: BaseNode[Step]) -> BaseNode[Batch]:
        steps = ChooseContexts(steps, options, vocabulary, eos_id)
        for option, side in sides.items():
            steps = Join(steps, side.partners, readers[option])
        if options.mask_prob and options.num_context:
            steps = MaskContexts(steps, options)
        return PlaceContexts(steps, options, distill="distill" in sides)

    return build(
        with_folders(options),
        tokenizer=encoder,
        reading=lambda own: reading_of(own, encoder, *columns),
        record_rows=ready_tokens,
        rows=lambda records, source: text_windows(records, source, encoder),
        batches=batches,
        source_fingerprint={
            name: {f"the digest of the {option} files": side.digests[name] for option, side in sides.items()}
            for name in sources
        },
    )


def text_windows(records: BaseNode[Records], source: Source[ContextOptions], encoder: Encoder | None) -> BaseNode[Row]:
    """Rows with the fields {"record": {"prev_token_ids": ..., "token_ids": ...}}, as a ready dataset gives."""
    options = source.options
    documents, prev_len = _documents(records, options, encoder), options.previous_tokens
    windows: BaseNode[Row]
    if options.windows == "concat":
        windows = ConcatPack(documents, prev_len + options.seq_len, overlap=prev_len, keep_tail=False)
    else:
        unread = prev_len - options.context_tokens if options.filled_with == "previous" else prev_len
        windows = AsRows(DocumentWindows(documents, prev_len, options.seq_len, unread))
    return SplitWindows(shuffled(windows, source), prev_len)


def _documents(records: BaseNode[Records], options: ContextOptions, encoder: Encoder | None) -> BaseNode[Documents]:
    text_bos = encoder is not None and encoder.bos_id is not None and options.add_bos is not False
    return Tokenize(
        records,
        encoder,
        options.text_field,
        text_frame=document_frame(encoder, text_bos, options.add_eos is not False) if encoder else None,
        ids_frame=document_frame(encoder, bool(options.add_bos), bool(options.add_eos)),
        min_length=options.min_length,
    )
