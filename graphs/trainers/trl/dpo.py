"""Preference tuning."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.functional import pad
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

    _parent, _config = DPOTrainer, DPOConfig

    def _before_parent(self, args: Any, train: Any) -> None:
        if isinstance(train, Loader) and _has_reference(train):
            args.precompute_ref_log_probs = True

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if isinstance(dataset, StandIn) else super()._precompute_ref_logps(dataset, *args, **kwargs)

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        super()._refuse_misfit(loader)
        if not loader.assembly.form.has_pairs:
            raise OptionError("This loader gives no preference pairs. Use graphs.dpo, or LoaderSFTTrainer.")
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
        with self._gathering_real_pairs(inputs):
            return super().compute_loss(model, theirs | {"completion_mask": inputs["loss_mask"]}, return_outputs)

    def _gathering_real_pairs(self, batch: Batch) -> AbstractContextManager[None]:
        """TRL gathers a value per pair for its logs. In an epoch's last step the ranks have unequal numbers of them."""
        gather, real = self.accelerator.gather, ~torch.tensor(batch.info.filler, device=self.args.device)
        room = (0, int(gather(real.new_tensor(len(real), dtype=torch.int64)).max()) - len(real))
        all_real = gather(pad(real, room))

        def of_real_pairs(value: torch.Tensor) -> Any:
            return gather(pad(value, room))[all_real] if value.ndim else gather(value)

        return with_attributes(self.accelerator, gather=of_real_pairs)


def _has_reference(loader: Loader[Any]) -> bool:
    return loader.assembly.form.has_reference_logps
