"""Moving a position back to the nearest point that still holds, when records are no longer read as it was saved.

A point is the saved state of a chain with its outer windows emptied: first the packer's, which leaves the start of a
block, then the shuffle's. The last is the start of the source's epoch. None lies ahead, so no record is lost.
"""

from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.graphs.assembly import Assembly
from tokenloom.graphs.state.old_readings import has_other_records, may_have_skipped_rows
from tokenloom.nodes.core.ledger import Ledger, log
from tokenloom.nodes.core.node import State, restore, upstream
from tokenloom.nodes.core.window import Window, changed_data, epochs_done
from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.stream.cursor import Cursor
from tokenloom.nodes.stream.lane import Lane
from tokenloom.nodes.stream.mix import mix_in
from tokenloom.nodes.stream.progress import Progress
from tokenloom.schemas.errors import StateError, printable


def move_back(
    assembly: Assembly, progress: Progress, readings: Mapping[str, int], same_fields: bool, unsure: Collection[type]
) -> None:
    """Changes `progress`. `readings` has the sources to try, each with the reading that it was saved under.

    The windows of the classes in `unsure` start again in any case.
    """
    settled: dict[Cursor, State] = {}
    sources = assembly.chains.sources
    left_out = {(file.source, file.name) for source in sources.values() for file in source.files if file.left_out}
    try:
        with Ledger(assembly.chains.policy.afresh()):
            for number, lane in assembly.lane_maker.lanes(progress).own.items():
                saved = progress["lanes"][str(number)]
                cursors = mix_in(saved["chain"]).get("cursors", {})
                for cursor in lane.cursors:
                    if cursor.name in readings and (own := cursors.get(cursor.name)) and own["chain"]:
                        if cursor not in settled:
                            cursor.reset(own)
                            trial = _Trial(cursor.source, sources[cursor.name], readings[cursor.name], same_fields)
                            who = f"Share {own['share']} of {cursor.name!r}"
                            settled[cursor] = trial.nearest(own["chain"], unsure, who)
                            cursor.reset()
                        own["chain"] = settled[cursor]
                if saved["chain"]:
                    _empty_slots_of_other_splits(saved, left_out)
                    saved["chain"] = _nearest_in_lane(lane, saved["chain"], unsure, f"Lane {number}")
    finally:
        assembly.stop(patient=True)


class _Trial:
    """Tries points on one cursor's chain."""

    def __init__(self, chain: BaseNode[Any], source: Source[Any], reading: int, same_fields: bool) -> None:
        self._chain, self._source, self._reading, self._same_fields = chain, source, reading, same_fields

    def nearest(self, saved: State, unsure: Collection[type], who: str) -> State:
        start = _start_of_epoch(saved)
        if not _restores(self._chain, start):
            raise _other_steps()
        windows, reader, place = _windows(self._chain, saved), list(upstream(self._chain))[-1], _layers(saved)[-1]
        shares = reader.shares if isinstance(reader, Interleave) else []
        # A file that was one record belonged to one of its splits, so the others were passed without a record.
        cut = (one.split.file for one in shares[: place.get("opened", 0)] if one.size < one.split.file.size)
        if not any(has_other_records(self._source, file, self._reading) for file in cut):
            for emptied, point in _sure_points(saved, windows, unsure):
                if _restores(self._chain, point) and not self._is_in_doubt(point, windows[emptied:]):
                    _tell(who, windows[:emptied])
                    return self._chain.state_dict()
        splits = f", from {place['opened']:,} of {len(shares):,} splits," if "opened" in place else ""
        _log(who, "its epoch", f"All that the epoch had given{splits} repeats")
        return start

    def _is_in_doubt(self, point: State, windows: list[tuple[Window[Any, Any], State]]) -> bool:
        """Whether it counts on an order of records that no checksum vouches for, and that may be another by now."""
        served = [(node, layer) for node, layer in windows if layer["served"]]
        if any(layer["check"] != node.wanted or "records" in layer for node, layer in served):
            return False
        reader, place, source = list(upstream(self._chain))[-1], _layers(point)[-1], self._source
        if isinstance(reader, Indices):
            files = source.files
        elif isinstance(reader, Interleave) and served:
            numbers = [*(one[0] for one in place["open"]), *range(place["opened"], reader.state_dict()["opened"])]
            files = [reader.shares[number].split.file for number in numbers]
            if not self._same_fields or any(may_have_skipped_rows(source, file, self._reading) for file in files):
                return True
        else:
            return False
        moved = epochs_done(point) not in (None, epochs_done(self._chain.state_dict()))
        return moved or any(has_other_records(source, file, self._reading) for file in files)


