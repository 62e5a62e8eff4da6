"""Showing the steps each source's first records, so that they can refuse data that may mean two things."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torchdata.nodes import IterableWrapper

from tokenloom.graphs.builder.blueprint import Blueprint
from tokenloom.graphs.builder.chains import Chains
from tokenloom.nodes.core.ledger import MOST_WHILE_READING, Ledger, NoteFaults
from tokenloom.nodes.core.node import Stage, upstream
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import ReadError
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Places, RawRecords
from tokenloom.schemas.plain import plain

_RECORDS, _MOST_BLOCKS, _MOST_PARTS = 64, 8, 32
_OF_IDS = {"megatron", "bin", "npy"}


def check_first_records(blueprint: Blueprint, chains: Chains) -> None:
    """Every rank reads the same ones."""
    for source in chains.sources.values():
        if source.options.transform or {file.format for file in source.files} - _OF_IDS:
            first = _FirstRecords(source.name, blueprint.recipe.keys(), chains)
            for node in reversed(list(upstream(chains.rows_of(source)))):
                if isinstance(node, Stage):
                    node.check_first(first)


def changed_by_own_code(chains: Chains) -> dict[str, Any]:
    """The first records of each source that the user's code filters or changes, as that leaves them."""
    return {
        name: plain([record for record, _ in _FirstRecords(name, (), chains).answers(lambda record: record)])
        for name, own in ((name, source.options) for name, source in chains.sources.items())
        if own.filter or own.transform or {*chains.options.steps} & {*chains.routes[name].on_records}
    }


@dataclass
class _FirstRecords:
    source: str
    given: Collection[str]
    chains: Chains

    def answers(self, ask: Callable[[Any], Any]) -> list[tuple[Any, Place]]:
        source, found = self.chains.sources[self.source], list[tuple[Any, Place]]()
        raw: Any = IterableWrapper(islice(_small_blocks(source), _MOST_PARTS))
        raw.gives = Places if source.indexed else RawRecords
        try:
            with Ledger(NoteFaults(MOST_WHILE_READING)):
                for block in self.chains.records_of(source, raw):
                    answered = each_record(block, ask)
                    found += [pair for pair in zip(answered.values, answered.origins, strict=True) if pair[0] != ""]
                    if len(found) >= _RECORDS:
                        break
        except Exception as error:
            # The run raises any other in its turn. This one has used up the time for retries.
            if isinstance(error, ReadError):
                raise
        return found[:_RECORDS]


def _small_blocks(source: Source[Any]) -> Iterator[Any]:
    """So that a user's function, which may be slow, sees few records."""
    blocks: Iterator[Any] = Indices(source) if source.indexed else Interleave(source, width=1)
    for block in islice(blocks, _MOST_BLOCKS):
        numbers = range(len(block.origins))
        yield from (block.take(list(numbers[at : at + _RECORDS])) for at in numbers[::_RECORDS])
