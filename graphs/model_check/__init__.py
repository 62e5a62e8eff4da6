"""Trying a model on a loader's layout. It goes by what the model does, never by its name."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.model_check.isolation import isolation_fault
from tokenloom.graphs.model_check.items import items_fault
from tokenloom.graphs.model_check.side_inputs import side_inputs_fault, side_inputs_of, watch_first_call
from tokenloom.graphs.model_check.signature import keys_fault, untaken
from tokenloom.graphs.model_check.sizes import ids_fault, positions_fault
from tokenloom.graphs.model_check.trial import CannotTry, Trial
from tokenloom.graphs.model_check.undisturbed import undisturbed
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.schemas.errors import OptionError

ONE_PROCESS_ON_SEVERAL_GPUS = (
    "DataParallel would divide each batch among the GPUs of one process, which spoils the loss and the documents' "
    "offsets. Start a process for each GPU with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
)


def check_model(
    assembly: Assembly,
    model: torch.nn.Module,
    first_batches: Callable[[], Iterable[Any]],
    *,
    loss: bool,
    whole_batches: bool = True,
    left_out: Collection[str] = (),
) -> list[str]:
    """Raises all the faults at once, or gives the names of the checks that applied.

    With `whole_batches`, the model is called as `model(**batch)`, less the keys that are `left_out`.
    """
    if isinstance(model, torch.nn.DataParallel) and len(model.device_ids) > 1:
        raise OptionError(ONE_PROCESS_ON_SEVERAL_GPUS)
    with uncounted(silent=True), undisturbed(model):
        trial, keys = Trial(assembly, model), set[str]()
        faults = {"ids": ids_fault(trial)}
        try:
            if trial.knows_layout:
                if whole_batches:
                    keys = untaken(model, trial.batch([trial.ids(1)])) - {*left_out}
                faults["positions"] = positions_fault(trial)
                if assembly.form.processor and not faults["ids"]:
                    faults["items"] = items_fault(trial)
                if assembly.form.isolates:
                    faults["isolation"] = isolation_fault(trial)
                if loss and not assembly.form.rows_are:
                    faults["loss"] = _loss_fault(trial)
            elif whole_batches and not faults["ids"] and (names := side_inputs_of(assembly.form)):
                faults["side inputs"] = side_inputs_fault(trial, names, first_batches())
        except CannotTry:
            if not (keys or any(faults.values())):
                raise
    if found := list(filter(None, [keys_fault(keys), *faults.values()])):
        raise OptionError("\n".join(found))
    if not whole_batches:
        watch_first_call(model, side_inputs_of(assembly.form))
    return list(faults)


def _loss_fault(trial: Trial) -> str | None:
    ids = trial.ids(8)
    batch = trial.one_document(ids) | {"labels": torch.from_numpy(ids)[None]}
    batch.pop("shift_labels", None)
    whole, part = (trial.loss(batch | {"num_items_in_batch": count}) for count in (1, 1000))
    if not part > whole / 2:
        return None
    return (
        "The model's loss does not divide by num_items_in_batch. So each batch weighs the same, however few targets it "
        "has, and one with none gives NaN. Sum the loss from the logits yourself and divide it by that number, or "
        "accept that with normalize=False. Then leave this check out, as with loader.check(model, loss=False)."
    )
