"""Logging each source's loss from a transformers Trainer."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers import Trainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.losses import SourceLosses


class LossBySource(Trainer):
    """It takes the logits of the forward pass that the Trainer makes anyway."""

    loss_by_source = False
    _batches_of: Loader[Any]
    _trained: SourceLosses | None = None
    _evaluated: SourceLosses | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._trained = None
        return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._trained = self._trained or self._new_losses(inputs)
        with _watching(self._trained, model, inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._evaluated = self._evaluated or self._new_losses(inputs)
        with _watching(self._evaluated, model, inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._trained and "loss" in logs:
            logs |= {f"loss/{name}": own["loss"] for name, own in self._trained.means().items()}
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._evaluated = None
        output: Any = super().evaluation_loop(*args, **kwargs)
        means: dict[str, dict[str, float]] = self._evaluated.means() if self._evaluated else {}
        prefix = kwargs.get("metric_key_prefix", "eval")
        for name, own in means.items():
            if len(means) > 1:
                output.metrics.update({f"{prefix}_{figure}/{name}": value for figure, value in own.items()})
            elif "bits_per_byte" in own:
                output.metrics[f"{prefix}_bits_per_byte"] = own["bits_per_byte"]
        return output

    def _new_losses(self, inputs: Any) -> SourceLosses | None:
        return SourceLosses(self._batches_of) if self.loss_by_source and hasattr(inputs, "info") else None


def _watching(losses: SourceLosses | None, model: Any, inputs: Any) -> AbstractContextManager[None]:
    """A copy of the batch keeps its labels, which a loss may take out."""
    return losses.watching(model, dict(inputs), inputs.info) if losses else nullcontext()
