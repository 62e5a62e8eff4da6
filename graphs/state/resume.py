"""From a saved state to the position at which an assembly goes on."""

import math
from collections.abc import Mapping
from functools import cache

from tokenloom.graphs.builder.assembly import Assembly, assemble
from tokenloom.graphs.builder.chains import Chains
from tokenloom.graphs.builder.fit import Fit
from tokenloom.graphs.plan.stepping import Reached, Stepping
from tokenloom.graphs.state.equivalents import (
    accept_an_added_stop,
    forget_idle_options,
    take_steps_from,
    was_joined_by_hand,
    with_guessed_keys,
)
from tokenloom.graphs.state.fingerprint import defaults_of, differences, mix_differences
from tokenloom.graphs.state.growth import grown, with_the_states_files
from tokenloom.graphs.state.migrate import without_mappers
from tokenloom.graphs.state.move_back import moved_back
from tokenloom.graphs.state.saved import lanes_in, read_header, read_position
from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.sources.index import holdout_key
from tokenloom.schemas.errors import StateError, printable
from tokenloom.schemas.geometry import GEOMETRY
from tokenloom.schemas.position import CUT_AT, CursorPosition, Position, marks_of, state_of
from tokenloom.schemas.ramp import NEVER, Ramp
from tokenloom.schemas.rows import Rows
from tokenloom.schemas.state import READING, Header


def resumed(assembly: Assembly, state: Mapping[str, str], adds_files: bool) -> tuple[Assembly, Position]:
    """It changes nothing, and refuses a state of another stream. The assembly must not be running."""
    blueprint, header, names = assembly.blueprint, read_header(state), assembly.chains.sources
    known = {name: source for name, source in header.fingerprint.sources.items() if name in names}
    by_hand = was_joined_by_hand(header, blueprint)
    readings = {name: source.reading for name, source in known.items() if by_hand or source.reading < READING}
    whole = {name for name, source in known.items() if source.whole_folders}
    if (header.geometry, whole) != (assembly.chains.geometry, assembly.chains.whole_folders):
        assembly = assemble(blueprint, header.geometry, whole)
    assembly, added, faults = with_the_states_files(assembly, header, adds_files)
    unsure = with_guessed_keys(header, blueprint) if by_hand else set()
    if by_hand:
        take_steps_from(assembly, header)
    if readings:
        forget_idle_options(assembly, blueprint, header)
        accept_an_added_stop(assembly, header)
    assembly, position = _carried_over(assembly, header, state, faults)
    if by_hand:
        log.warning(
            "The state does not say which nodes made it. These steps are taken to be the same. "
            "If the log says that rows repeat, check that they are."
        )
        position = position.with_marks(lambda marks: marks_of(without_mappers(state_of(marks))))
        rows = position.row * assembly.chains.layout.together
        position = position._replace(tokens=position.tokens or rows * assembly.lane_maker.budget.row_tokens)
    if any(reading < READING for reading in readings.values()):
        log.warning("The state is from a release that read some records wrongly. The run goes on with today's reading.")
    if readings:
        position = moved_back(assembly, position, readings, not by_hand, unsure)
    _tell_of_other_holdouts(assembly)
    return grown(assembly, position, added) if added else (assembly, position)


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


def _carried_over(
    assembly: Assembly, header: Header, state: Mapping[str, str], files: Mapping[str, str]
) -> tuple[Assembly, Position]:
    """To the mix and the row length that the assembly has."""
    saved, now, layout = header.fingerprint, assembly.fingerprint, assembly.chains.layout
    changes = [change for change, _ in mix_differences(saved, now, math.inf)]
    other_mix, before, seq_len = bool(changes), saved.options.get("seq_len"), now.options.get("seq_len")
    if causes := _causes(assembly, header, other_mix, before != seq_len, files):
        raise StateError(printable(f"The state does not fit this loader: {'; '.join(causes)}."))
    position, sources = read_position(state, layout.own_lanes, layout.rank, layout.world_size), saved.sources
    if before != seq_len:
        changes.append(f"seq_len was {before} and is {seq_len}")
        sources = {name: one.model_copy(update={"span": one.span or before}) for name, one in sources.items()}
    assembly = assembly.following(sources, header.kept)
    if other_mix and assembly.lane_maker.shares_feeds:
        position = _with_moved_cursors(position, state, assembly.lane_maker.fit)
    if before != seq_len:
        # A cursor that has not run since an earlier change keeps the length from before that one.
        position = position.with_marks(lambda marks: ({CUT_AT: before} | (marks[0] or {}), *marks[1:]))
    for change in changes:
        log.warning("%s", printable(f"The run goes on after {position.tokens:,} tokens with a change: {change}."))
    return assembly, position


