"""Supervised fine-tuning."""

from typing import Any, ClassVar

from trl import SFTConfig, SFTTrainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import require_methods
from tokenloom.graphs.trainers.transformers import WithLoaders
from tokenloom.graphs.trainers.trl.base import TrlWithLoaders
from tokenloom.schemas.errors import OptionError

require_methods(SFTTrainer, "_prepare_dataset")


class LoaderSFTTrainer(TrlWithLoaders, SFTTrainer):  # type: ignore[misc]
    """An SFTTrainer whose `train_dataset` or `eval_dataset` may be an `sft` or `pretrain` loader.

    It takes its parent's arguments, and `check` as LoaderTrainer does. The tokenizer is by default the loader's.
    """

    _parent, _config = SFTTrainer, SFTConfig
    _loaders_options: ClassVar[dict[str, str]] = {
        "assistant_only_loss": "train_on",
        "completion_only_loss": "train_on",
        "dataset_text_field": "text_field",
        "eos_token": "its tokenizer's",
        "eval_packing": "packing",
        "packing": "packing",
        "packing_strategy": "packing",
        "padding_free": "packing",
        "shuffle_dataset": "shuffle",
    }

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        super()._refuse_misfit(loader)
        WithLoaders._refuse_misfit(self, loader)
        args: Any = self.args
        on_all = all(getattr(source.options, "train_on", "all") == "all" for source in loader.sources.values())
        for name in ("assistant_only_loss", "completion_only_loss"):
            if getattr(args, name) and on_all:
                raise OptionError(
                    f'{name}=True would not reach this loader. Use graphs.sft without train_on="all", or leave that '
                    "setting out to train on the loader's own labels."
                )
