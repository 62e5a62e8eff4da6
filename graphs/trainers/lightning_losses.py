"""Logging each source's loss under Lightning."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback

from tokenloom.graphs.trainers.losses import SourceLosses
from tokenloom.schemas.errors import OptionError


class LossBySource(Callback):
    """It takes the logits of the forward pass that the module makes anyway, for a LoaderDataModule's batches."""

    def __init__(self, data: Any) -> None:
        self.data, self._watch, self._step = data, ExitStack(), 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._trained = SourceLosses(self.data.loader)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._step = trainer.global_step
        self._begin(self._trained, batch)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._watch.close()
        every = trainer.log_every_n_steps
        if every and self._step // every != trainer.global_step // every:
            module.log_dict({f"loss/{name}": own["loss"] for name, own in self._trained.means().items()}, batch_size=1)

    def on_validation_epoch_start(self, trainer: Any, module: Any) -> None:
        self._evaluated: dict[int, SourceLosses] = {}

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, _: int, number: int = 0) -> None:
        if number not in self._evaluated:
            self._evaluated[number] = SourceLosses(list(self.data.validation_loaders.values())[number])
        self._begin(self._evaluated[number], batch)

    def on_validation_batch_end(self, *_: Any) -> None:
        self._watch.close()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        for number, losses in self._evaluated.items():
            loader, means = list(self.data.validation_loaders)[number], losses.means()
            for source, own in means.items():
                name = "/".join(filter(None, (loader, source))) if len(means) > 1 else loader or source
                module.log_dict({f"val_{figure}/{name}": value for figure, value in own.items()})

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._watch.__exit__(type(exception), exception, exception.__traceback__)

    def _begin(self, losses: SourceLosses, batch: Any) -> None:
        if (model := self.data.model) is None:
            raise OptionError(
                "loss_by_source needs a part of the module that takes input_ids and gives logits, as a transformers "
                "model does. Leave it out, and give your per-token losses to SourceLosses."
            )
        self._watch.enter_context(losses.watching(model, dict(batch), self.data.info))
