"""Writing, reading, merging and gathering saved states."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from pydantic import BaseModel, ValidationError

from tokenloom.graphs.state.migrate import EarlierHeader, migrate_from_1
from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.core.node import State
from tokenloom.nodes.stream.mix import mix_in
from tokenloom.nodes.stream.progress import Progress, no_progress
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.state import HEADER_KEY, LANE_PREFIX, READING, STATE_VERSION, Fingerprint, Header, LaneEntry

Model = TypeVar("Model", bound=BaseModel)
_compact = partial(json.dumps, separators=(",", ":"))


def write_state(
    progress: Progress,
    lanes: int,
    fingerprint: Fingerprint,
    kept: dict[str, Any],
    geometry: Geometry,
    global_batch: int | None = None,
) -> dict[str, str]:
    header = Header(
        geometry=geometry,
        epoch=progress["epoch"],
        step=progress["step"],
        row=progress["row"],
        epoch_row=progress["epoch_row"],
        tokens=progress["tokens"],
        global_batch=global_batch,
        lanes=lanes,
        fingerprint=fingerprint,
        kept=dict(sorted(kept.items())),
    ).model_dump_json()
    entries = {}
    for number, lane in progress["lanes"].items():
        body = _compact(lane | {"header": digest(header)}, sort_keys=True)
        entries[LANE_PREFIX + number] = f'{body[:-1]},"check":"{digest(body)}"}}'
    return {HEADER_KEY: header, **entries}


def start_of_run(state: Mapping[str, str]) -> dict[str, str]:
    """The state from which that run's first batch follows."""
    header = read_header(state)
    return write_state(no_progress(range(header.lanes)), header.lanes, header.fingerprint, header.kept, header.geometry)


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
    if not any(_parse(LaneEntry, state, key).header == seal for key in lanes):
        raise StateError(
            "The state's header is damaged, or none of its lanes was saved at the same step of the same run. Save and "
            "load state_dict() as it is."
        )


def lanes_in(state: Mapping[str, str]) -> list[int]:
    return [lane for lane in range(read_header(state).lanes) if f"{LANE_PREFIX}{lane}" in state]


def read_progress(state: Mapping[str, str], lanes: Iterable[int]) -> Progress:
    header, seal = read_header(state), digest(state[HEADER_KEY])
    entries: dict[str, State] = {}
    for lane in lanes:
        key = f"{LANE_PREFIX}{lane}"
        if key not in state:
            raise StateError(
                f"The state lacks lane {lane} of {header.lanes}, which this rank runs. Each rank saves only its own "
                "lanes: load graphs.merge_states(states) of all the ranks' states."
            )
        entry = _parse(LaneEntry, state, key)
        if entry.check != digest(_compact({k: v for k, v in json.loads(state[key]).items() if k != "check"})):
            raise StateError(f"The state's {key} is damaged: it does not match its checksum.")
        if entry.header != seal:
            raise StateError(f"Lane {lane} was saved at another step or in another run than the state's header.")
        if header.version == 1:
            migrate_from_1(entry, lane, header)
        entries[str(lane)] = entry.model_dump(exclude={"header", "check"})
    return {
        "epoch": header.epoch,
        "step": header.step,
        "row": header.row,
        "epoch_row": header.epoch_row,
        "tokens": header.tokens,
        "lanes": entries,
    }


def merge_states(states: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The ranks' states as one, which any rank of any world size can load."""
    merged: dict[str, str] = {}
    for state in states:
        header = read_header(state)
        if merged and state[HEADER_KEY] != merged[HEADER_KEY]:
            first = read_header(merged)
            for name, source in header.fingerprint.sources.items():
                other = first.fingerprint.sources.get(name, source)
                if other.digest == source.digest and other.sampled != source.sampled and first.step == header.step:
                    raise _diverged(f"source {name!r}")
            step = first.step
            cause = f"steps {step:,} and {header.step:,}" if step != header.step else "different runs"
            raise StateError(f"The states are from {cause}. Take every rank's state after the same batch.")
        for key, entry in state.items():
            if merged.setdefault(key, entry) != entry:
                raise _diverged(key)
    if not merged:
        raise StateError("There are no states to merge.")
    _check_shared_cursors(read_progress(merged, range(read_header(merged).lanes)))
    return merged


def _check_shared_cursors(progress: Progress) -> None:
    """The last node's own part of a cursor holds its place and a checksum of its block."""
    places: dict[tuple[str, int], State] = {}
    for lane in progress["lanes"].values():
        for name, cursor in mix_in(lane["chain"]).get("cursors", {}).items():
            place = {**(cursor["chain"] or {}), "source": None}
            if places.setdefault((name, cursor["share"]), place) != place:
                raise _diverged(f"source {name!r}")


def _diverged(part: str) -> StateError:
    return StateError(
        f"Two ranks saved different states for {part}, so they read different rows. A filter or transform must give "
        "the same result on every rank, and the files must be the same."
    )


def gather_state(loader: Any, group: Any = None) -> dict[str, str]:
    """The whole state of a loader, on every rank. All ranks of the process group must call it after the same batch."""
    states = [loader.state_dict()]
    if dist.is_available() and dist.is_initialized():
        states *= dist.get_world_size(group)
        dist.all_gather_object(states, states[0], group)
    return merge_states(states)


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
