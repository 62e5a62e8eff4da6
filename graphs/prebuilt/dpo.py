"""Pairs of a chosen and a rejected chat, for preference tuning."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from tokenloom.graphs.builder import build
from tokenloom.graphs.chains import records_of
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.nodes.batch.padded import ignoring_with
from tokenloom.nodes.batch.pairs import LabelPairs
from tokenloom.nodes.chat.consistency import MeanConsistency
from tokenloom.nodes.chat.encoder import ChatEncoder
from tokenloom.nodes.chat.examples import EncodePairs
from tokenloom.nodes.chat.logps_file import LogpsFile
from tokenloom.nodes.core.threads import stop_if_cancelled
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.source import Source
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.chat import DpoOptions
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.records.chat import PairRecord


@graph(DpoOptions, records=PairRecord)
def dpo(options: DpoOptions) -> Loader:
    """B pairs as [2B, L], all chosen then all rejected: `input_ids`, `attention_mask`, `labels` and `loss_mask`."""
    reference = None if options.reference_logps is None else LogpsFile.read(options.reference_logps)
    # The file's sides are found by their ids, so a template must print the date that it printed then.
    dated = reference and reference.chat_date and not options.chat_date and date.fromisoformat(reference.chat_date)
    chats = ChatEncoder(replace(options, chat_date=dated) if dated else options)
    pad_id = chats.encoder.need("pad")
    sources: list[Source[Options]] = []
    mean = MeanConsistency(partial(_unfiltered, sources), chats.kept)

    loader = build(
        options,
        tokenizer=chats.encoder,
        rows=lambda records, source: AsRows(EncodePairs(records, chats, source.options)),
        batches=lambda steps: ignoring_with(LabelPairs(steps, pad_id, options, mean, reference), options.ignore_index),
        fingerprint=chats.fingerprint,
        kept=chats.kept,
    )
    sources += loader.sources.values()
    return loader


def _unfiltered(sources: Iterable[Source[Options]]) -> Iterator[Records]:
    for source in map(copy, sources):
        own = source.options
        source.options = replace(own, filter=None, transform=own.transform and partial(_transformed_if_kept, own))
        for block in records_of(source):
            stop_if_cancelled()
            yield block


def _transformed_if_kept(options: Any, record: Any) -> Any:
    """A transform may count on never seeing what the filter refuses."""
    return options.transform(record) if not options.filter or options.filter(record) else record
