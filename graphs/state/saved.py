"""Writing a position as a state, and reading it again. No other code knows today's layout."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokenloom.graphs.state.migrate import EarlierHeader, EarlierLane
from tokenloom.nodes.core.digests import digest
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.position import LanePosition, Position
from tokenloom.schemas.ramp import Ramp
from tokenloom.schemas.state import (
    HEADER_KEY,
    LANE_PREFIX,
    READING,
    STATE_VERSION,
    Fingerprint,
    Header,
    LaneEntry,
    Seal,
)

Model = TypeVar("Model", bound=BaseModel)
_compact = partial(json.dumps, separators=(",", ":"))


def write_state(
    position: Position,
    lanes: int,
    fingerprint: Fingerprint,
    kept: Mapping[str, Any],
    geometry: Geometry,
    global_sizes: Ramp | None = None,
    rank: int = 0,
) -> dict[str, str]:
    header = Header(
        geometry=geometry,
        epoch=position.epoch,
        step=position.step,
        row=position.row,
        epoch_row=position.epoch_row,
        tokens=position.tokens,
        global_batch=global_sizes.since(position.tokens).points if global_sizes else None,
        lanes=lanes,
        fingerprint=fingerprint,
        kept=dict(sorted(kept.items())),
    ).model_dump_json()
    state, seal = {HEADER_KEY: header}, digest(header)
    for number, lane in position.lanes.items():
        entry = lane._asdict() | {
            "cursors": {name: cursor._asdict() for name, cursor in lane.cursors.items()},
            "tallies": {name: given._asdict() for name, given in lane.tallies.items()},
            **({"ranks": {str(rank): position.counts}} if position.counts and number == rank % lanes else {}),
        }
        state[f"{LANE_PREFIX}{number}"] = _sealed(entry | {"header": seal})
    return state


def _sealed(entry: Mapping[str, Any]) -> str:
    body = _compact(entry, sort_keys=True)
    return f'{body[:-1]},"check":"{digest(body)}"}}'


def _unsealed(state: Mapping[str, str], key: str) -> dict[str, Any]:
    seal = _parse(Seal, state, key)
    entry = {name: value for name, value in json.loads(state[key]).items() if name != "check"}
    if seal.check != digest(_compact(entry)):
        raise StateError(f"The state's {key} is damaged: it does not match its checksum.")
    return entry


def one_entry(first: Mapping[str, str], second: Mapping[str, str], key: str) -> str | None:
    """That of two ranks that run the same lane, with the counts of both. None if they differ in anything else."""
    if first[key] == second[key]:
        return first[key]
    one, other = _unsealed(first, key), _unsealed(second, key)
    ranks = one.pop("ranks", {}), other.pop("ranks", {})
    if one != other or ranks[0] | ranks[1] != ranks[1] | ranks[0]:
        return None
    return _sealed(one | {"ranks": ranks[0] | ranks[1]})


def start_of_run(state: Mapping[str, str]) -> dict[str, str]:
    """The state from which that run's first batch follows."""
    header = read_header(state)
    start = Position.start(range(header.lanes))
    return write_state(start, header.lanes, header.fingerprint, header.kept, header.geometry)


def read_header(state: Mapping[str, str]) -> Header:
    if not isinstance(state, Mapping) or HEADER_KEY not in state:
        raise StateError(
            "This is not a loader's state: it has no header. Pass what state_dict() gave or, for the states of several "
            "ranks, graphs.merge_states(states)."
        )
    version = _parse(_Versioned, state, HEADER_KEY).version
    if version > STATE_VERSION:
        raise StateError(f"The state has format {version}, and this tokenloom reads up to {STATE_VERSION}. Upgrade it.")
    header = _parse(Header if version == STATE_VERSION else EarlierHeader, state, HEADER_KEY)
    _check_seal(state)
    if any(source.reading > READING for source in header.fingerprint.sources.values()):
        raise StateError("The state is from a later tokenloom, which reads some records in another way. Upgrade it.")
    return header


def _check_seal(state: Mapping[str, str]) -> None:
    """The header has no checksum of its own, so its values count only once a lane vouches for it."""
    seal = digest(state[HEADER_KEY])
    lanes = [key for key in state if str(key).startswith(LANE_PREFIX)]
    if not any(_parse(Seal, state, key).header == seal for key in lanes):
        raise StateError(
            "The state's header is damaged, or none of its lanes was saved at the same step of the same run. Save and "
            "load state_dict() as it is."
        )


def lanes_in(state: Mapping[str, str]) -> list[int]:
    return [lane for lane in range(read_header(state).lanes) if f"{LANE_PREFIX}{lane}" in state]


def read_position(state: Mapping[str, str], lanes: Iterable[int], rank: int = 0, world_size: int = 1) -> Position:
    """The ranks share out the counts of those that saved, so that their sum stays."""
    header, seal = read_header(state), digest(state[HEADER_KEY])
    found, counts = {}, Counter[str]()
    for lane in lanes:
        key = f"{LANE_PREFIX}{lane}"
        if key not in state:
            raise StateError(
                f"The state lacks lane {lane} of {header.lanes}, which this rank runs. Each rank saves only its own "
                "lanes: load graphs.merge_states(states) of all the ranks' states."
            )
        if _unsealed(state, key)["header"] != seal:
            raise StateError(f"Lane {lane} was saved at another step or in another run than the state's header.")
        if header.version == STATE_VERSION:
            entry = _parse(LaneEntry, state, key)
        else:
            entry = _parse(EarlierLane, state, key).migrated(lane, header)
        found[lane] = LanePosition(**{name: value for name, value in entry if name != "ranks"})
        for saver, own in entry.ranks.items():
            counts.update(own if saver % world_size == rank else {})
    return Position(found, header.epoch, header.step, header.row, header.epoch_row, header.tokens, dict(counts))


class _Versioned(BaseModel):
    version: int


def _parse(model: type[Model], state: Mapping[str, str], key: str) -> Model:
    if not isinstance(state[key], str):
        found = type(state[key]).__name__
        raise StateError(f"The state's {key} is of type {found}, not text. Save and load state_dict() as it is.")
    try:
        return model.model_validate_json(state[key])
    except ValidationError as error:
        fault = error.errors()[0]
        raise StateError(f"The state's {key} is damaged: {' '.join([*map(str, fault['loc']), fault['msg']])}") from None
