"""Pairs of a chosen and a rejected chat, for preference tuning."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph, labelled
from tokenloom.schemas.options.chat import DpoOptions
from tokenloom.schemas.records.chat import PairRecord


@graph(DpoOptions, records=PairRecord)
def dpo(options: DpoOptions) -> Steps:
    """B pairs as [2B, L], all chosen then all rejected: `input_ids`, `attention_mask`, `labels` and `loss_mask`."""
    return [
        nodes.EncodePairs.step(),
        nodes.AsRows.step(),
        *labelled(options, nodes.LabelPairs.step()),
        nodes.IgnoreWith.step(),
    ]
