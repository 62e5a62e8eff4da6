"""The loader of the Focused Transformer and LongLLaMA (Tworkowski et al., 2023)."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.focused import FocusedOptions
from tokenloom.schemas.records.document import text_record


@graph(FocusedOptions, records=text_record("text"))
def focused(options: FocusedOptions) -> Steps:
    """Documents packed linearly or doc-aware. A batch has `input_tokens`, `target_tokens` and `loss_masks`, shifted."""
    keep_tail = not options.drop_last
    if not options.doc_aware:
        return [nodes.TokenizeFields.step(), nodes.LinearPack.step(keep_tail=keep_tail), nodes.ShiftTargets.step()]
    return [
        nodes.TokenizeFields.step(),
        nodes.AsRows.step(),
        # Padding comes before the mix, so that it counts toward its source.
        *([nodes.PadDocuments.step(multiple=options.slot_rows * options.seq_len)] if options.pad_documents else []),
        nodes.SlotPack.step(slot_rows=options.slot_rows, keep_tail=keep_tail),
        nodes.ShiftTargets.step(),
    ]
