"""Refusing, before the first batch, a source whose first records can mean two things."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torchdata.nodes import IterableWrapper

from tokenloom.graphs.blueprint import Blueprint
from tokenloom.graphs.chains import Chains
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.sources.faults_met import MOST_WHILE_READING, NoteFaults
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.records import records_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.tokens.spelt import Spelt
from tokenloom.schemas.errors import OptionError, ReadError, printable
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Places, RawRecords

_RECORDS, _MOST_BLOCKS, _MOST_PARTS = 64, 8, 32
_SEPARATORS = 2
"""So many records that are a special token and nothing else are no accident."""
_OF_IDS = {"megatron", "bin", "npy"}


def check_first_records(blueprint: Blueprint, chains: Chains) -> None:
    """Every rank reads the same ones."""
    encoder, is_given = blueprint.encoder, "special_tokens" in blueprint.recipe
    for source in chains.sources.values():
        if encoder and encoder.special_tokens == "text" and encoder.special and not is_given:
            _refuse_spelt_tokens(source, _first("text_of", source, chains), encoder.spelt)
        _refuse_other_positions(source, _first("misfits", source, chains))


def _refuse_spelt_tokens(source: Source[Any], texts: list[tuple[str, Place]], spelt: Spelt) -> None:
    found = [(match, place) for text, place in texts if (match := spelt.find(text))]
    separators = sum(match[0] == match.string.strip() for match, _ in found)
    if 2 * len(found) > len(texts) or separators >= _SEPARATORS:
        match, (file, position) = found[0]
        problem = f"{len(found)} of the first {len(texts)} texts of source {source.name!r} spell a special token"
        remedy = 'Pass special_tokens="parse" if they mean the token, or special_tokens="text" to learn its spelling.'
        raise OptionError(printable(f"{file.describe(position)}: {problem}, here {match[0]}. {remedy}"))


def _refuse_other_positions(source: Source[Any], misfits: list[tuple[bool, Place]]) -> None:
    """Another tokenizer makes some texts longer and others shorter, so far from all show it."""
    places = [place for is_one, place in misfits if is_one]
    if 4 * len(places) > len(misfits):
        problem = f"{len(places)} of the first {len(misfits)} records of source {source.name!r} have a split_pos"
        remedy = "Pass the tokenizer and the special_tokens that the positions were made with, or make them again."
        raise OptionError(printable(f"{places[0][0].describe(places[0][1])}: {problem} past their end. {remedy}"))


def _first(method: str, source: Source[Any], chains: Chains) -> list[tuple[Any, Place]]:
    """What a step's method of that name says of the first records, as the step gets them. "" is no answer."""
    route, answers = chains.routes[source.name], list[tuple[Any, Place]]()
    steps = [step for step in route.steps if hasattr(step.node, method)]
    if not steps or ({file.format for file in source.files} <= _OF_IDS and not source.options.transform):
        return []
    ask = getattr(steps[0].trial(chains.supply.to(steps[0], source)), method)
    raw: Any = IterableWrapper(islice(_small_blocks(source), _MOST_PARTS))
    raw.gives = Places if source.indexed else RawRecords
    try:
        with Ledger(NoteFaults(MOST_WHILE_READING)):
            for block in chains.joined(records_of(source, raw), route.on_records, source):
                answered = each_record(block, ask)
                answers += [pair for pair in zip(answered.values, answered.origins, strict=True) if pair[0] != ""]
                if len(answers) >= _RECORDS:
                    break
    except Exception as error:
        # The run raises any other in its turn. This one has used up the time for retries.
        if isinstance(error, ReadError):
            raise
    return answers[:_RECORDS]


def _small_blocks(source: Source[Any]) -> Iterator[Any]:
    """So that a user's function, which may be slow, sees few records."""
    blocks: Iterator[Any] = Indices(source) if source.indexed else Interleave(source, width=1)
    for block in islice(blocks, _MOST_BLOCKS):
        numbers = range(len(block.origins))
        yield from (block.take(list(numbers[at : at + _RECORDS])) for at in numbers[::_RECORDS])
