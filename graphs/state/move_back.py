"""Moving a position back to the nearest point that still holds, when records are no longer read as it was saved.

A point is the saved marks of a chain with its outer windows emptied: first the packer's, which leaves the start of a
block, then the shuffle's. The last is the start of the source's epoch. None lies ahead, so no record is lost.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder.assembly import Assembly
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
from tokenloom.schemas.errors import StateError, printable
from tokenloom.schemas.position import CursorPosition, LanePosition, Marks, Position, marks_of, state_of

_Windows = list[tuple[Window[Any, Any], State]]
"""Those of a chain from the last to the first, each with its mark."""


def moved_back(
    assembly: Assembly, position: Position, readings: Mapping[str, int], same_fields: bool, unsure: Collection[type]
) -> Position:
    """`readings` has the sources to try, each with the reading that it was saved under.

    The windows of the classes in `unsure` start again in any case.
    """
    sources, lanes = assembly.chains.sources, dict(position.lanes)
    left_out = {(file.source, file.name) for source in sources.values() for file in source.files if file.left_out}

    settled: dict[Cursor, Marks] = {}

    def nearest(cursor: Cursor, at: CursorPosition) -> CursorPosition:
        if cursor not in settled:
            cursor.go_to(LanePosition({cursor.name: at}))
            trial = _Trial(cursor.source, sources[cursor.name], readings[cursor.name], same_fields)
            settled[cursor] = trial.nearest(at.marks, unsure, f"Share {at.share} of {cursor.name!r}")
            cursor.go_to(LanePosition())
        return at._replace(marks=settled[cursor])

    try:
        with Ledger(assembly.chains.policy.afresh()):
            for number, lane in assembly.lane_maker.lanes(position, assembly.chains.layout).items():
                if (saved := lanes[number]).has_begun:
                    cursors = dict(saved.cursors)
                    for cursor in lane.cursors:
                        if cursor.name in readings and (at := cursors.get(cursor.name)) and at.marks:
                            cursors[cursor.name] = nearest(cursor, at)
                    saved = _without_other_splits(saved._replace(cursors=cursors), left_out)
                    lanes[number] = _nearest_in_lane(lane, saved, unsure, f"Lane {number}")
    finally:
        assembly.stop()
    return position._replace(lanes=lanes)


class _Trial:
    """Tries points on one cursor's chain."""

    def __init__(self, chain: BaseNode[Any], source: Source[Any], reading: int, same_fields: bool) -> None:
        self._chain, self._source, self._reading, self._same_fields = chain, source, reading, same_fields

    def nearest(self, saved: Marks, unsure: Collection[type], who: str) -> Marks:
        start = _start_of_epoch(saved)
        if not _restores(self._go_to, start):
            raise _other_steps()
        windows, reader, place = _windows(self._chain, saved), list(upstream(self._chain))[-1], saved[-1] or {}
        shares = reader.shares if isinstance(reader, Interleave) else []
        # A file that was one record belonged to one of its splits, so the others were passed without a record.
        cut = (one.split.file for one in shares[: place.get("opened", 0)] if one.size < one.split.file.size)
        if not any(has_other_records(self._source, file, self._reading) for file in cut):
            for emptied, point in _sure_points(saved, windows, unsure):
                if _restores(self._go_to, point) and not self._is_in_doubt(point, windows[emptied:]):
                    _tell(who, windows[:emptied])
                    return marks_of(self._chain.state_dict())
        splits = f", from {place['opened']:,} of {len(shares):,} splits," if "opened" in place else ""
        _log(who, "its epoch", f"All that the epoch had given{splits} repeats")
        return start

    def _go_to(self, point: Marks) -> None:
        restore(self._chain, state_of(point))

    def _is_in_doubt(self, point: Marks, windows: _Windows) -> bool:
        """Whether it counts on an order of records that no checksum vouches for, and that may be another by now."""
        served = [(node, mark) for node, mark in windows if mark["served"]]
        if any(mark["check"] != node.wanted for node, mark in served):
            return False
        reader, place, source = list(upstream(self._chain))[-1], point[-1] or {}, self._source
        if isinstance(reader, Indices):
            files = source.files
        elif isinstance(reader, Interleave) and served:
            numbers = [*(one[0] for one in place["open"]), *range(place["opened"], reader.state_dict()["opened"])]
            files = [reader.shares[number].split.file for number in numbers]
            if not self._same_fields or any(may_have_skipped_rows(source, file, self._reading) for file in files):
                return True
        else:
            return False
        moved = epochs_done(state_of(point)) not in (None, epochs_done(self._chain.state_dict()))
        return moved or any(has_other_records(source, file, self._reading) for file in files)


