"""The loader of the Focused Transformer and LongLLaMA (Tworkowski et al., 2023)."""

from collections.abc import Mapping

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.ranks import place_of
from tokenloom.graphs.registry import graph
from tokenloom.nodes.focused.fields import TokenizeFields, fields_read
from tokenloom.nodes.focused.linear import LinearPack
from tokenloom.nodes.focused.pad import PadDocuments
from tokenloom.nodes.focused.shifted import ShiftTargets
from tokenloom.nodes.focused.slots import SlotPack
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.shares import Lane
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.reading import Reading
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Records, Row
from tokenloom.schemas.options.focused import FocusedOptions
from tokenloom.schemas.records.document import text_record
from tokenloom.schemas.records.field_list import SOURCE_FIELD


@graph(FocusedOptions, records=text_record("text"))
def focused(options: FocusedOptions) -> Loader:
    """Documents packed linearly or doc-aware. A batch has `input_tokens`, `target_tokens` and `loss_masks`, shifted."""
    encoder = Encoder.of(options)
    seq_len, slot_rows, keep_tail = options.seq_len, options.slot_rows, not options.drop_last
    global_batch = _global_batch(options) if options.doc_aware else 0
    files: dict[tuple[str, str], DataFile] = {}

    def rows(records: BaseNode[Records], source: Source[FocusedOptions]) -> BaseNode[Row]:
        mix_name = source.name if isinstance(options.data, Mapping) else None
        documents = TokenizeFields(records, encoder, source.options, mix_name)
        if not options.doc_aware:
            return LinearPack(documents, seq_len, keep_tail)
        # Padding comes before the mix, so that it counts toward its source.
        whole = AsRows(documents)
        return PadDocuments(whole, slot_rows * seq_len, options.pad_id) if options.pad_documents else whole

    def slots(documents: BaseNode[Row], lane: Lane) -> BaseNode[Row]:
        return SlotPack(documents, seq_len, global_batch // slot_rows // lane.of, slot_rows, files, keep_tail)

    loader = build(
        options,
        tokenizer=encoder,
        reading=lambda own: Reading(fields=fields_read(own), optional=(SOURCE_FIELD,)),
        rows=rows,
        mix_by="tokens" if options.doc_aware else "rows",
        lane=slots if options.doc_aware else None,
        together=slot_rows,
        fingerprint={"the global batch size": global_batch} if options.doc_aware else None,
        batches=lambda steps: ShiftTargets(steps, seq_len, options.pad_id),
    )
    files.update({(file.source, file.name): file for source in loader.sources.values() for file in source.files})
    return loader


def _global_batch(options: FocusedOptions) -> int:
    """The rows of a step over all ranks, once it is sure that each slot will keep its rank and place."""
    rows = options.batch_size * place_of(options)[1]
    slots = rows // options.slot_rows
    if slots % options.lane_count:
        raise OptionError(
            f"lanes={options.lane_count} must divide the {slots} slots of a global batch of {rows} rows. "
            "The number of ranks always does."
        )
    if (options.epoch_size or 0) % rows:
        raise OptionError(
            f"epoch_size={options.epoch_size} must be a multiple of the global batch of {rows} rows, since doc-aware "
            "packing moves all slots at each step."
        )
    return rows
