"""Checks for a graph or node of your own. Each raises an AssertionError that says what differs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.state.merge import merge_states
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.plain import plain

__all__ = ["check_layouts", "check_resume"]

_Rows = dict[tuple[int, int], Any]
_ADVICE = "A node must keep nothing outside its state, and take its randomness from nodes.random_for."


def check_resume(make: Callable[[], Any], steps: int = 12) -> list[Any]:
    """Resumes the loader or node that `make` returns after every step, and compares all that follows.

    Each resume starts from a state that the resume before it gave. Choose `steps` to pass an epoch's end. It returns
    the items as lists and dicts.
    """
    first = make()
    state, unbroken = first.state_dict(), _run(first, steps)
    _require(len(unbroken) > 1, "There are too few steps to test a resume.")
    for step in range(len(unbroken)):
        resumed = _run(_restored(make, state), steps - step)
        _require(len(resumed) == len(unbroken) - step, f"Resumed after {step} steps, it gives another number of items.")
        for later, (found, expected) in enumerate(zip(resumed, unbroken[step:], strict=True), step):
            for part in ("item", "counts", "state") if later == step else ("item", "counts"):
                where = _difference(found[part], expected[part], f"its {part}")
                _require(not where, f"Resumed after {step} steps, step {later} differs in {where}. {_ADVICE}")
        state = resumed[0]["state"]
    _require(len(unbroken) == steps or not _run(_restored(make, state), 1), "Resumed at its end, it gives more.")
    return [each["item"] for each in unbroken]


def check_layouts(
    make: Callable[..., Loader[Any]],
    layouts: Sequence[tuple[int, int]] = ((2, 2), (3, 1), (1, 5), (4, 1), (6, 2)),
    steps: int = 2,
    rows_of: Callable[[Any], Iterable[Any]] | None = None,
) -> _Rows:
    """Resumes on each (world size, batch size) in turn for `steps` steps, and compares the rows with those of one rank.

    `make` takes rank, world_size and batch_size. A row is its part of each tensor or list in the batch, which may be
    padded to another length, and its origins. `rows_of` may give instead what must be equal, for each row of a batch.
    It returns the rows by epoch and number.
    """
    rows: _Rows = {}
    state = None
    for world_size, batch_size in layouts:
        more, state = run_ranks(make, world_size, batch_size, steps, state, rows_of)
        _require(not rows.keys() & more.keys(), f"On {world_size} ranks, rows come again that were given before.")
        rows |= more
    unbroken: _Rows = {}
    state, batch_size = None, layouts[0][0] * layouts[0][1]
    while len(unbroken) < len(rows):
        more, state = run_ranks(make, 1, batch_size, -(-len(rows) // batch_size), state, rows_of)
        unbroken |= more
    _require(sorted(rows) == sorted(unbroken)[: len(rows)], "The ranks left out rows that one rank gives.")
    for (epoch, number), row in sorted(rows.items()):
        expected = unbroken[epoch, number]
        where = _difference(*((row, expected) if rows_of else _cut_alike(row, expected)), "row")
        _require(not where, f"Row {number} of epoch {epoch} differs from one rank's, in {where}. {_ADVICE}")
    return {key: plain(row) for key, row in rows.items()}


def run_ranks(
    make: Callable[..., Loader[Any]],
    world_size: int,
    batch_size: int,
    steps: int,
    state: Mapping[str, str] | None = None,
    rows_of: Callable[[Any], Iterable[Any]] | None = None,
) -> tuple[_Rows, dict[str, str]]:
    """The rows of all ranks by epoch and number, and the merged state. It stops early at an epoch's end."""
    rows: _Rows = {}
    states, step_counts = [], set()
    for rank in range(world_size):
        with make(rank=rank, world_size=world_size, batch_size=batch_size) as loader:
            loader.convert = None
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches = list(islice(loader, steps))
            states.append(loader.state_dict())
        step_counts.add(len(batches))
        for batch in batches:
            own = map(plain, rows_of(batch)) if rows_of else _rows_in(batch)
            for number, row in zip(batch.info.global_rows, own, strict=True):
                _require((batch.info.epoch, number) not in rows, f"Two of {world_size} ranks gave row {number}.")
                if number >= 0:
                    rows[batch.info.epoch, number] = row
    _require(len(step_counts) == 1, f"The {world_size} ranks gave unequal numbers of steps.")
    return rows, merge_states(states)


def _rows_in(batch: Batch) -> list[dict[str, Any]]:
    size = len(batch.info.filler)
    columns = {
        name: value
        for name, value in batch.items()
        if (isinstance(value, list) or len(getattr(value, "shape", ())) > 0) and not name.startswith("cu_seq_lens")
    }
    # A batch of pairs has two lines for each row.
    by_row = {name: value for name, value in columns.items() if len(value) in (size, 2 * size)}
    return [
        {name: value[row::size] for name, value in by_row.items()} | {"origins": origins}
        for row, origins in enumerate(batch.info.origins)
    ]


def _cut_alike(row: dict[str, Any], other: dict[str, Any]) -> tuple[Any, Any]:
    """The two rows without the padding, on either side, that only one of them has."""
    row, other = dict(row), dict(other)
    for name in row.keys() & other.keys():
        pair = row[name], other[name]
        if all(isinstance(value, torch.Tensor) and value.ndim == pair[0].ndim for value in pair):
            shape = np.minimum(pair[0].shape, pair[1].shape).tolist()
            starts, ends = tuple(slice(size) for size in shape), tuple(slice(-size, None) for size in shape)
            part = starts if torch.equal(pair[0][starts], pair[1][starts]) else ends
            row[name], other[name] = pair[0][part], pair[1][part]
    return plain(row), plain(other)


def _run(subject: Any, steps: int) -> list[dict[str, Any]]:
    """Each item, with the state and counts after it. A loader runs on through its epochs' ends."""

    def taken(item: Any, counts: Any) -> dict[str, Any]:
        return {"item": plain(item), "state": json.loads(json.dumps(subject.state_dict())), "counts": counts}

    if not isinstance(subject, Loader):
        return [taken(item, None) for item in islice(subject, steps)]
    run: list[dict[str, Any]] = []
    with subject:
        while len(run) < steps:
            run += [taken(batch, _counts_of(subject)) for batch in islice(subject, steps - len(run))]
    return run


def _counts_of(loader: Loader[Any]) -> dict[str, Any]:
    return {name: value for name, value in loader.stats().items() if name in ("sources", "counts")}


def _restored(make: Callable[[], Any], state: Any) -> Any:
    subject = make()
    fresh = subject.state_dict()  # torch.distributed.checkpoint asks for a state before it loads one.
    state = json.loads(json.dumps(state))
    if isinstance(subject, Loader):
        subject.load_state_dict(state)
        _require(fresh.keys() == state.keys() and subject.state_dict() == state, "A loaded state is saved differently.")
    else:
        subject.reset(state)
    return subject


def _difference(found: Any, expected: Any, name: str) -> str | None:
    """The path to the first value that differs."""
    if found == expected or repr(found) == repr(expected):  # NaN is not equal to itself.
        return None
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        return next(filter(None, (_difference(found[key], expected[key], f"{name}[{key!r}]") for key in found)), None)
    return name


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