def _causes(
    assembly: Assembly, header: Header, other_mix: bool, other_length: bool, files: Mapping[str, str]
) -> list[str]:
    options = assembly.chains.options
    allowed, defaults = options.allow_changes, defaults_of(options)
    if causes := list(differences(header.fingerprint, assembly.fingerprint, allowed, defaults, header.tokens, files)):
        return causes
    if why := _why_other_rows_are_skipped(assembly, header):
        return [
            f"{why}, so skip_steps would name other rows. Keep the old size until they are passed or, if you mean "
            "steps of the new size, first save a state without them"
        ]
    if other_length and (why := _why_rows_keep_their_length(assembly.chains)):
        return [f'seq_len can change only for concat packing, and {why}. Start a new run for another "seq_len"']
    if other_mix and assembly.chains.window_after_mix:
        return ["the mix changed, but this graph holds a window of rows from the old mix, which would be lost"]
    return []


def _why_other_rows_are_skipped(assembly: Assembly, header: Header) -> str | None:
    options, now = assembly.chains.options, assembly.chains.layout.global_sizes
    if header.global_batch is None or not options.skipped(header.step, NEVER):
        return None
    before, row_tokens = Ramp.of(header.global_batch), assembly.lane_maker.budget.row_tokens
    start = Reached(header.step, header.step, header.tokens)
    last = Stepping(before, row_tokens, False).through(start, NEVER, options.skip_steps[-1]).tokens
    for tokens in sorted({header.tokens, *(tokens for tokens, _ in (*before.points, *now.points))}):
        if header.tokens <= tokens <= last and before.at(tokens) != now.at(tokens):
            where = f" from {tokens:,} tokens on" * (tokens > header.tokens)
            return f"its steps had {before.at(tokens)} rows{where} and now have {now.at(tokens)}"
    return None


def _why_rows_keep_their_length(chains: Chains) -> str | None:
    """None if each source's rows come from a packer that can go on at the graph's new `seq_len`."""
    for route in chains.routes.values():
        if on_blocks := [step.name for step in route.steps if step.takes == (Rows,)]:
            return f"its rows pass through {on_blocks[0]}"
        packer = next((step for step in reversed(route.steps) if not issubclass(step.node, Map)), None)
        if packer is None or not route.declared[packer].changes_length or "seq_len" in packer.keywords:
            return f"its rows come from {packer.name if packer else 'a node of its own'}"
    return f"its rows pass through {chains.lane_steps[0].name}" if chains.lane_steps else None


def _with_moved_cursors(position: Position, state: Mapping[str, str], fit: Fit) -> Position:
    """Gives each lane the cursors that it draws on under `fit`. In a union, another lane may have held them."""

    @cache
    def everywhere() -> dict[tuple[str, int], CursorPosition]:
        lanes = read_position(state, lanes_in(state)).lanes.values()
        return {(name, one.share): one for lane in lanes for name, one in lane.cursors.items()}

    lanes = dict(position.lanes)
    for number, lane in ((number, lane) for number, lane in position.lanes.items() if lane.has_begun):
        cursors = dict(lane.cursors)
        for name in fit.shares.keys() & lane.tallies.keys():
            share, cursor = fit.share_in(name, number), cursors.pop(name, None)
            if share is None:
                continue
            if cursor is None or cursor.share != share:
                cursor = everywhere().get((name, share))
            if cursor is None:
                raise StateError(
                    f"In the new mix lane {number} reads a share of source {name!r} whose place another rank saved. "
                    "Load graphs.merge_states(states) of all the ranks' states, which `tokenloom state merge` writes."
                )
            cursors[name] = cursor
        # Lanes that now share a feed must all start it level.
        lanes[number] = lane._replace(cursors=cursors, turns={})
    return position._replace(lanes=lanes)