def _nearest_in_lane(lane: Lane, saved: LanePosition, unsure: Collection[type], who: str) -> LanePosition:
    """For the steps that follow the mix. Its cursors hold by now."""
    windows = _windows(lane.last, saved.marks)
    for emptied, point in _sure_points(saved.marks, windows, unsure):
        if _restores(lane.go_to, saved._replace(marks=point)):
            _tell(who, windows[:emptied])
            return saved._replace(marks=point)
    # The slots of doc-aware packing have only the place of a very long document.
    point = deepcopy(point)
    for held in (held for slot in _slots(point) for held in slot if "check" in held):
        held["check"] = None
        _log(who, f"a long document of {held['origin'][1]}", f"Its first {held['used']:,} tokens repeat")
    if not _restores(lane.go_to, saved._replace(marks=point)):
        raise changed_data()
    return saved._replace(marks=point)


def _without_other_splits(lane: LanePosition, left_out: Collection[tuple[str, str]]) -> LanePosition:
    marks, counts = deepcopy(lane.marks), Counter(lane.counts)
    for slot in _slots(marks):
        for held in [held for held in slot if tuple(held["origin"][:2]) in left_out]:
            slot.remove(held)
            counts["dropped/other_split"] += 1
    return lane._replace(marks=marks, counts=dict(counts))


def _slots(marks: Marks) -> list[list[State]]:
    return [slot for mark in filter(None, marks) for slot in mark.get("slots", ())]


def _windows(chain: BaseNode[Any], saved: Marks) -> _Windows:
    nodes = [node for node in upstream(chain) if isinstance(node, Window)]
    marks = [mark for mark in saved if mark and "skip" in mark]
    if len(nodes) != len(marks):
        raise _other_steps()
    return list(zip(nodes, marks, strict=True))


def _points(point: Marks) -> Iterator[Marks]:
    """The saved one, and then one more for each window."""
    yield point
    for place, mark in enumerate(point):
        if mark and "skip" in mark:
            yield (point := (*point[:place], {"skip": 0, "mark": mark["mark"], "served": 0}, *point[place + 1 :]))


def _sure_points(saved: Marks, windows: _Windows, unsure: Collection[type]) -> Iterator[tuple[int, Marks]]:
    """Each with the number of windows that it has emptied."""
    needed = [count for count, (node, at) in enumerate(windows, 1) if type(node) in unsure and at["served"]]
    return islice(enumerate(_points(saved)), max(needed, default=0), None)


def _start_of_epoch(saved: Marks) -> Marks:
    *outer, place = list(_points(saved))[-1]
    if not outer or place is None:
        return (*outer, place)
    # A source that is held in memory keeps its own count of epochs.
    return (*outer, {"epoch": place["epoch"], "block": 0, "done": place["epoch"]} if "block" in place else None)


def _restores(go_to: Callable[[Any], None], point: Marks | LanePosition) -> bool:
    try:
        go_to(point)
    except (StateError, LookupError):  # Another reader of a file has other keys, or other splits.
        return False
    return True


def _tell(who: str, emptied: _Windows) -> None:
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
