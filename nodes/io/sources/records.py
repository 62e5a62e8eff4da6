"""From a source to its parsed records."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.records.columns import RenameColumns
from tokenloom.nodes.io.records.functions import Filter, Transform
from tokenloom.nodes.io.records.parse import Parse
from tokenloom.nodes.io.sources.indices import Fetch, Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.passes import Block
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.sources.split_field import ChooseSplit
from tokenloom.schemas.items import Places, Records
from tokenloom.schemas.options.common import Options


def records_of(source: Source[Options], raw: BaseNode[Any] | None = None) -> BaseNode[Records]:
    """A source's records, parsed and as the user has changed them: those of `raw`, or else one whole pass."""
    options, node = source.options, _stored_records(source, raw)
    if options.columns:
        node = RenameColumns(node, options.columns)
    node = ChooseSplit(node, source.split_field)
    if options.filter:
        node = Filter(node, options.filter)
    return Transform(node, options.transform) if options.transform else node


def _stored_records(source: Source[Options], raw: BaseNode[Any] | None = None) -> BaseNode[Records]:
    first = _without_other_files(source, raw or (Indices(source) if source.indexed else Interleave(source)))
    if getattr(first, "gives", None) is Places:
        return Fetch(first, source)
    return Parse(first, source.reading.fields, source.options.max_json_depth, source.reading.optional)


def without_left_out(source: Source[Options], raw: BaseNode[Any]) -> BaseNode[Any]:
    """For the places of rows that are fetched late."""
    places = _without_other_files(source, raw)
    return ChooseSplit(places, source.split_field) if source.split_field.is_column_of(source.index) else places


def _without_other_files(source: Source[Options], raw: BaseNode[Any]) -> BaseNode[Any]:
    return DropOtherSplits(raw) if source.left_out else raw


class DropOtherSplits(Map[Block, Block]):
    """It follows the shuffle, so that the other records keep their order."""

    costly = False

    def apply(self, item: Block) -> Block:
        origins = item.origins.compact()
        kept = np.flatnonzero(np.array([not file.left_out for file in origins.files])[origins.numbers]).tolist()
        count("dropped/other_split", len(item.origins) - len(kept))
        return item.take(kept)


def with_all_fields(source: Source[Options]) -> Source[Options]:
    """A copy that also decodes the fields that the graph does not read."""
    return source.read_as(replace(source.reading, fields=None))


def whole_records(source: Source[Options]) -> Iterator[Any]:
    """As they are stored, with all their fields."""
    return (record for block in _stored_records(with_all_fields(source)) for record in block.values)


def first_fields(source: Source[Options]) -> Collection[str]:
    """The names of the first stored record's fields. No row of a table is read for them."""
    if source.has_index:
        return FORMATS[source.files[0].format].table(source.files[0], source.reading).columns
    with uncounted(silent=True):
        return next((record for record in whole_records(source) if isinstance(record, dict)), ())
