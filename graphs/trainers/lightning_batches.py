"""Following the batches that Lightning hands to a module: their info in validation, and each source's loss."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.losses import SourceLosses
from tokenloom.schemas.errors import OptionError


class BatchWatcher(Callback):
    """For a LoaderDataModule. With `logs_losses`, it takes the logits of the forward pass that is made anyway."""

    def __init__(self, data: Any, logs_losses: bool) -> None:
        self._data, self._logs_losses = data, logs_losses
        self._watch, self._step = ExitStack(), 0
        self.validation: Mapping[str, Loader[Any]] = {}
        self.info: Any = None
        """That of the batch in `validation_step`."""
        self._waiting: dict[int, deque[Any]] = {}
        """For each validation loader, the info of the batches that Lightning has read and not yet used."""

    def join(self, trainer: Any) -> None:
        """It comes first, so that the other callbacks see its figures."""
        trainer.callbacks = [self, *(one for one in trainer.callbacks if not isinstance(one, BatchWatcher))]

    def noting(self, number: int, batches: Iterable[Any]) -> Iterator[Any]:
        self._waiting[number] = waiting = deque[Any]()
        for batch in batches:
            waiting.append(getattr(batch, "info", None))
            yield batch

    def on_train_start(self, trainer: Any, module: Any) -> None:
        is_wanted = self._logs_losses and trainer.datamodule is self._data
        self._trained = SourceLosses(self._data.loader) if is_wanted else None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._step = trainer.global_step
        if self._trained:
            self._begin(self._trained, batch)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._watch.close()
        every = trainer.log_every_n_steps
        if self._trained and every and self._step // every != trainer.global_step // every:
            module.log_dict({f"loss/{name}": own["loss"] for name, own in self._trained.means().items()}, batch_size=1)

    def on_validation_epoch_start(self, trainer: Any, module: Any) -> None:
        self._evaluated: dict[int, SourceLosses] = {}

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, _: int, number: int = 0) -> None:
        self.info = waiting.popleft() if (waiting := self._waiting.get(number)) else None
        if self.info and self._logs_losses:
            if number not in self._evaluated:
                self._evaluated[number] = SourceLosses(list(self.validation.values())[number])
            self._begin(self._evaluated[number], batch)

    def on_validation_batch_end(self, *_: Any) -> None:
        self._watch.close()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._waiting = {}
        for number, losses in self._evaluated.items():
            loader, means = list(self.validation)[number], losses.means()
            for source, own in means.items():
                name = "/".join(filter(None, (loader, source))) if len(means) > 1 else loader or source
                module.log_dict({f"val_{figure}/{name}": value for figure, value in own.items()})

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._watch.__exit__(type(exception), exception, exception.__traceback__)

    def _begin(self, losses: SourceLosses, batch: Any) -> None:
        if (model := self._data._model) is None:
            raise OptionError(
                "loss_by_source needs a part of the module that takes input_ids and gives logits, as a transformers "
                "model does. Leave it out, and give your per-token losses to SourceLosses."
            )
        self._watch.enter_context(losses.watching(model, dict(batch), self._data.info))
