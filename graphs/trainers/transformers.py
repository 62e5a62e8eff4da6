"""A loader under the transformers Trainer."""

import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenloom.graphs.model_check import ONE_PROCESS_ON_SEVERAL_GPUS
from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import (
    Passes,
    check_parallelism,
    check_ranks,
    fitted,
    from_extra,
    idle_keys,
    refuse_a_wrong_model,
    require_methods,
    validation_passes,
)
from tokenloom.schemas.batch import IGNORE_INDEX, Batch
from tokenloom.schemas.errors import OptionError

with from_extra("trainer"):
    import accelerate  # noqa: F401  The Trainer itself would miss it only later.
    import transformers
    from accelerate.data_loader import DataLoaderStateMixin
    from packaging.version import Version
    from transformers import Trainer, TrainerState, TrainingArguments

    from tokenloom.graphs.trainers.saved_weights import SavedWeights
    from tokenloom.graphs.trainers.tracker import STATE_KEY as STATE_KEY
    from tokenloom.graphs.trainers.tracker import Tracker
    from tokenloom.graphs.trainers.trainer_losses import LossBySource
    from tokenloom.graphs.trainers.weighing import Weighing

_STEPS_ON_A_SHORT_GROUP = "5.27.1"
_LOADERS_OPTIONS = {
    "auto_find_batch_size": "batch_size",
    "data_seed": "seed",
    "train_sampling_strategy": "shuffle and group_by_length",
}
_PRIVATE = (
    "_prepare_inputs",
    "_inner_training_loop",
    "_issue_warnings_after_load",
    "_prepare_for_training",
    "_save_checkpoint",
    "_track_num_input_tokens",
)


class Use(NamedTuple):
    gives: str
    graph: str
    trainers: str


USES = {
    None: Use("tokens to learn", "sft", "LoaderSFTTrainer"),
    "pairs": Use("preference pairs", "dpo", "LoaderDPOTrainer or LoaderRewardTrainer"),
    "verdicts": Use("answers with verdicts", "kto", "LoaderKTOTrainer"),
    "prompts": Use("prompts", "prompts", "LoaderGRPOTrainer"),
}
"""By a form's `rows_are`."""


