"""Joining the ranks' states into one."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenloom.graphs.builder.ranks import of_all_ranks
from tokenloom.graphs.state.saved import one_entry, read_header, read_position
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.position import Marks, Position
from tokenloom.schemas.state import HEADER_KEY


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
        for key in state:
            if (entry := one_entry(merged, state, key) if key in merged else state[key]) is None:
                raise _diverged(key)
            merged[key] = entry
    if not merged:
        raise StateError("There are no states to merge.")
    _check_shared_cursors(read_position(merged, range(read_header(merged).lanes)))
    return merged


def _check_shared_cursors(position: Position) -> None:
    """The last node's mark holds its place and a checksum of its block."""
    places: dict[tuple[str, int], Marks] = {}
    for lane in position.lanes.values():
        for name, cursor in lane.cursors.items():
            if places.setdefault((name, cursor.share), cursor.marks[:1]) != cursor.marks[:1]:
                raise _diverged(f"source {name!r}")


def _diverged(part: str) -> StateError:
    return StateError(
        f"Two ranks saved different states for {part}, so they read different rows. A filter or transform must give "
        "the same result on every rank, and the files must be the same."
    )


def gather_state(loader: Any, group: Any = None) -> dict[str, str]:
    """The whole state of a loader, on every rank. All ranks of the process group must call it after the same batch."""
    return merge_states(of_all_ranks(loader.state_dict(), group))
