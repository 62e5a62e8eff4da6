"""What the TRL trainers share: getting a loader past a constructor that takes only datasets."""

import inspect
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any, ClassVar

import pyarrow as pa
import torch
from datasets import Dataset
from transformers import Trainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.transformers import USES, WithLoaders, each_of, fit_arguments, report_collator
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Kind

_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
_OF_ALL_TRAINERS = {
    "dataset_num_proc": "workers",
    "max_length": "seq_len",
    "truncation_mode": "overlong",
}
_CHANGE_THE_TEXT = {"formatting_func": "transform", "chat_template_path": "chat_template"}
_CHANGE_THE_TEXT |= {"chat_template_kwargs": "chat_template_kwargs"}


class StandIn(Dataset):  # type: ignore[misc]
    """A dataset that carries a loader. TRL looks at its one record, to tell chats from text."""

    def __init__(self, loader: Loader[Any]) -> None:
        templated = loader.assembly.form.chat_template is not False
        super().__init__(pa.Table.from_pylist([{"messages": _CHAT} if templated else {"text": ""}]))
        self.loader = loader


class TrlWithLoaders(WithLoaders):
    _parent: ClassVar[Any]
    _config: ClassVar[Any]
    _takes: ClassVar[Kind | None] = None
    """What the loader's rows must be, if not tokens to learn."""
    _metrics: dict[str, dict[str, list[float]]]
    _loaders_options: ClassVar[Mapping[str, str]] = {}
    """The parent's further settings that shape data, each with what does that in a loader."""

    def __init__(self, *arguments: Any, check: bool = True, **keywords: Any) -> None:
        given = inspect.signature(self._parent).bind(*arguments, **keywords).arguments
        given["args"] = given.get("args") or self._config()
        train, held = given.get("train_dataset"), given.get("eval_dataset")
        data = each_of(train) + each_of(held)
        loaders = [one for one in data if isinstance(one, Loader)]
        for loader in loaders:
            self._refuse_other_rows(loader)
        tracker = None
        if isinstance(train, Loader):
            tracker = fit_arguments(given["args"], train, self._lines_in_batch(given["args"], train))
        if loaders:
            self._report_unused(given, only_loaders=len(loaders) == len(data))
        for loader in loaders:
            _report_other_processor(given.get("processing_class"), loader)
        if loaders and loaders[0].encoder and given.get("processing_class") is None:
            processor = loaders[0].assembly.form.processor
            # TRL sets its pad token.
            given["processing_class"] = deepcopy(processor.loaded if processor else loaders[0].encoder.tokenizer)
        self._before_parent(given, loaders)
        super().__init__(**given | {"train_dataset": _standing_in(train), "eval_dataset": _standing_in(held)})
        for loader in loaders:
            self._refuse_misfit(loader)
            self._report_other_padding(loader)
        if tracker:
            self._follow(tracker, check)

    def _lines_in_batch(self, args: Any, loader: Loader[Any]) -> int:
        """What the trainer is to take for its batch size."""
        return loader.layout.batch_size

    def _before_parent(self, given: dict[str, Any], loaders: list[Loader[Any]]) -> None:
        """It may change the constructor's arguments."""

    def _report_unused(self, given: Mapping[str, Any], only_loaders: bool) -> None:
        """Beside a dataset a setting has a use, but the loader's rows would differ from the dataset's."""
        args = given["args"]
        report_collator(given.get("data_collator"), only_loaders)
        changed = {name for name, value in given.items() if value is not None}
        changed |= {one.name for one in fields(args) if getattr(args, one.name) != one.default}
        if only_loaders and (name := min(changed & _CHANGE_THE_TEXT.keys(), default=None)):
            raise OptionError(f"{name} would not reach the loader's data. Give the loader {_CHANGE_THE_TEXT[name]}.")
        options = {**_OF_ALL_TRAINERS, **self._loaders_options, **_CHANGE_THE_TEXT}
        for name in sorted(changed & options.keys()):
            warnings.warn(f"{name} has no effect on a loader, which has {options[name]}.", stacklevel=3)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """TRL's own would prepare a loader as a dataset. The Trainer's comes back here for each entry of a dict."""
        if any(map(self._loader_in, each_of(eval_dataset))):
            return Trainer.evaluate(self, eval_dataset, *args, **kwargs)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """TRL's own count of tokens has a packed row's padding, and the fillers."""
        for metrics in self._metrics.values():
            if self.loader is not None and "num_tokens" in metrics:
                metrics["num_tokens"] = [self._tokens_trained]
        super().log(logs, *args, **kwargs)

    def _evaluating(self, loader: Loader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        """TRL logs the mean of the batches' figures, which would weigh a short batch as a full one."""
        metrics, sums, totals = self._metrics["eval"], defaultdict[str, float](float), Counter[str]()
        metrics.clear()
        for batch in super()._evaluating(loader, batches):
            yield batch
            weights = self._weights_of_figures(batch)
            for name in metrics.keys() - {"num_tokens"}:
                weight = weights.get(name.rpartition("/")[2], weights[""])
                values = [value for value in metrics.pop(name) if not math.isnan(value)]
                sums[name] += weight * sum(values)
                totals[name] += weight * len(values)
        metrics.update({name: [sums[name] / totals[name]] for name in sorted(+totals)})

    def _weights_of_figures(self, batch: Batch) -> dict[str, int]:
        """Over all ranks, by the last part of a figure's name. That of "" is for all others."""
        return {"": int(self._rows_of_ranks(self._weight_of(batch, self._targets_in(batch))).sum())}

    def _loader_in(self, data: Any) -> Loader[Any] | None:
        return data.loader if isinstance(data, StandIn) else super()._loader_in(data)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, StandIn):
            return dataset
        return self._parent._prepare_dataset(self, dataset, *args, **kwargs)

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        self._refuse_other_rows(loader)

    def _refuse_other_rows(self, loader: Loader[Any]) -> None:
        if loader.convert:
            raise OptionError("This preset gives a paper's own structure, which TRL cannot read. Call its graph.")
        if self._takes and (kind := loader.assembly.form.rows_are) != self._takes:
            wanted, trainers = USES[self._takes], USES[kind].trainers
            raise OptionError(f"This loader gives no {wanted.gives}. Use graphs.{wanted.graph}, or {trainers}.")

    def _loss_is_the_users(self) -> bool:
        """TRL computes the loss, whatever the model."""
        return callable(self.compute_loss_func) or self._calls_the_model_itself()

    def _refuse_left_padding(self, loader: Loader[Any], why: str) -> None:
        if loader.assembly.form.pads_left:
            raise OptionError(f'{why}, so the loader must pad on the right. Leave out padding_side="left".')

    def _report_other_padding(self, loader: Loader[Any]) -> None:
        """Only after the parent, which settles the default, "auto", by device and model."""
        args: Any = self.args
        form, wanted = loader.assembly.form, args.pad_to_multiple_of
        option = "pad_to_multiple_of" if form.width_multiple else "seq_len"
        if wanted and (form.width_multiple or form.seq_len or 1) % wanted:
            remedy = f"For TRL's widths, make the loader's {option} a multiple of {wanted}."
            warnings.warn(f"pad_to_multiple_of has no effect on a loader. {remedy}", stacklevel=3)

    def _rows_of_ranks(self, rows: int) -> torch.Tensor:
        """In an epoch's last step the ranks have unequal numbers of rows, and some may have only a filler."""
        counts: torch.Tensor = self.accelerator.gather(torch.tensor([rows], device=self.args.device))
        return counts

    def _gatherer_of(self, is_real: list[bool]) -> Callable[[torch.Tensor], torch.Tensor]:
        """It gathers a value for each line from all ranks, and leaves out those that are not real."""
        gather, real = self.accelerator.gather, torch.tensor(is_real, device=self.args.device)
        most = int(self._rows_of_ranks(len(real)).max())

        def of_all(value: torch.Tensor) -> Any:
            return gather(torch.cat([value, value.new_zeros(most - len(value), *value.shape[1:])]))

        all_real = of_all(real)
        return lambda value: of_all(value)[all_real] if value.ndim else gather(value)


def _report_other_processor(given: Any, loader: Loader[Any]) -> None:
    own = loader.assembly.form.processor
    if own and hasattr(given, "image_processor") and repr(given.image_processor) != repr(own.loaded.image_processor):
        remedy = "Leave it out, or the checkpoints will hold other settings than the model was trained with."
        warnings.warn(
            f"processing_class has no effect on a loader, which has its own processor. {remedy}", stacklevel=3
        )


def _standing_in(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _standing_in(one) for name, one in data.items()}
    return StandIn(data) if isinstance(data, Loader) else data
