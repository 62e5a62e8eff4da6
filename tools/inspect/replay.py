"""Making the batches of a given step again."""

from collections.abc import Callable, Mapping
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING

from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.geometry import GEOMETRY
from tokenloom.schemas.ramp import NEVER
from tokenloom.schemas.state import HEADER_KEY

if TYPE_CHECKING:
    from tokenloom.graphs import Loader


def replay(
    loader: "Loader", state: Mapping[str, str] | None, step: int | None, count: int, advance: Callable[[int], None]
) -> list[Batch]:
    """`count` batches from `step` on, which by default is the state's next. The loader has loaded that.

    A state cannot be wound back. So for an earlier step the run is made again from its start, and must reach the state.
    """
    from tokenloom.graphs.state.saved import read_header, start_of_run

    if state is None:
        return _batches_at(loader, step or 0, count, advance)
    header, saved = read_header(state), loader.state_dict()
    if step is None or step >= header.step:
        return _batches_at(loader, header.step if step is None else step, count, advance)
    loader.load_state_dict(start_of_run(saved))
    before = _batches_at(loader, step, min(count, header.step - step), advance)
    _batches_at(loader, header.step, 0, advance)
    if not _agrees(_standing(saved), _standing(loader.state_dict())):
        raise StateError(
            f"A run of {header.step:,} steps with these options does not end at the state. Pass the run's batch size "
            f"and world size or, if those or the mix changed on the way, a state from before step {step:,}."
        )
    loader.load_state_dict(state)
    return before + _batches_at(loader, header.step, count - len(before), advance)


def own_start(target: object) -> Mapping[str, str] | None:
    """A loader's first position, if a loaded state has given it another order than its options alone do."""
    from tokenloom.graphs import Loader
    from tokenloom.graphs.state.saved import start_of_run

    if isinstance(target, Loader) and target.assembly.chains.geometry != GEOMETRY:
        return start_of_run(target.state_dict())
    return None


def _batches_at(loader: "Loader", step: int, count: int, advance: Callable[[int], None]) -> list[Batch]:
    # Each skip costs a resume, so the strides double.
    stride = 1000
    while steps := min(stride, step - loader.stats()["step"]):
        loader.skip(steps)
        advance(steps)
        stride *= 2
    return list(islice(chain.from_iterable(repeat(loader)), count))


def _standing(state: Mapping[str, str]) -> tuple[object, ...]:
    from tokenloom.graphs.state.saved import lanes_in, read_position

    lanes = read_position(state, lanes_in(state)).lanes.values()
    return state[HEADER_KEY], *((lane.cursors, lane.row, lane.turns, lane.marks) for lane in lanes)


def _agrees(saved: object, reached: object) -> bool:
    """An earlier format has some other keys, and lacks the estimates in "done" and "open"."""
    if isinstance(saved, dict) and isinstance(reached, dict):
        return all(_agrees(saved[key], reached[key]) for key in (saved.keys() & reached.keys()) - {"done", "open"})
    if isinstance(saved, tuple) and isinstance(reached, tuple):
        return len(saved) == len(reached) and all(map(_agrees, saved, reached))
    return saved == reached


def doubt_about_layout(loader: "Loader", state: Mapping[str, str]) -> str | None:
    """A state does not hold the earlier batch sizes, but its first epoch shows the mean."""
    from tokenloom.graphs.plan.stepping import Reached, Stepping
    from tokenloom.graphs.state.saved import read_header

    header, stepping = read_header(state), Stepping.of(loader.assembly.lane_maker)
    room = int(min(NEVER, loader.budget.rows_left(0, loader.layout.together)))
    rows, now = header.row * loader.layout.together, stepping.through(Reached(), room, header.step).rows
    if header.epoch or rows == now:
        return None
    return (
        f"The run took {rows / header.step:,g} rows a step, but this batch size and world size take "
        f"{now / header.step:,g}. Unless the run changed them, pass its own."
    )