def _nearest_in_lane(lane: Lane, saved: State, unsure: Collection[type], who: str) -> State:
    """For the steps that follow the mix. Its cursors hold by now."""
    windows = _windows(lane.source, saved)
    for emptied, point in _sure_points(saved, windows, unsure):
        if _restores(lane.source, point):
            _tell(who, windows[:emptied])
            return point
    # The slots of doc-aware packing have only the place of a very long document.
    for held in (held for layer in _layers(point) for slot in layer.get("slots", ()) for held in slot):
        if "check" in held:
            held["check"] = None
            _log(who, f"a long document of {held['origin'][1]}", f"Its first {held['used']:,} tokens repeat")
    if not _restores(lane.source, point):
        raise changed_data()
    return point


def _empty_slots_of_other_splits(lane: State, left_out: Collection[tuple[str, str]]) -> None:
    for slot in (slot for layer in _layers(lane["chain"]) for slot in layer.get("slots", ())):
        for held in [held for held in slot if tuple(held["origin"][:2]) in left_out]:
            slot.remove(held)
            lane["counts"]["dropped/other_split"] = lane["counts"].get("dropped/other_split", 0) + 1


def _layers(state: State) -> list[State]:
    """The nodes' own states, from the last node's to the reader's."""
    return [state, *(_layers(inner) if isinstance(inner := state.get("source"), dict) else ())]


def _windows(chain: BaseNode[Any], saved: State) -> list[tuple[Window[Any, Any], State]]:
    nodes = [node for node in upstream(chain) if isinstance(node, Window)]
    layers = [layer for layer in _layers(saved) if "skip" in layer]
    if len(nodes) != len(layers):
        raise _other_steps()
    return list(zip(nodes, layers, strict=True))


def _points(saved: State) -> Iterator[State]:
    """The saved one, and then one more for each window."""
    point = deepcopy(saved)
    yield deepcopy(point)
    for layer in (layer for layer in _layers(point) if "skip" in layer):
        emptied = {"source": layer["source"], "skip": 0, "mark": layer["mark"], "served": 0}
        layer.clear()
        layer.update(emptied)
        yield deepcopy(point)


def _sure_points(
    saved: State, windows: list[tuple[Window[Any, Any], State]], unsure: Collection[type]
) -> Iterator[tuple[int, State]]:
    """Each with the number of windows that it has emptied."""
    needed = [count for count, (node, at) in enumerate(windows, 1) if type(node) in unsure and at["served"]]
    return islice(enumerate(_points(saved)), max(needed, default=0), None)


def _start_of_epoch(saved: State) -> State:
    *_, point = _points(saved)
    *outer, place = _layers(point)
    if outer and "source" not in place:
        # A source that is held in memory keeps its own count of epochs.
        in_memory = "block" in place
        outer[-1]["source"] = {"epoch": place["epoch"], "block": 0, "done": place["epoch"]} if in_memory else None
    return point


def _restores(chain: BaseNode[Any], point: State) -> bool:
    try:
        restore(chain, point)
    except (StateError, LookupError):  # Another reader of a file has other keys, or other splits.
        return False
    return True


def _tell(who: str, emptied: list[tuple[Window[Any, Any], State]]) -> None:
    rows = sum(at["served"] + at["skip"] // node.wanted for node, at in emptied if not isinstance(node, Shuffle))
    size = sum(min(at["served"] * node.block_bytes, node.wanted) for node, at in emptied if isinstance(node, Shuffle))
    if size:
        _log(who, "its shuffle window", f"About {rows:,} rows and up to {size:,} bytes of records before them repeat")
    elif emptied:
        _log(who, "its block", f"About {rows:,} rows repeat")


def _log(who: str, where: str, repeats: str) -> None:
    cause = "was saved among records that may now be read or arranged in another way"
    log.warning("%s", printable(f"{who} {cause}, so it goes back to the start of {where}. {repeats}."))


def _other_steps() -> StateError:
    return StateError("The state does not fit this loader: it was saved with other nodes that pack or shuffle.")
