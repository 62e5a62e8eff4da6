"""Documents packed into rows, for causal language modelling."""

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.nodes.batch.packed import LabelPacked
from tokenloom.nodes.pack.best_fit import BestFitPack
from tokenloom.nodes.pack.concat import ConcatPack
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.reading import Reading
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.tokenize import Frame, Tokenize, document_frame
from tokenloom.schemas.items import Documents, Records, Row
from tokenloom.schemas.options.pretrain import PretrainOptions
from tokenloom.schemas.records.document import IdsRecord, text_record
from tokenloom.schemas.records.fields import top_level


@graph(PretrainOptions, records=text_record("text") | IdsRecord)
def pretrain(options: PretrainOptions) -> Loader:
    """Text or ready ids, packed into rows of `seq_len`. A batch has `input_ids`, `labels` and `position_ids`."""
    encoder = None if options.tokenizer is None else Encoder.of(options)
    eos_id = encoder.eos_id if encoder and options.eos_id is None else options.eos_id
    pad_id = encoder.pad_id if encoder else eos_id

    def rows(records: BaseNode[Records], source: Source[PretrainOptions]) -> BaseNode[Row]:
        documents = tokenized(records, source.options, encoder)
        if options.packing == "best_fit":
            return BestFitPack(documents, options.seq_len, source.shuffle_key("bins"))
        return ConcatPack(documents, options.seq_len)

    return build(
        options,
        tokenizer=encoder,
        # Where a flat file has no known EOS, its records are whole rows, so that no row shows a false boundary.
        reading=lambda own: Reading(fields=top_level(own.text_field, "input_ids"), eos_id=eos_id, span=own.seq_len),
        rows=rows,
        batches=lambda steps: LabelPacked.of(steps, options.seq_len, pad_id or 0, options),
    )


def tokenized(records: BaseNode[Records], options: PretrainOptions, encoder: Encoder | None) -> BaseNode[Documents]:
    return Tokenize(
        records,
        encoder,
        options.text_field,
        text_frame=_frame(options, encoder, options.add_bos, options.add_eos is not False) if encoder else None,
        ids_frame=_frame(options, encoder, bool(options.add_bos), bool(options.add_eos)),
        min_length=options.min_length,
    )


def _frame(options: PretrainOptions, encoder: Encoder | None, add_bos: bool | None, add_eos: bool) -> Frame:
    own_eos = [options.eos_id] if add_eos and options.eos_id is not None else []
    start, end = document_frame(encoder, add_bos, add_eos and not own_eos)
    return start, end + own_eos
