"""Single answers with a verdict, for KTO (Ethayarajh et al., 2024)."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph, labelled
from tokenloom.schemas.options.chat import KtoOptions
from tokenloom.schemas.records.chat import VerdictRecord


@graph(KtoOptions, records=VerdictRecord)
def kto(options: KtoOptions) -> Steps:
    """B answers as [B, L]: `input_ids`, `attention_mask`, `labels` and `loss_mask`, and their verdicts, `desirable`."""
    # The KL term needs other prompts in a batch, so the answers of one record must not stay together.
    rows = nodes.AsShuffledRows if options.shuffle else nodes.AsRows
    return [
        nodes.EncodeVerdicts.step(),
        rows.step(),
        *labelled(options, nodes.LabelVerdicts.step()),
        nodes.IgnoreWith.step(),
    ]
