"""Loading all the weights of a checkpoint under a transformers Trainer."""

from contextlib import AbstractContextManager
from typing import Any

from transformers import PreTrainedModel, Trainer

from tokenloom.graphs.trainers.common import with_attributes


class SavedWeights(Trainer):
    """LLaVA, Gemma 3, Mixtral and others are saved under the hub's names, which only `from_pretrained` turns back.

    The Trainer of transformers 5.27 loads without it, logs that keys are missing, and goes on with the first weights.
    """

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._with_renamed_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with self._with_renamed_weights(str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _with_renamed_weights(self, folder: str) -> AbstractContextManager[None]:
        report = self._issue_warnings_after_load

        def load_the_rest(result: Any) -> None:
            model = self.model
            if isinstance(model, PreTrainedModel) and result and result.missing_keys and result.unexpected_keys:
                widest = max({one.dtype for one in model.parameters()}, key=lambda dtype: dtype.itemsize)
                # A subclass may have arguments of its own. What it adds was saved under its own names.
                stock: Any = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
                saved = stock.from_pretrained(folder, dtype=widest, output_loading_info=True)
                weights, told = saved[0].state_dict(), saved[1]
                found = weights.keys() & {*result.missing_keys} - {*told["missing_keys"]}
                model.load_state_dict({name: weights[name] for name in found}, strict=False)
                result = type(result)(sorted({*result.missing_keys} - found), sorted(told["unexpected_keys"]))
            report(result)

        return with_attributes(self, _issue_warnings_after_load=load_the_rest)