class WithLoaders(LossBySource, SavedWeights, Weighing):
    """What makes a Trainer, or a subclass of it, take loaders. It treats other data as its parent does."""

    loader: Any = None
    """The loader that it trains on."""
    _is_starting = False

    def _follow(self, tracker: Tracker, check: bool) -> None:
        """Call it once the parent is made, with what `fit_arguments` gave."""
        self.loader, self._tracker, self._check = tracker.loader, tracker, check
        self.callback_handler.callbacks.insert(0, tracker)

    def _loader_in(self, data: Any) -> Loader[Any] | None:
        return data if isinstance(data, Loader) else None

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        if self._loss_is_the_users():
            return
        if kind := loader.assembly.form.rows_are:
            gives, _, trainers = USES[kind]
            raise OptionError(
                f"This loader gives {gives}, which the model's own loss cannot learn from. Use {trainers} of "
                "tokenloom.graphs.trainers.trl, or write a loss in a subclass's compute_loss."
            )
        if (index := loader.assembly.form.ignore_index) != IGNORE_INDEX:
            raise OptionError(f"The model's loss would take ignore_index={index} for a target. Leave that option out.")

    def _refuse_set_up(self, loader: Loader[Any]) -> None:
        is_quantized = any(getattr(self.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
        if self.args.n_gpu > 1 and not is_quantized:
            raise OptionError(ONE_PROCESS_ON_SEVERAL_GPUS)
        check_parallelism(loader, self.get_cp_size(), self.get_sp_size())
        check_ranks(loader, int(self.args.world_size) // (self.get_tp_size() * self.get_cp_size()))

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if self.loader is None:
            return super()._inner_training_loop(*arguments, **keywords)
        self._refuse_set_up(self.loader)
        folder, is_a_trial = keywords["resume_from_checkpoint"], keywords["trial"] is not None
        saved = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json")) if folder else None
        own_scheduler = self.lr_scheduler is not None and not self._created_lr_scheduler
        self._tracker.begin(self.args, saved, from_the_start=is_a_trial, own_scheduler=own_scheduler)
        try:
            self._is_starting = True
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            self._is_starting = False
            self._tracker.end()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not self._is_starting:
            return values
        # Only the data ends an epoch, and the schedule has the length that it had before any resume.
        rows, length = values[4], max(1, self._tracker.course.length or 0)
        samples = round(length / self._tracker.course.pace) * rows
        return sys.maxsize, sys.maxsize, samples, samples, rows, sys.maxsize * args.gradient_accumulation_steps, length

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments, **keywords)  # type: ignore[no-untyped-call]
        if self._is_starting:
            self._is_starting = False
            self.callback_handler.train_dataloader = self.get_train_dataloader()
            if self._check:
                refuse_a_wrong_model(
                    self.loader, self.model, loss=False, whole_batches=not self._calls_the_model_itself()
                )
        return prepared

    def get_train_dataloader(self) -> Any:
        """Only the training loop gets the loader's own batches. Anyone else looks at those of a twin."""
        if self.loader is None:
            return super().get_train_dataloader()
        one_pass = self._tracker.one_pass if self._is_starting else self._look_ahead
        return Passes(lambda: fitted(one_pass(), idle_keys(self.loader, self.model)))

    def _look_ahead(self) -> Iterator[Any]:
        with self.loader.twin() as twin:
            twin.load_own_files(self.loader.state_dict())
            yield from twin

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._batches_of = self.loader
        batches, count = super().get_batch_samples(*args, **kwargs)
        if self.loader is not None and not batches:
            self.control.should_epoch_stop = True
        return batches, count

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset
        data = given[eval_dataset] if isinstance(eval_dataset, str) else given if eval_dataset is None else eval_dataset
        if (loader := self._loader_in(data)) is None:
            return super().get_eval_dataloader(eval_dataset)
        self._refuse_misfit(loader)
        self._refuse_set_up(loader)
        passes = validation_passes(loader, idle_keys(loader, self.model))
        return Passes(lambda: self._evaluating(loader, iter(passes)))

    def _evaluating(self, loader: Loader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        """`batch_eval_metrics` asks Accelerate whether a batch is the last."""
        state, before = _PassState(), getattr(self, "_batches_of", loader)
        state.gradient_state, self._batches_of = self.accelerator.gradient_state, loader
        state.begin()
        try:
            batch = next(batches, None)
            while batch is not None:
                following = next(batches, None)
                state.end_of_dataloader = following is None
                yield batch
                batch = following
        finally:
            state.end()
            self._batches_of = before

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if self._loader_in(test_dataset):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        return Batch.of(prepared, inputs.info) if isinstance(inputs, Batch) else prepared

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # In trainer_state.json it is on disk before older checkpoints are deleted, which `on_save` is too late for.
        if self.loader is not None:
            self._tracker.save_in(self.state)
        super()._save_checkpoint(*args, **kwargs)


class _PassState(DataLoaderStateMixin):  # type: ignore[misc]
    gradient_state: Any


class LoaderTrainer(WithLoaders):
    """A Trainer whose `train_dataset` is a loader, and whose `eval_dataset` may be one, or a dict of them.

    It sets `args.per_device_train_batch_size`, `args.ignore_data_skip` and, where it is not given, `args.max_steps`.
    With `check`, it raises what `loader.check` finds when training begins. With `loss_by_source`, it logs each source's
    loss in training, and the bits per byte of each evaluation.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        args: TrainingArguments,
        train_dataset: Loader[Any],
        check: bool = True,
        loss_by_source: bool = False,
        **others: Any,
    ) -> None:
        only_loaders = all(isinstance(one, Loader) for one in each_of(others.get("eval_dataset")))
        report_collator(others.get("data_collator"), only_loaders)
        tracker = fit_arguments(args, train_dataset, train_dataset.layout.batch_size)
        super().__init__(model, args=args, train_dataset=train_dataset, **others)
        self._refuse_misfit(train_dataset)
        self._follow(tracker, check)
        self.loss_by_source = loss_by_source


def fit_arguments(args: TrainingArguments, loader: Loader[Any], batch_size: int) -> Tracker:
    if Version(transformers.__version__) < Version(_STEPS_ON_A_SHORT_GROUP):
        raise OptionError(
            f"The Trainer of transformers {transformers.__version__} would carry an epoch's last batches over into the "
            f'next epoch\'s step. Run: pip install "transformers>={_STEPS_ON_A_SHORT_GROUP}"'
        )
    require_methods(Trainer, *_PRIVATE)
    for name, option in _LOADERS_OPTIONS.items():
        if getattr(args, name, None) != getattr(type(args), name, None):
            warnings.warn(f"{name} has no effect on a loader, which has {option}.", stacklevel=3)
    args.per_device_train_batch_size, args.ignore_data_skip = batch_size, True
    args.auto_find_batch_size = False  # Each new try would lose the batches of the one before.
    return Tracker(loader, args)


def each_of(data: Any) -> list[Any]:
    """What a Trainer takes as data may be one set, a dict of them, or None."""
    return [one for one in (data.values() if isinstance(data, dict) else [data]) if one is not None]


def report_collator(collator: Any, only_loaders: bool) -> None:
    """The libraries' own only pad, as a loader does, unless they hide tokens."""
    if collator is None:
        return
    only_pads = getattr(collator, "__module__", "").startswith(("transformers.", "trl."))
    if only_loaders and (not only_pads or getattr(collator, "mlm", False)):
        raise OptionError(
            "data_collator would not reach the loader's batches. Leave it out, and do its work with the loader's "
            "train_on, with graphs.mlm, or in a step of your own."
        )
    warnings.warn("data_collator has no effect on a loader, which has steps.", stacklevel=3)
