"""A loader under Accelerate."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from typing import Any, NoReturn

from tokenloom.graphs.model_check.signature import embedding_of
from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import (
    Snapshot,
    check_parallelism,
    check_ranks,
    fitted,
    from_extra,
    idle_keys,
    load_checkpointed,
    refuse_a_wrong_model,
)
from tokenloom.graphs.trainers.course import Course
from tokenloom.graphs.trainers.schedules import paced, since_last_call, with_schedules
from tokenloom.graphs.trainers.steps import optimizer_steps
from tokenloom.nodes.steps.batch.to_device import map_tensors

with from_extra("accelerate"):
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.scheduler import AcceleratedScheduler


class AcceleratedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Stands in for `accelerator.prepare(loader)`, and registers itself for `save_state` and `load_state`.

    Batches are on the accelerator's device, and `accelerator.accumulate` steps at an epoch's end. For `normalize`, see
    `optimizer_steps`. With `check`, it raises what `loader.check` finds in `model`, or else in the prepared one.
    """

    def __init__(
        self,
        loader: Loader[Any],
        accelerator: Accelerator,
        *,
        normalize: bool = True,
        model: Any = None,
        check: bool = True,
    ) -> None:
        config = accelerator.parallelism_config
        self._parts = config.cp_size if config else 1
        check_parallelism(loader, self._parts, config.sp_size if config else 1)
        check_ranks(loader, accelerator.num_processes // (config.non_data_parallel_size if config else 1))
        self.loader, self.gradient_state = loader, accelerator.gradient_state
        self._accelerator, self._normalize, self._model, self._check = accelerator, normalize, model, check
        self._rest_of_step: deque[Any] = deque()
        self._ends_pass = False
        self._course = self._laid_out_now()
        """After the last batch that was read."""
        self._stepped = Snapshot(loader.state_dict(), self._course)
        self._step_when_given = self._stepped.step
        self._to_follow: Course | None = self._course
        self._pacing = ExitStack()
        accelerator.register_for_checkpointing(self)
        if check and model is not None:
            refuse_a_wrong_model(loader, model, loss=normalize, whole_batches=True)

    @property
    def steps(self) -> int:
        """The optimizer steps so far, in the size that the run began with. A loop that ends by it ends by the data."""
        return self._stepped.course.ticks if self._stepped.course else 0

    @property
    def dataset(self) -> NoReturn:
        raise AttributeError(
            "A loader has no dataset, and needs no skip_first_batches: load_state has put it in place."
        )

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self.loader
        self._find_model()
        if self._to_follow:
            self._follow(self._to_follow)
        if loader.finite:
            self._rest_of_step.clear()
        self.begin()
        try:
            yield from self._hand_out()
            size = accelerator.gradient_accumulation_steps
            batches = fitted(self._read(size), idle_keys(loader, self._model))
            for step in optimizer_steps(
                batches, size, accelerator.device, normalize=self._normalize, context_parallel=self._parts
            ):
                # A loaded count may be from the middle of a step, or from another accumulation.
                accelerator.step = 0
                self._rest_of_step.extend(step)
                self._ends_pass = len(step) < size or loader.position.epoch_row == 0
                yield from self._hand_out()
        finally:
            self.end()

    def state_dict(self) -> dict[str, str]:
        """The whole state after the last optimizer step, as a checkpoint holds no gradients. All ranks must call it."""
        return self._stepped.gather()

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        load_checkpointed(self.loader, state_dict, self._step_when_given)
        self._rest_of_step.clear()
        steps = self.loader.position.step // self._accelerator.gradient_accumulation_steps
        self._to_follow = self._course = Course.saved_in(state_dict) or self._laid_out_now().but(done=Fraction(steps))
        self._stepped = Snapshot(self.loader.state_dict(), self._course)

    def _laid_out_now(self) -> Course:
        accelerator = self._accelerator
        return Course.start(self.loader, accelerator.gradient_accumulation_steps, accelerator.num_processes)

    def _find_model(self) -> None:
        """The loop may call it in a way of its own, so only what holds for any call is checked."""
        if self._model is None:
            trained = (one for one in self._accelerator._models if any(part.requires_grad for part in one.parameters()))
            self._model = next(filter(embedding_of, trained), None)
            if self._check and self._model is not None:
                refuse_a_wrong_model(self.loader, self._model, loss=False, whole_batches=False)

    def _follow(self, saved: Course) -> None:
        """Only once the loop starts, since a scheduler may be prepared last."""
        course = saved.laid_out_as(self._laid_out_now(), self.loader.position.tokens)
        schedulers = [one for one in self._accelerator._schedulers if one.step_with_optimizer]
        is_changed = (course.pace, course.ranks) != (saved.pace, saved.ranks)
        self._course = with_schedules(course, saved, (one.scheduler for one in schedulers), is_changed)
        self._to_follow = None
        self._pacing.close()
        for prepared in schedulers if course.resized or course.ranks != course.first_ranks else ():
            # Accelerate's own wrapper makes a step for each process.
            each = course.first_ranks if type(prepared) is AcceleratedScheduler and not prepared.split_batches else 1
            self._pacing.enter_context(paced(prepared.scheduler, since_last_call(partial(self._steps_times, each))))

    def _steps_times(self, each: int) -> int:
        return self.steps * each

    def _read(self, size: int) -> Iterator[Any]:
        self.loader.start_of_pass()
        for batch, course in self._course.at(self.loader, size).batches(self.loader, size):
            self._course = course
            yield batch

    def _hand_out(self) -> Iterator[Any]:
        while self._rest_of_step:
            batch = self._rest_of_step.popleft()
            if not self._rest_of_step:
                self._stepped = Snapshot(self.loader.state_dict(), self._course)
                self.end_of_dataloader = self._ends_pass
            yield map_tensors(batch, lambda tensor: tensor.to(self._accelerator.device))
