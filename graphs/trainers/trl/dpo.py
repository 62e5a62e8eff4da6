"""Preference tuning."""

import warnings
from typing import Any

from trl import DPOConfig, DPOTrainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import require_methods, with_attributes
from tokenloom.graphs.trainers.trl.base import StandIn, TrlWithLoaders
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError

require_methods(DPOTrainer, "_prepare_dataset", "_precompute_ref_logps")
_AS_THEY_ARE = ("input_ids", "attention_mask", "position_ids", "ref_chosen_logps", "ref_rejected_logps")


class LoaderDPOTrainer(TrlWithLoaders, DPOTrainer):  # type: ignore[misc]
    """A DPOTrainer whose `train_dataset` or `eval_dataset` may be a `dpo` loader.

    It takes its parent's arguments, and `check` as LoaderTrainer does. If the loader has `reference_logps`, no
    reference model is loaded. Every pair of an optimizer step weighs the same.
    """

    _parent, _config, _takes = DPOTrainer, DPOConfig, "pairs"

    def _before_parent(self, given: dict[str, Any], loaders: list[Loader[Any]]) -> None:
        if isinstance(train := given.get("train_dataset"), Loader) and _has_reference(train):
            given["args"].precompute_ref_log_probs = True

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if isinstance(dataset, StandIn) else super()._precompute_ref_logps(dataset, *args, **kwargs)

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        super()._refuse_misfit(loader)
        if self.precompute_ref_logps and not _has_reference(loader):
            raise OptionError(
                "The trainer reads the reference's log-probabilities from the batches, but this loader has none. Call "
                "graphs.reference_logps(model, loader, path), and make it with reference_logps=path."
            )
        if self.precompute_ref_logps and self.ld_alpha is not None:
            raise OptionError("ld_alpha needs each token's log-probability, not stored sums. Leave one of them out.")
        if loader.assembly.form.has_consistency and not self._loss_is_the_users():
            raise OptionError(
                "TRL's loss does not use consistency. Use it in a subclass's compute_loss, or leave it out."
            )

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **others: Any) -> Any:  # type: ignore[override]
        if not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, **others)
        theirs = {name: inputs[name] for name in _AS_THEY_ARE if name in inputs}
        theirs |= self._batches_of.assembly.form.item_inputs(inputs)
        if "margin" in inputs and not self._loss_is_the_users():
            warnings.warn('DPO does not use the records\' "margin". Pass ignore_fields=["margin"].', stacklevel=1)
        with with_attributes(self.accelerator, gather=self._gatherer_of([not one for one in inputs.info.filler])):
            return super().compute_loss(model, theirs | {"completion_mask": inputs["loss_mask"]}, return_outputs)


def _has_reference(loader: Loader[Any]) -> bool:
    return loader.assembly.form.has_reference_logps
