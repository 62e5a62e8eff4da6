"""Whether a processor's images and clips reach the model as they should."""

from inspect import signature
from typing import Any

import torch

from tokenloom.graphs.model_check.side_inputs import with_nan
from tokenloom.graphs.model_check.signature import unwrapped
from tokenloom.graphs.model_check.trial import Trial

_LENGTH, _MARGIN = 5, 10
_LEAST_CHANGE, _MOST_ROUNDING = 1e-3, 0.1
"""As shares of the logits' size. The second holds for any precision."""


def items_fault(trial: Trial) -> str | None:
    processor, batch = trial.assembly.form.processor, trial.alone(trial.with_items(trial.ids(_LENGTH)))
    spoilt = batch | {name: with_nan(batch[name], []) for name in processor.keys}
    if not torch.equal(trial.output(batch), trial.output(spoilt)):
        return None
    return (
        "The model's output does not depend on the processor's images or clips, so it would train on the text alone. "
        "Load the whole model, as with AutoModelForImageTextToText, and use its own processor."
    )


def differs_from_alone(trial: Trial, **options: Any) -> bool:
    """Whether a chat with items has other positions or logits when it is packed after another."""
    ids, second = trial.ids(_LENGTH), trial.with_items(trial.ids(_LENGTH))
    firsts = trial.with_items(ids)[::-1], trial.with_items(trial.other_than(ids))[::-1], trial.with_items(ids)
    batches, own = [trial.batch([first, second], **options) for first in firsts], slice(len(second), None)
    usual, after_other_words, after_moved_items = (trial.seen_at(batch, own) for batch in batches)
    packed, alone, size = batches[0], trial.alone(second), usual.norm()
    rounding = max(_MARGIN * (after_other_words - usual).norm(), _LEAST_CHANGE * size)
    if (trial.seen_at(alone) - usual).norm() > _MOST_ROUNDING * size or (after_moved_items - usual).norm() > rounding:
        return True
    # A small slip in these would pass for rounding.
    for module in (one for one in unwrapped(trial.model).modules() if hasattr(one, "get_rope_index")):
        given = {name: alone[name] for name in alone.keys() & signature(module.get_rope_index).parameters}
        return not torch.equal(module.get_rope_index(**given)[0][:, 0].long(), packed["position_ids"][1:, 0][..., own])
    return False
