"""Making a learning rate's schedule follow a run's course, whatever size its steps have by now."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tokenloom.graphs.trainers.course import Course
from tokenloom.schemas.errors import OptionError


def pace(
    scheduler: Any, due: Callable[[], int], around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Callable[[], None]:
    """Each `step()` then makes as many steps as are due. It gives a function that undoes this.

    The class changes and not the object, since trainers and callbacks hold that, and save its attributes.
    """
    kind = type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        with around():
            for _ in range(1 if args or kwargs else due()):  # One that follows a metric has no pace.
                kind.step(self, *args, **kwargs)

    scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})
    return lambda: setattr(scheduler, "__class__", kind)


def since_last_call(ticks: Callable[[], int]) -> Callable[[], int]:
    last = ticks()

    def due() -> int:
        nonlocal last
        before, last = last, ticks()
        return last - before

    return due


def refuse_a_jump(scheduler: Any, course: Course) -> None:
    """A checkpoint holds no LambdaLR's function, so a script may have made another for the new layout."""
    if not hasattr(scheduler, "lr_lambdas"):
        return
    for factor, base, saved in zip(scheduler.lr_lambdas, scheduler.base_lrs, scheduler.get_last_lr(), strict=True):
        now = factor(scheduler.last_epoch)
        goes_by_steps = not now == factor(0) == factor(1)
        if goes_by_steps and not math.isclose(base * now, saved, rel_tol=1e-6):
            raise OptionError(
                f"At this resume the learning rate would jump from {saved:.3g} to {base * now:.3g}. Make the scheduler "
                f"with the numbers that the run began with, on {course.first_ranks} processes and with steps of "
                f"{round(course.step_tokens / course.pace):,} tokens: it is then stepped at the right pace. Or resume "
                "with the ranks, batch size and accumulation as they were."
            )
