"""Letting a run go on with files that were added to its sources.

A state is first resumed on its own files alone. The added ones then join each source as one more lot.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenloom.graphs.builder.assembly import Assembly, Host, assemble
from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.graphs.state.listings import Match, matched, news_of
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.nodes.stream.lots import joined_by_a_lot
from tokenloom.nodes.stream.turns import GROWN
from tokenloom.schemas.errors import StateError, printable
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.position import Position
from tokenloom.schemas.state import Header

_MOST_UNEVEN = 0.1
_AS_A_SOURCE = 'Make the added files a source of their own, and add "sources" to allow_changes.'


class Sorted(NamedTuple):
    assembly: Assembly
    """With the state's files, in its lots."""
    added: Mapping[str, Sequence[DataFile]]
    faults: Mapping[str, str]
    """By source, how its files differ in a way that is refused."""


def with_the_states_files(assembly: Assembly, header: Header, adds_files: bool) -> Sorted:
    chains, listings, added, faults = assembly.chains, {}, dict[str, Sequence[DataFile]](), {}
    for name, source in chains.sources.items():
        saved, now = header.fingerprint.sources.get(name), assembly.fingerprint.sources[name]
        if saved is None or (saved.digest, saved.added) == (now.digest, now.added):
            continue
        match = matched(saved, source.files)
        if fault := _fault_of(match, chains.options.allow_changes if adds_files else None, bool(saved.added)):
            is_chosen = "is gone" in fault and not all(group.is_read for group in source.file_groups)
            faults[name] = fault + ", and its folder has files that are not of the split that is read" * is_chosen
            continue
        listings[name] = source.selection.of(match.old, match.root, saved.added)
        if match.added:
            added |= {name: match.added} if adds_files else {}
            # Adding a file to a dataset on the Hub makes another commit.
            saved.options |= {key: now.options[key] for key in saved.options.keys() & now.options.keys() & {"revision"}}
    return Sorted(_with(assembly, listings) if listings else assembly, added, faults)


def _fault_of(match: Match, allowed: Collection[str] | None, has_grown: bool) -> str | None:
    """`allowed` is None where added files are to stay out."""
    if match.fault:
        return f"({match.fault})"
    if not match.added:
        return None if has_grown else "(their order differs)"
    if allowed is None:
        return None
    if "files" not in allowed:
        return f'({news_of(match)}; to go on, add "files" to allow_changes)'
    if _access_to(match.old) != _access_to([*match.old, *match.added]):
        return f"({news_of(match)}). The old ones have an index, and not all of these. {_AS_A_SOURCE[:-1]}"
    return None


def _access_to(files: Sequence[DataFile]) -> tuple[bool, bool]:
    formats = [FORMATS[name] for name in {file.format for file in files}]
    return all(one.indexed for one in formats), all(one.has_table for one in formats)


def _with(assembly: Assembly, changed: Mapping[str, Selection]) -> Assembly:
    chains = assembly.chains
    listings = {name: changed.get(name) or source.selection.copied() for name, source in chains.sources.items()}
    return assemble(assembly.blueprint, chains.geometry, chains.whole_folders, host=Host(listings))


def grown(assembly: Assembly, position: Position, added: Mapping[str, Sequence[DataFile]]) -> tuple[Assembly, Position]:
    if position.row and (window := assembly.chains.window_after_mix):
        later = "and add the new ones to a state that was saved at an epoch's end"
        remedy = f"Go on with the old files, {later if assembly.chains.epochs.rewind else 'or start a new run'}."
        raise StateError(f"Files cannot join here, since {window.name} holds a window of mixed rows. {remedy}")
    known, listings = assembly.fingerprint_of_run(with_cuts=True).sources, {}
    for name, files in added.items():
        old = assembly.chains.sources[name].selection
        listings[name] = old.of([*old.files, *files], old.root, [*old.added, len(files)])
    larger = _with(assembly, listings).following(known, assembly.kept.known)
    _refuse_uneven_lanes(larger.lane_maker)
    sizes = {name: larger.lane_maker.tokens_by_lot(name) for name in added}
    lanes = {}
    for number, lane in position.lanes.items():
        cursors = {name: joined_by_a_lot(at, sizes[name]) if name in sizes else at for name, at in lane.cursors.items()}
        turns: Mapping[str, Any] = {**lane.turns, GROWN: True} if lane.has_begun else lane.turns
        lanes[number] = lane._replace(cursors=cursors, turns=turns)
    for name, files in added.items():
        change = f"source {name!r} gains {len(files):,} file(s), such as {files[0].url}"
        change += ". Their holdout joins its validation" * bool(larger.chains.sources[name].options.holdout)
        log.warning("%s", printable(f"The run goes on after {position.tokens:,} tokens with a change: {change}."))
    return larger, position._replace(lanes=lanes)


def _refuse_uneven_lanes(maker: LaneMaker) -> None:
    """A union keeps a small source in few lanes. If those grew much longer, the others would repeat their records."""
    fit = maker.fit
    if maker.weights or not fit.strands:
        return
    lengths, gains = np.zeros(fit.strands), {}
    for name, shares in fit.shares.items():
        first, *later = (tokens * maker.chains.sources[name].options.passes for tokens in maker.tokens_by_lot(name))
        own = np.array([fit.share_in(name, strand) is not None for strand in range(fit.strands)]) / shares
        lengths, gains[name] = lengths + own * (first + sum(later)), own * sum(later)
    if np.ptp(np.sum(list(gains.values()), axis=0)) > _MOST_UNEVEN * lengths.mean():
        name = max(gains, key=lambda name: np.ptp(gains[name]))
        raise StateError(
            f"Source {name!r} began small, so this union has it in {fit.shares[name]} of each {fit.strands} lanes. The "
            f"other lanes would repeat their records while those read the added files. {_AS_A_SOURCE}"
        )
