"""How far a run has come and where it ends, in terms that hold on any number of ranks.

Both are counted in *first steps*: optimizer steps of the size that the run began with. After a resume on twice the
ranks, each step is worth two of them. Where the run began with a schedule of sizes, a first step has the size that
this gives it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from fractions import Fraction
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from tokenloom.graphs.run.loader import Loader
from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.core.ledger import log
from tokenloom.schemas.errors import StateError
from tokenloom.schemas.ramp import Points, Ramp
from tokenloom.schemas.state import COURSE_KEY


class Asked(NamedTuple):
    """The end of a run, as the user gave it."""

    max_steps: int | None = None
    epochs: float | None = None
    max_tokens: int | None = None


class Course(BaseModel, frozen=True):
    step_tokens: PositiveInt
    """In a whole optimizer step, as the run is laid out now."""
    ranks: PositiveInt
    first_ranks: PositiveInt
    first_epoch: int = 0
    resized: bool = False
    pace: Fraction = Fraction(1)
    """The first steps that one step is worth now."""
    done: Fraction = Fraction(0)
    asked: Asked = Asked()
    length: int | None = None
    """Where the data ends the run, this is an estimate, which only the learning rate's schedule needs."""
    over: bool = False
    schedules: tuple[tuple[float | None, ...], ...] = ()
    """What tells the user's schedules from others."""
    ramp: Points = ((0, 1),)
    """How the size of a first step changes over the run."""
    ramp_at: PositiveInt = 1
    """Its value for `pace`."""
    data: str | None = None
    """A digest of the sources' files, since an epoch's length changes with them."""
    accumulate: PositiveInt | None = None
    made: NonNegativeInt | None = None
    """The optimizer steps that were really made, in a checkpoint of a trainer that counts them."""

    @classmethod
    def start(cls, loader: Loader[Any], accumulate: int, ranks: int) -> Self:
        ramp, size = loader.layout.global_sizes, _batch_tokens(loader) * accumulate
        data = digest(repr([source.digest for source in loader.assembly.fingerprint.sources.values()]))
        course = cls(step_tokens=size, ranks=ranks, first_ranks=ranks, data=data, accumulate=accumulate)
        return course if ramp.constant else course.but(ramp=ramp.points, ramp_at=loader.layout.global_batch)

    @classmethod
    def saved_in(cls, state: Mapping[str, str]) -> Self | None:
        try:
            return cls.model_validate_json(state[COURSE_KEY]) if COURSE_KEY in state else None
        except ValidationError as error:
            raise StateError(f"The state's {COURSE_KEY} is damaged: {error.errors()[0]['msg']}.") from None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def laid_out_as(self, now: "Course", tokens: int) -> Self:
        """After so many of the run's tokens."""
        course = self._sized(now.step_tokens, tokens)
        if course.pace != self.pace:
            log.warning(
                f"An optimizer step is {float(course.pace / self.pace):.3g} times as large as before this resume. The "
                "run's end and its learning rate go on by the data, so its number of steps changes."
            )
        resized = self.resized or course.pace != self.pace or _shape(self.ramp, tokens) != _shape(now.ramp, tokens)
        return course.but(ranks=now.ranks, resized=resized, accumulate=now.accumulate)

    def _sized(self, step_tokens: int, tokens: int) -> Self:
        ramp_at = Ramp(self.ramp).at(tokens)
        if (step_tokens, ramp_at) == (self.step_tokens, self.ramp_at):
            return self
        change = Fraction(step_tokens * self.ramp_at, self.step_tokens * ramp_at)
        return self.but(step_tokens=step_tokens, ramp_at=ramp_at, pace=self.pace * change)

    def until_step(self, max_steps: int, steps_done: int, before: "Course") -> Self:
        """`max_steps` counts first steps, unless the user has just worked it out anew for the same tokens."""
        length, earlier = max_steps, self.asked.max_steps
        if earlier and self.length:
            ends = max_steps * self.pace, self.done + (max_steps - steps_done) * self.pace
            is_same = self.pace != before.pace and any(abs(end - self.length) < self.pace for end in ends)
            length = self.length if is_same else math.ceil(Fraction(max_steps * self.length, earlier))
            if is_same and max_steps != earlier:
                log.warning(f"max_steps={max_steps} is taken for the same data as max_steps={earlier} was.")
        return self.but(asked=Asked(max_steps), length=length)

    @property
    def ticks(self) -> int:
        """The steps that a schedule has made. It does not run out before the data does."""
        done = math.floor(self.done)
        return done if self.length is None else min(done, self.length - (not self.over))

    @property
    def steps_left(self) -> int:
        return 0 if self.over else max(1, math.ceil(((self.length or 0) - self.done) / self.pace))

    def batches(self, loader: Loader[Any], accumulate: int) -> Iterator[tuple[Any, Self]]:
        """One pass of the loader or its part before the run's end, each batch with the course after it."""
        course, batches = self, iter(loader)
        counts_tokens = bool(loader.budget.row_tokens)
        while not course.over:
            before, size, left = loader.position.tokens, _batch_tokens(loader), course._batches_left(accumulate)
            with loader.ending_at(before + math.ceil(left * size)) if left < 1 and counts_tokens else nullcontext():
                batch = next(batches, None)
            if batch is None or loader.epoch >= course._end_epoch:
                return
            part = min(Fraction(1), Fraction(loader.position.tokens - before or size, size))
            done = course.done + course.pace * part / accumulate
            ends_pass = loader.epoch != loader.position.epoch or loader.is_spent()
            course = course.but(done=Fraction(math.ceil(done)) if ends_pass else done).at(loader, accumulate)
            yield batch, course

    def at(self, loader: Loader[Any], accumulate: int) -> Self:
        """With the pace at the loader's position, and whether the run is over there."""
        course = (
            self._sized(_batch_tokens(loader) * accumulate, loader.position.tokens)
            if loader.layout.ramp or self.ramp[1:]
            else self
        )
        left = course._batches_left(accumulate)
        has_steps = left >= 1 if loader.options.drop_last else left > 0
        return course.but(over=not has_steps or loader.position.epoch >= self._end_epoch or loader.is_spent())

    def _batches_left(self, accumulate: int) -> Fraction | float:
        if self.length is None or not (self.asked.max_steps or (self.asked.epochs or 0) % 1):
            return math.inf
        return (self.length - self.done) / self.pace * accumulate

    @property
    def _end_epoch(self) -> float:
        return math.inf if self.asked.epochs is None else self.first_epoch + math.ceil(self.asked.epochs)


def _shape(points: Points, tokens: int) -> list[tuple[int, Fraction]]:
    """The changes that are still to come, each as a factor."""
    (_, now), *later = Ramp(points).since(tokens).points
    return [(start, Fraction(size, now)) for start, size in later]


def _batch_tokens(loader: Loader[Any]) -> int:
    """Rows, in a graph without a seq_len."""
    return loader.layout.global_batch * (loader.budget.row_tokens or 1)
