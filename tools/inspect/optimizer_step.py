"""Finding the batches of an optimizer step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.ramp import NEVER, Ramp

if TYPE_CHECKING:
    from tokenloom.graphs import Loader


def batches_of(loader: "Loader", state: Mapping[str, str] | None, step: int, accumulate: Any) -> tuple[int, int]:
    """The `info.step` of its first batch, and their number. The first optimizer step is 1.

    It counts on from the loaded `state` if that knows its own optimizer step, and otherwise from the run's start.
    """
    from tokenloom.graphs.plan.stepping import Reached, Stepping
    from tokenloom.graphs.trainers.course import Course

    course = Course.saved_in(state or {})
    accumulate = accumulate or (course and course.accumulate)
    if step < 1 or not accumulate:
        raise OptionError(
            "optimizer_step counts from 1, and needs accumulate: the batches in a step, or their schedule. "
            "Pass 1 for a run without accumulation."
        )
    at, epoch, used = Reached(), 0, 0
    if course and course.made is not None and course.made < step:
        position = loader.position
        at, epoch, used = Reached(course.made, position.step, position.tokens), position.epoch, position.epoch_row
    together, options = loader.layout.together, loader.options
    stepping = Stepping.of(loader.assembly.lane_maker, Ramp.of(accumulate, "accumulate"), options.skip_steps)
    while room := loader.budget.rows_left(at.tokens, together):
        rows = int(min(room, loader.count_rows(epoch) - used * together if loader.finite else NEVER))
        before, after = (stepping.through(at, rows, last) for last in (step - 1, step))
        if after.steps == step:
            return before.batches, after.batches - before.batches - options.skipped(before.batches, after.batches)
        if after == at and not used:
            break
        at, epoch, used = after, epoch + 1, 0
    raise OptionError(f"The run ends after {at.steps:,} optimizer steps, before step {step:,}.")
