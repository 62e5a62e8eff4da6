"""A loader under the transformers Trainer."""

import math
from typing import Any

import torch

from tokenloom.graphs.loader import Loader
from tokenloom.graphs.state import read_header
from tokenloom.graphs.trainers.common import (
    Passes,
    Snapshot,
    check_ranks,
    from_extra,
    no_saved_state,
    validation_passes,
)
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError

with from_extra("trainer"):
    import accelerate  # noqa: F401  The Trainer itself would miss it only later.
    from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

STATE_KEY = "tokenloom"


class LoaderTrainer(Trainer):
    """A Trainer whose `train_dataset` is a loader, and whose `eval_dataset` may be one, or a dict of them.

    It sets `args.per_device_train_batch_size`, `args.ignore_data_skip` and, where it is not given, `args.max_steps`.
    """

    def __init__(self, model: Any = None, *, args: TrainingArguments, train_dataset: Loader, **others: Any) -> None:
        if args.max_steps <= 0:
            if not train_dataset.finite:
                raise OptionError("The loader is endless. Set max_steps, or make it with repeat=False.")
            steps = math.ceil(train_dataset.count() / args.gradient_accumulation_steps)
            args.max_steps = math.ceil(args.num_train_epochs * steps)
        args.per_device_train_batch_size, args.ignore_data_skip = train_dataset.layout.batch_size, True
        super().__init__(model, args=args, train_dataset=train_dataset, **others)
        self.loader, self._tracker = train_dataset, _Tracker(train_dataset)
        self.add_callback(self._tracker)
        self._eval_sums = torch.zeros(2)

    def get_train_dataloader(self) -> Any:
        check_ranks(self.loader, self._data_parallel_size())
        # Without a length, the Trainer would take one more step after loading a finished run.
        return Passes(lambda: iter(self.loader if self.state.global_step < self.state.max_steps else ()))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset
        data = given[eval_dataset] if isinstance(eval_dataset, str) else given if eval_dataset is None else eval_dataset
        if not isinstance(data, Loader):
            return super().get_eval_dataloader(eval_dataset)
        check_ranks(data, self._data_parallel_size())
        return validation_passes(data)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over targets, where the Trainer's would weigh a short step as a full one."""
        self._eval_sums = torch.zeros(2, device=self.args.device)
        output: Any = super().evaluation_loop(*args, **kwargs)
        loss, weight = self.accelerator.reduce(self._eval_sums, "sum").tolist()
        if weight:
            output.metrics[kwargs.get("metric_key_prefix", "eval") + "_loss"] = loss / weight
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if not isinstance(inputs, Batch):
            return loss, *outputs
        if loss is not None:
            divisor = super()._get_num_items_in_batch([inputs], self.args.device)
            if weight := inputs.info.num_targets if divisor is None else float(torch.as_tensor(divisor).sum()):
                self._eval_sums += torch.stack([loss.float() * weight, loss.new_tensor(weight, dtype=torch.float)])
        # Gathering needs as many rows on each rank, which a short last step does not give.
        pad = self.accelerator.pad_across_processes
        return loss, *(None if output is None else pad(output, dim=0, pad_index=-100) for output in outputs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        return Batch.of(prepared, inputs.info) if isinstance(inputs, Batch) else prepared

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Never 0, so that a step without a target has loss 0."""
        count = super()._get_num_items_in_batch(batch_samples, device)
        return None if count is None else count + (count == 0)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # In trainer_state.json it is on disk before older checkpoints are deleted, which `on_save` is too late for.
        _saved_beside(self.state)[STATE_KEY] = self._tracker.stepped.gather()
        super()._save_checkpoint(*args, **kwargs)

    def _data_parallel_size(self) -> int:
        per_rank = self._train_batch_size * self.args.gradient_accumulation_steps
        return self.get_total_train_batch_size(self.args) // per_rank


class _Tracker(TrainerCallback):
    """Loads a checkpoint's position, and keeps that of the last optimizer step: the Trainer reads a step ahead."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.stepped = loader, Snapshot(loader.state_dict())

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **others: Any) -> None:
        if STATE_KEY in _saved_beside(state):
            self._loader.load_state_dict(_saved_beside(state)[STATE_KEY])
        elif state.global_step:
            raise no_saved_state("LoaderTrainer")
        self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **others: Any) -> None:
        self.stepped = Snapshot(self._loader.state_dict())
        if self._loader.finite:
            state.epoch = read_header(self.stepped.state).epoch

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **others: Any) -> None:
        self._loader.close()


def _saved_beside(state: Any) -> dict[str, Any]:
    """The one part of a TrainerState that takes other keys."""
    saved: dict[str, Any] = state.stateful_callbacks
    return saved
