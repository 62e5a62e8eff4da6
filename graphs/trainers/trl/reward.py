"""Training a reward model on preference pairs."""

from typing import Any, ClassVar

from trl import RewardConfig, RewardTrainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import require_methods, with_attributes
from tokenloom.graphs.trainers.trl.base import TrlWithLoaders
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError

require_methods(RewardTrainer, "_prepare_dataset")


class LoaderRewardTrainer(TrlWithLoaders, RewardTrainer):  # type: ignore[misc]
    """A RewardTrainer whose `train_dataset` or `eval_dataset` may be a `dpo` loader.

    It takes its parent's arguments, and `check` as LoaderTrainer does. Every pair of an optimizer step weighs the same.
    """

    _parent, _config, _takes = RewardTrainer, RewardConfig, "pairs"
    _loaders_options: ClassVar[dict[str, str]] = {"eos_token": "its tokenizer's"}

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        super()._refuse_misfit(loader)
        self._refuse_left_padding(loader, "An encoder scores a line at its first token")
        form = loader.assembly.form
        if form.processor:
            raise OptionError("TRL's RewardTrainer reads text alone. Give the loader a tokenizer, and no processor.")
        if (form.has_consistency or form.has_reference_logps) and not self._loss_is_the_users():
            name = "consistency" if form.has_consistency else "reference_logps"
            raise OptionError(f"TRL's loss does not use {name}. Use it in a subclass's compute_loss, or leave it out.")

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **others: Any) -> Any:  # type: ignore[override]
        if not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, **others)
        theirs = {name: inputs[name] for name in ("attention_mask", "margin") if name in inputs}
        # The model scores the last token that is not its own pad, which need not be the loader's.
        config: Any = self.accelerator.unwrap_model(model).config
        is_padding = inputs["attention_mask"] == 0
        theirs["input_ids"] = inputs["input_ids"].masked_fill(is_padding, config.get_text_config().pad_token_id)
        is_real = [not filler for filler in inputs.info.filler]
        gather, pairs = self._gatherer_of(is_real * 2), self._rows_of_ranks(sum(is_real))

        def for_each_pair(mean: Any) -> Any:
            return gather(mean).reshape(-1).repeat_interleave(pairs)

        with with_attributes(self.accelerator, gather=gather, gather_for_metrics=for_each_pair):
            return super().compute_loss(model, theirs, return_outputs)
