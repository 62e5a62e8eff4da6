"""The steps that each source goes through, and the fields that they need of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice, takewhile
from operator import or_
from typing import Any, NamedTuple

from tokenloom.graphs.builder.context import Context
from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.io.records.columns import ABSENT, value_at
from tokenloom.nodes.io.sources.records import whole_records
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.sources.spread import spread_over
from tokenloom.nodes.io.storage.split_names import SPLIT_FIELDS
from tokenloom.schemas.errors import IdleOptionError, OptionError, printable
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.parsing import unknown
from tokenloom.schemas.reading import Reading
from tokenloom.schemas.records.fields import top_level

_RECORDS_TRIED = 20_000
_MOST_NAMES = 50
Declared = Mapping[GraphStep, Declaration]
"""Some steps in their order."""


class Route(NamedTuple):
    declared: Declared
    record_tokens: int | None = None
    """The tokens in each record, if they are rows as they are."""

    @property
    def steps(self) -> list[GraphStep]:
        return list(self.declared)

    @property
    def on_records(self) -> list[GraphStep]:
        """The first steps, which take records and give records."""
        return list(takewhile(lambda step: step.gives in (Records, None) and Records in step.takes, self.declared))

    @property
    def only_fetches(self) -> bool:
        return self.record_tokens is not None and len(self.declared) == 1

    @property
    def by_record(self) -> bool:
        """Whether each row depends on nothing but its own record."""
        return all(issubclass(step.node, Map) or own.by_record for step, own in self.declared.items())


def route_of(source: Source[Any], declared: Declared, required: Sequence[GraphStep], context: Context) -> Route:
    """A source of ready rows leaves out the steps that would make rows, unless one of them is `required`."""
    steps, first = list(declared), Route(declared).on_records
    for place, marker in enumerate(declared.values()):
        if marker.shortcut and (shortcut := marker.shortcut(source)):
            for step in set(steps[len(first) : place]) & set(required):
                raise OptionError(
                    f"Source {source.name!r} holds ready rows, which would pass by {step.name}. Make it a step that "
                    "takes Records, Row or Step, or read raw text."
                )
            own = shortcut.step.declaration(context.offer_to(shortcut.step, source.options, source))
            known = {**declared, shortcut.step: replace(own, reading=marker.reading)}
            return Route({step: known[step] for step in (*first, shortcut.step, *steps[place + 1 :])}, shortcut.tokens)
    return Route({step: own for step, own in declared.items() if not own.shortcut})


def reading_for(source: Source[Any], declared: Declared) -> Reading:
    """Only the fields that the steps list are decoded, unless one of them, or a user's function, may look at any."""
    needs = [own.reading or Reading() for step, own in declared.items() if own.reading or Records in step.takes]
    needs += [Reading()] if source.options.filter or source.options.transform else []
    reading = reduce(or_, needs, replace(source.reading, fields=()))
    if reading.fields is not None:
        added = tuple(name for name in SPLIT_FIELDS if name not in reading.fields)
        reading = replace(reading, fields=reading.fields + added, optional=reading.optional + added)
    return _in_their_names(reading, source)


def _in_their_names(reading: Reading, source: Source[Any]) -> Reading:
    """`reading` lists the fields by the names that the graph knows."""
    columns = source.options.columns
    if not columns or reading.fields is None:
        return reading
    for ours in (name for name in columns if name not in reading.fields):
        if columns[ours] in reading.fields:
            problem = f'Our name comes first: write {{"{columns[ours]}": "{ours}"}}.'
        else:
            problem = unknown("field of this graph", ours, reading.fields)
        raise OptionError(f"columns of source {source.name!r}: {problem}")

    def theirs(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(field for name in names for field in (top_level(columns[name]) if name in columns else [name]))

    fields, main = tuple(dict.fromkeys(theirs(reading.fields))), reading.main and theirs(reading.main)
    return replace(reading, fields=fields, main=main, optional=theirs(reading.optional))


def check_columns(source: Source[Any]) -> None:
    """Reads until it has met each of the data's names, which the first record mostly has."""
    columns = source.options.columns or {}
    missing, seen, tried = dict(columns), set[str](), 0
    if not missing:
        return
    with uncounted(silent=True):
        blocks = spread_over(source.files, source.reading)
        for record in islice((one for block, _ in blocks for one in block.values), _RECORDS_TRIED):
            missing = {ours: name for ours, name in missing.items() if value_at(record, name) is ABSENT}
            tried += 1
            if not missing:
                return
        for record in islice(whole_records(source), _MOST_NAMES):
            seen.update(map(str, record) if isinstance(record, dict) else ())
    ours, name = next(iter(missing.items()))
    problem = unknown("field", name, sorted(seen)[:_MOST_NAMES])
    if ours in seen:
        problem += f' Our name comes first: write {{"{name}": "{ours}"}}.'
    if tried < _RECORDS_TRIED:
        raise OptionError(printable(f"columns of source {source.name!r}: {problem}"))
    problem += " Leave it out or, if only a few records have it, rename it in a transform."
    raise IdleOptionError(printable(f"columns, in {tried:,} records from all over source {source.name!r}: {problem}"))
