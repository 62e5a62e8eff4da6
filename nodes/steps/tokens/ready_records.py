"""Reading a record that is tokenized already: its labels or masks, and the documents that a packer has joined in it."""

from collections.abc import Mapping
from functools import reduce
from itertools import pairwise
from operator import and_
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.io.records.conform import MEND
from tokenloom.schemas.batch import IGNORE_INDEX
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.document import LENGTHS, PACKING_FIELDS, POSITIONS, SEGMENTS, STARTS

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
READY_FIELDS = ("input_ids", "labels", "attention_mask", *LOSS_MASKS, *PACKING_FIELDS)
Flags = NDArray[np.bool_]
_PACKING_FIELDS = frozenset(PACKING_FIELDS)
_REMOVE = "If it does not say where documents start, remove it with a transform."


def mistyped(name: str, problem: str, remedy: str = MEND) -> RecordError:
    return RecordError(f'the field "{name}" {problem}', remedy, kind="mistyped_field", field=name)


def _is_absent(value: Any) -> bool:
    """A table has a null, or in CSV an empty cell, where a record lacks the field."""
    return value is None or (isinstance(value, str) and not value)


def _as_array(value: Any) -> NDArray[Any]:
    """It has no dimension if the value is no regular list. A CSV cell holds a list as JSON."""
    try:
        return np.asarray(msgspec.json.decode(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return np.asarray(None)


def numbers(record: Mapping[str, Any], name: str, kinds: str, length: int | None = None) -> NDArray[Any]:
    array = _as_array(record.get(name))
    if array.ndim != 1 or (len(array) and array.dtype.kind not in kinds):
        raise mistyped(name, "is not a flat list of whole numbers")
    if length is not None and len(array) != length:
        raise mistyped(name, f"has {len(array):,} values for {length:,} ids")
    return array if len(array) else array.astype(np.int32)


class Ready(NamedTuple):
    ids: NDArray[Any]
    loss: Flags | None
    """None if the record has neither labels nor a loss mask."""


def ready_documents(record: Mapping[str, Any]) -> list[Ready]:
    """One, or those that a packer has joined, less their padding. The labels and every mask decide what has loss.

    The ids are not checked against a vocabulary.
    """
    ids = numbers(record, "input_ids", "iu")
    real, starts = _real_and_starts(record, ids)
    masks = {name: _flags(record, name, len(ids)) for name in LOSS_MASKS if not _is_absent(record.get(name))}
    if not _is_absent(record.get("labels")):
        masks["labels"] = _labelled(record, ids, real)
    if real is not None:
        ids, masks = ids[real], {name: mask[real] for name, mask in masks.items()}
    if "loss_mask" in masks and len(ids) and not _is_absent(record.get(STARTS)):
        masks["loss_mask"] = _unshifted(masks["loss_mask"], starts)
    loss = reduce(and_, masks.values()) if masks else None
    if not starts:
        return [Ready(ids, loss)]
    edges = _before_padding([0, *starts, len(ids)], ids, loss)
    return [Ready(ids[start:stop], None if loss is None else loss[start:stop]) for start, stop in pairwise(edges)]


def _unshifted(mask: Flags, starts: list[int]) -> Flags:
    """NeMo's later releases mark the token before each target, so answers end on 0. The earlier mark the target."""
    firsts = np.array([0, *starts])
    if not (np.logical_or.reduceat(mask, firsts) & ~mask[np.roll(firsts, -1) - 1]).any():
        return mask
    targets = np.roll(mask, 1)
    targets[firsts] = False
    return targets


def _before_padding(edges: list[int], ids: NDArray[Any], loss: Flags | None) -> list[int]:
    """Some packers fill a row with one id that no mask marks, and that then looks like further documents."""
    filled_from = len(ids) - int((ids[::-1] != ids[-1]).argmax())
    last = next(number for number, edge in enumerate(edges) if edge >= filled_from)
    is_padding = len(ids) - edges[last] > 1 if loss is None else not loss[edges[last] :].any()
    return edges[: last + 1] if is_padding else edges


def _labelled(record: Mapping[str, Any], ids: NDArray[Any], real: Flags | None) -> Flags:
    labels = numbers(record, "labels", "iu", len(ids))
    loss: Flags = labels != IGNORE_INDEX
    differs = loss & (labels != ids) if real is None else loss & (labels != ids) & real
    if differs.any():
        at = int(differs.argmax())
        problem = f"label {at} is {labels[at]}, which is neither its token's id, {ids[at]}, nor {IGNORE_INDEX}"
        remedy = "Labels must be unshifted. Pass a transform that makes them so, or that removes them."
        raise RecordError(problem, remedy, kind="mistyped_field", field="labels")
    return loss


def _flags(record: Mapping[str, Any], name: str, length: int) -> Flags:
    values = numbers(record, name, "iubf", length)
    flags = values.astype(np.bool_)
    if (flags != values).any():
        raise mistyped(name, "holds more than 0 and 1")
    return flags


def _real_and_starts(record: Mapping[str, Any], ids: NDArray[Any]) -> tuple[Flags | None, list[int]]:
    """Which tokens are no padding (None for all), and where among those each document after the first starts."""
    fields = {name: array for name in _PACKING_FIELDS.intersection(record) if (array := _list_in(record, name)).size}
    segments = [
        _segments(name, fields.pop(name))
        for name in SEGMENTS
        # Under these names a list of another length is of the documents' own ids.
        if name in fields and fields[name].shape == ids.shape
    ]
    if not _is_absent(record.get("attention_mask")):
        mask = numbers(record, "attention_mask", "iubf", len(ids))
        if np.count_nonzero(mask != 1):
            if mask.min() < 0 or (mask.dtype.kind == "f" and (mask % 1).any()):
                raise mistyped("attention_mask", "holds more than 0, 1 and the numbers of documents")
            segments.append((mask, mask != 0))
    if not (segments or fields):
        return None, []
    real = reduce(and_, [own for _, own in segments] or [np.ones(len(ids), np.bool_)])
    starts = [((kept := values[real])[1:] != kept[:-1]).nonzero()[0] + 1 for values, _ in segments]
    for name in sorted(fields.keys() - SEGMENTS):
        if name == POSITIONS:
            starts.append(_restarts(numbers(fields, name, "iu", len(ids))[real]))
        else:
            starts.append(_edges(name, numbers(fields, name, "iu").astype(np.int64), ids, real))
    count = int(np.count_nonzero(real))
    inside = sorted({start for own in starts for start in own.tolist()} - {0, count})
    return None if count == len(ids) else real, inside


def _list_in(record: Mapping[str, Any], name: str) -> NDArray[Any]:
    """Empty for a single value or for names, which describe the record and not its tokens."""
    array = _as_array(record[name])
    return array if array.ndim and array.dtype.kind in "iuf" else np.empty(0)


def _segments(name: str, values: NDArray[Any]) -> tuple[NDArray[Any], Flags]:
    """Padding is negative or, where the numbers start above it, 0."""
    return values, values > 0 if values[0] > 0 and name == "segment_ids" else values >= 0


def _restarts(positions: NDArray[Any]) -> NDArray[np.intp]:
    steps = np.subtract(positions[1:], positions[:-1], dtype=np.int64, casting="unsafe")
    if np.count_nonzero(steps > 1):
        at = int((steps > 1).argmax())
        remedy = (
            'To number the tokens anew, remove it with a transform. If a jump starts a document, give "seq_lengths".'
        )
        raise mistyped(POSITIONS, f"jumps from {positions[at]} to {positions[at + 1]}, and a batch's never do", remedy)
    return np.flatnonzero(steps < 1) + 1


def _edges(name: str, values: NDArray[np.int64], ids: NDArray[Any], real: Flags) -> NDArray[np.int64]:
    # These lists are themselves padded, with negative numbers or zeros.
    values = values[values > 0]
    edges = values.cumsum() if name in LENGTHS else values
    end = edges.max(initial=0)
    if end > len(ids) or (np.diff(edges) < 0).any():
        raise mistyped(name, f"does not divide the {len(ids):,} ids", _REMOVE)
    if name != STARTS and end == np.count_nonzero(real):
        return edges
    if name != STARTS and (ids[end:] != ids[-1:]).any():
        raise mistyped(name, f"covers {end:,} of the {len(ids):,} ids", _REMOVE)
    before: NDArray[np.int64] = real.cumsum()[edges - 1]
    return before
