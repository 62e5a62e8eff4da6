"""Training on single answers with a verdict."""

import warnings
from itertools import compress
from operator import not_
from typing import Any

import torch
from trl import KTOConfig, KTOTrainer
from trl.trainer.utils import pad

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import require_methods, with_attributes
from tokenloom.graphs.trainers.trl.base import TrlWithLoaders
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form

require_methods(KTOTrainer, "_prepare_dataset", "_compute_kl_logps")
_THEIR_NAMES = {"input_ids": "input_ids", "attention_mask": "attention_mask"}
_THEIR_NAMES |= {"loss_mask": "completion_mask", "desirable": "label"}


class LoaderKTOTrainer(TrlWithLoaders, KTOTrainer):  # type: ignore[misc]
    """A KTOTrainer whose `train_dataset` or `eval_dataset` may be a `kto` loader.

    It takes its parent's arguments, and `check` as LoaderTrainer does. Every answer of an optimizer step weighs the
    same. For the KL term, each prompt gets the nearest earlier answer of its batch that is to another prompt.
    """

    _parent, _config, _takes = KTOTrainer, KTOConfig, "verdicts"

    def _before_parent(self, given: dict[str, Any], loaders: list[Loader[Any]]) -> None:
        if loaders and given["args"].precompute_ref_log_probs:
            raise OptionError(
                "precompute_ref_log_probs does not work with a loader, whose mismatched answers change with each "
                "epoch. Leave it out. With peft_config, no second model is loaded either."
            )
        has_single_rows = any(min(one.layout.global_sizes.sizes) == one.layout.world_size for one in loaders)
        if has_single_rows and given["args"].loss_type == "kto":
            raise OptionError("The KL term takes another answer of the same batch, so the loader needs batch_size > 1.")

    def _refuse_misfit(self, loader: Loader[Any]) -> None:
        super()._refuse_misfit(loader)
        self._refuse_left_padding(loader, "TRL gives the model no positions")

    def _weights_of_figures(self, batch: Batch) -> dict[str, int]:
        good = int(self._rows_of_ranks(sum(compress(batch["desirable"].tolist(), map(not_, batch.info.filler)))).sum())
        weights = super()._weights_of_figures(batch)
        return weights | {"chosen": good, "rejected": weights[""] - good}

    def log(self, *args: Any, **kwargs: Any) -> None:
        """A batch of one verdict has no margin of its own."""
        scores = self._metrics["eval"]
        if len(scores.get("rewards/chosen", ())) == len(scores.get("rewards/rejected", ())) == 1:
            scores["rewards/margins"] = [scores["rewards/chosen"][0] - scores["rewards/rejected"][0]]
        super().log(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **others: Any) -> Any:  # type: ignore[override]
        if not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, **others)
        form = self._batches_of.assembly.form
        theirs = {own: inputs[name] for name, own in _THEIR_NAMES.items()} | form.item_inputs(inputs)
        is_real, weights = not all(inputs.info.filler), None
        if self.calculate_KL:
            mismatched, counts = _mismatched(inputs, form)
            theirs, weights = theirs | mismatched, self._weights_in_kl(counts)
        logps_of, gather = self._compute_kl_logps, self.accelerator.gather_for_metrics

        def weighed(*arguments: Any) -> Any:
            return None if weights is None else logps_of(*arguments) * weights

        with (
            with_attributes(self, _compute_kl_logps=weighed),
            with_attributes(self.accelerator, gather_for_metrics=lambda value: gather(value * is_real)),
        ):
            return super().compute_loss(model, theirs, return_outputs)

    def _weights_in_kl(self, counts: list[bool]) -> torch.Tensor:
        """TRL takes the mean of the ranks' means. These make that the mean over the lines that count."""
        of_ranks = self._rows_of_ranks(sum(counts))
        if not (total := int(of_ranks.sum())) and len(counts) == self._batches_of.layout.batch_size:
            remedy = "If that is common, shuffle the loader or raise its batch_size."
            warnings.warn(f"A batch has only one prompt, so its KL term is 0. {remedy}", stacklevel=1)
        return torch.tensor(counts, device=self.args.device) * (len(counts) * len(of_ranks) / max(1, total))


def _mismatched(batch: Batch, form: Form) -> tuple[dict[str, torch.Tensor], list[bool]]:
    """Each prompt with another's answer, and whether it has found one."""
    starts, ends = batch["loss_mask"].argmax(1).tolist(), batch["attention_mask"].sum(1).tolist()
    items = list(map(batch.info.items_of, range(len(starts))))
    if any(item.start >= start > 0 for own, start in zip(items, starts, strict=True) for item in own):
        raise OptionError(
            'The KL term swaps answers, so no image or clip may follow one\'s start. Pass train_on="last".'
        )
    # A filler has no answer.
    starts = [start or end for start, end in zip(starts, ends, strict=True)] if form.processor else starts
    prompts = [
        (ids[:start], [item.digest for item in own])
        for ids, start, own in zip(batch["input_ids"].tolist(), starts, items, strict=True)
    ]
    rows = range(len(prompts))
    others = [next((row - back for back in rows if prompts[row - back] != prompts[row]), row) for row in rows]
    # The tokens of a blank item lie in the padding.
    is_idle = (batch["attention_mask"] == 0) & (batch["input_ids"] != form.pad_id)

    def joined(name: str, padding: int) -> Any:
        values = batch[name]
        lines = (
            torch.cat([values[row, : starts[row]], values[other, starts[other] : ends[other]]])[: form.seq_len]
            for row, other in enumerate(others)
        )
        whole = [torch.cat([line, values[row][is_idle[row]]]) for row, line in enumerate(lines)]
        return pad(whole, padding, "right", form.width_multiple)

    paddings = {"input_ids": form.pad_id or 0, "attention_mask": 0, "loss_mask": 0}
    paddings |= dict.fromkeys(form.processor.token_types if form.processor else (), 0)
    lines = {f"KL_{_THEIR_NAMES.get(name, name)}": joined(name, padding) for name, padding in paddings.items()}
    return lines, [other != row for row, other in enumerate(others)]
