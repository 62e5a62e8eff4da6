"""The mean of the pairs' consistency scores."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.items import Records
from tokenloom.schemas.records.chat import ConsistencyRecord

MEAN = "consistency_mean"
RecordsOf = Callable[[Source[Any]], Iterable[Records]]
_SCORED = RecordSchema(ConsistencyRecord)


def consistency_of(record: Any) -> float | None:
    score: float | None = _SCORED.one(record).get("consistency")
    return score


def mean_consistency(sources: Mapping[str, Source[Any]], records_of: RecordsOf) -> float:
    """It reads all the records."""
    blocks = (each_record(block, consistency_of) for block in _unfiltered(sources.values(), records_of))
    scores = [score for block in blocks for score in block.values if score is not None]
    if not scores:
        remedy = "Add that field, or pass consistency=None."
        raise DataError('no pair has a "consistency"', remedy, kind="missing_field", field="consistency")
    return math.fsum(scores) / len(scores)


def _unfiltered(sources: Iterable[Source[Any]], records_of: RecordsOf) -> Iterator[Records]:
    for source in map(copy, sources):
        own = source.options
        source.options = replace(own, filter=None, transform=own.transform and partial(_transformed_if_kept, own))
        yield from records_of(source)


def _transformed_if_kept(options: Any, record: Any) -> Any:
    """A transform may count on never seeing what the filter refuses."""
    return options.transform(record) if not options.filter or options.filter(record) else record
