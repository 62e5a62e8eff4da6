"""From a saved state to the position at which an assembly goes on."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from tokenloom.graphs.assembly import Assembly, assemble
from tokenloom.graphs.blueprint import Blueprint
from tokenloom.graphs.state.changes import move_cursors, note_row_length, why_rows_keep_their_length
from tokenloom.graphs.state.differences import differences, mix_differences
from tokenloom.graphs.state.equivalents import (
    accept_an_added_stop,
    forget_idle_options,
    take_steps_from,
    was_joined_by_hand,
    with_guessed_keys,
    without_mappers,
)
from tokenloom.graphs.state.fingerprint import defaults_of
from tokenloom.graphs.state.move_back import move_back
from tokenloom.graphs.state.saved import read_header, read_progress
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.io.sources.index import holdout_key
from tokenloom.nodes.stream.progress import Progress
from tokenloom.schemas.errors import StateError, printable
from tokenloom.schemas.geometry import GEOMETRY
from tokenloom.schemas.state import READING, Header, SourcePrint


class Resumed(NamedTuple):
    assembly: Assembly
    progress: Progress
    sources: dict[str, SourcePrint]
    """Those that the state knows, with what they were cut by."""
    kept: dict[str, Any]


def resumed(blueprint: Blueprint, assembly: Assembly, state: Mapping[str, str]) -> Resumed:
    """It changes nothing, and refuses a state of another stream. Where `assembly` cannot serve, it makes another."""
    header, names = read_header(state), assembly.chains.sources
    known = {name: source for name, source in header.fingerprint.sources.items() if name in names}
    by_hand = was_joined_by_hand(header, blueprint)
    readings = {name: source.reading for name, source in known.items() if by_hand or source.reading < READING}
    whole = {name for name, source in known.items() if source.whole_folders}
    made_for = assembly.chains.geometry, {name for name in names if names[name].whole_folders}
    if readings or (header.geometry, whole) != made_for:
        assembly = assemble(blueprint, header.geometry, whole)
    unsure = with_guessed_keys(header, blueprint) if by_hand else set()
    if by_hand:
        take_steps_from(assembly, header)
    if readings:
        forget_idle_options(assembly, blueprint, header)
        accept_an_added_stop(assembly, header)
    progress, sources = _carried_over(assembly, header, state)
    if by_hand:
        log.warning(
            "The state does not say which nodes made it. These steps are taken to be the same. "
            "If the log says that rows repeat, check that they are."
        )
        progress["lanes"] = without_mappers(progress["lanes"])
        rows = progress["row"] * assembly.chains.layout.together
        progress["tokens"] = progress["tokens"] or rows * assembly.lane_maker.budget.row_tokens
    if any(reading < READING for reading in readings.values()):
        log.warning("The state is from a release that read some records wrongly. The run goes on with today's reading.")
    if readings:
        assembly.cut_sources_as(sources)
        with _holding(blueprint.kept, header.kept):
            move_back(assembly, progress, readings, not by_hand, unsure)
    _tell_of_other_holdouts(assembly)
    return Resumed(assembly, progress, sources, header.kept)


def _tell_of_other_holdouts(assembly: Assembly) -> None:
    """A loader that is made apart from the run knows nothing of its state, and goes by the files' own names."""
    chains = assembly.chains
    if not chains.geometry.holdout_by_path or chains.options.subset != "train":
        return
    for name, source in chains.sources.items():
        keys = ({holdout_key(file, geometry) for geometry in (chains.geometry, GEOMETRY)} for file in source.files)
        if source.options.holdout % 1 and any(len(both) > 1 for both in keys):
            remedy = (
                'Validate with this loader\'s validation(): a new one with subset="validation" picks other records.'
            )
            log.warning("%s", printable(f"Source {name!r} keeps the holdout that it began with. {remedy}"))


@contextmanager
def _holding(kept: dict[str, Any], saved: Mapping[str, Any]) -> Iterator[None]:
    before = dict(kept)
    kept.update(saved)
    try:
        yield
    finally:
        kept.clear()
        kept.update(before)


def _carried_over(
    assembly: Assembly, header: Header, state: Mapping[str, str]
) -> tuple[Progress, dict[str, SourcePrint]]:
    """To the mix and the row length that the assembly has."""
    saved, now, maker = header.fingerprint, assembly.fingerprint, assembly.lane_maker
    changes = [change for change, _ in mix_differences(saved, now, math.inf)]
    lengths = saved.options.get("seq_len"), now.options.get("seq_len")
    if causes := _causes(assembly, header, bool(changes), lengths[0] != lengths[1]):
        raise StateError(f"The state does not fit this loader: {'; '.join(causes)}.")
    progress, sources = read_progress(state, assembly.chains.layout.own_lanes), dict(saved.sources)
    if changes and maker.shares_feeds:
        move_cursors(progress, state, replace(maker, known=sources).fit)
    if lengths[0] != lengths[1]:
        note_row_length(progress, saved.options["seq_len"])
        changes.append(f"seq_len was {lengths[0]} and is {lengths[1]}")
        sources = {name: one.model_copy(update={"span": one.span or lengths[0]}) for name, one in sources.items()}
    for change in changes:
        log.warning("%s", printable(f"The run goes on after {progress['tokens']:,} tokens with a change: {change}."))
    return progress, sources


def _causes(assembly: Assembly, header: Header, other_mix: bool, other_length: bool) -> list[str]:
    options = assembly.chains.options
    allowed, defaults = options.allow_changes, defaults_of(options)
    if causes := list(differences(header.fingerprint, assembly.fingerprint, allowed, defaults, header.tokens)):
        return causes
    rows, ahead = assembly.chains.layout.global_batch, options.skipped(header.step, sys.maxsize)
    if ahead and header.global_batch not in (None, rows):
        return [
            f"its steps had {header.global_batch} rows and now have {rows}, so skip_steps would name other rows. Keep "
            "the old size until they are passed or, if you mean steps of the new size, first save a state without them"
        ]
    if other_length and (why := why_rows_keep_their_length(assembly.chains)):
        return [f'seq_len can change only for concat packing, and {why}. Start a new run for another "seq_len"']
    if other_mix and any(isinstance(node, Window) for node in upstream(assembly.lane_maker.rough().only_lane())):
        return ["the mix changed, but this graph holds a window of rows from the old mix, which would be lost"]
    return []
