"""Making a learning rate's schedule follow a run's course, whatever size its steps have by now."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tokenloom.graphs.trainers.course import Course
from tokenloom.schemas.errors import OptionError

_PROBES = sorted({round(1.5**power) for power in range(40)})


@contextmanager
def paced(
    scheduler: Any, due: Callable[[], int], around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Iterator[None]:
    """Each `step()` then makes as many steps as are due.

    The class changes and not the object, since trainers and callbacks hold that, and save its attributes.
    """
    kind = type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        with around():
            for _ in range(1 if args or kwargs else due()):  # One that follows a metric has no pace.
                kind.step(self, *args, **kwargs)

    scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})
    try:
        yield
    finally:
        scheduler.__class__ = kind


def since_last_call(ticks: Callable[[], int]) -> Callable[[], int]:
    last = ticks()

    def due() -> int:
        nonlocal last
        before, last = last, ticks()
        return last - before

    return due


def _shapes_of(schedulers: Iterable[Any]) -> tuple[tuple[float | None, ...], ...]:
    """Each LambdaLR's factors at a few steps. One that goes by something else, such as the tokens, has no shape."""
    shapes = (_shape_of(factor) for scheduler in schedulers for factor in getattr(scheduler, "lr_lambdas", ()))
    return tuple(shape if len(set(shape)) > 1 else () for shape in shapes)


def _shape_of(factor: Callable[[int], float]) -> tuple[float | None, ...]:
    def at(step: int) -> float | None:
        try:
            value = float(f"{float(factor(step)):.6g}")
        except Exception:  # The user's function need not hold beyond the run's end.
            return None
        return value if math.isfinite(value) else None

    return tuple(map(at, _PROBES))


def with_schedules(course: Course, before: Course, schedulers: Iterable[Any], is_changed: bool) -> Course:
    """A checkpoint holds no LambdaLR's function, so a script may have made another for a changed layout."""
    shapes = _shapes_of(schedulers)
    if is_changed and course.length == before.length and before.schedules and shapes != before.schedules:
        raise OptionError(
            "The learning rate's schedule differs from that before this resume, so the rate would jump or end "
            f"elsewhere. Make the scheduler with the numbers that the run began with, on {course.first_ranks} "
            f"processes and with steps of {round(course.step_tokens / course.pace):,} tokens: it is then stepped at "
            "the right pace. Or resume with the ranks, batch size and accumulation as they were."
        )
    return course.but(schedules=shapes)
