"""Whether the ids and the positions fit the model's tables. Nothing is run that would not, since a GPU dies of it."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from tokenloom.graphs.model_check.signature import is_stock
from tokenloom.graphs.model_check.trial import Trial
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError

_ROWS_OF_READY_IDS = 64
_SHORT, _LONGER = 4, 6
_ALONG_A_ROW = ("input_ids", "attention_mask", "position_ids")


def ids_fault(trial: Trial) -> str | None:
    if trial.encoder:
        needed = _largest_written(trial.encoder, trial.assembly.form.chat_template or None) + 1
    else:
        needed = _largest_read(trial) + 1
    if needed <= trial.embedded_ids:
        return None
    return (
        f"The loader's ids need an embedding of {needed:,} rows, but the model's has {trial.embedded_ids:,}. Use the "
        f"model's own tokenizer, or call model.resize_token_embeddings({needed})."
    )


def _largest_written(encoder: Encoder, own_template: str | None) -> int:
    """Some tokenizers end in special tokens that their model lacks, and that nothing here would write."""
    templates = f"{own_template} {encoder.tokenizer.chat_template}"
    roles = {encoder.bos_id, encoder.eos_id, encoder.pad_id, encoder.tokenizer.mask_token_id}
    idle = {number for number, spelling in encoder.special.items() if spelling not in templates}
    idle -= {*roles, *encoder.prefix, *encoder.suffix}
    return next(number for number in reversed(range(encoder.vocab_size)) if number not in idle)


def _largest_read(trial: Trial) -> int:
    """Without a tokenizer, only the data can tell."""
    chains = trial.assembly.chains
    rows = (row for source in chains.sources.values() for row in islice(chains.rows_of(source), _ROWS_OF_READY_IDS))
    return max((int(row.fields["input_ids"].max(initial=0)) for row in rows if "input_ids" in row.fields), default=0)


def positions_fault(trial: Trial) -> str | None:
    """A table of positions is one in which a longer row of the same token reaches as much further."""
    seq_len, token = trial.assembly.form.seq_len or 0, trial.ids(1)
    short, longer = (_lookups(trial, trial.one_document(token.repeat(length))) for length in (_SHORT, _LONGER))
    limits = [
        rows - last - 1 + _LONGER
        for (_, before), (rows, last) in zip(short, longer, strict=False)
        if last - before == _LONGER - _SHORT
    ]
    if seq_len <= min(limits, default=seq_len):
        is_left = limits and trial.assembly.form.pads_left
        return _padding_fault(trial, trial.one_document(token.repeat(_SHORT))) if is_left else None
    return (
        f"The loader has seq_len={seq_len}, but the model has learned only {min(limits):,} positions. Pass "
        f"seq_len={min(limits)} or less."
    )


def _padding_fault(trial: Trial, alone: dict[str, Any]) -> str | None:
    """BART ignores position_ids, and RoBERTa's own positions start above 0."""
    padded = {name: pad(value, (2, 0)) if name in _ALONG_A_ROW else value for name, value in alone.items()}
    if is_stock(trial.model):
        alone = {name: value for name, value in alone.items() if name != "position_ids"}
    if _lookups(trial, padded) == _lookups(trial, alone):
        return None
    return 'Padding on the left moves this model\'s learned positions, in spite of position_ids. Pad on the "right".'


def _lookups(trial: Trial, batch: dict[str, Any]) -> list[tuple[int, int]]:
    lookups = Lookups()
    with lookups:
        trial.seen_at(batch)
    return lookups.seen


class Lookups(TorchFunctionMode):
    """Notes the size of each table that is read, and the last row taken. A module's hook would miss its offset."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.embedding and args[0].numel():
            rows, first, last = len(args[1]), int(args[0].min()), int(args[0].max())
            if first < 0 or last >= rows:
                raise OptionError(
                    f"The model looks up the id {first if first < 0 else last} in an embedding of {rows:,} rows. If "
                    "that is a placeholder, give its modality the model's own as token_id."
                )
            # Relative positions have an index for each pair of tokens, and no limit.
            if args[0].numel() == max(args[0].shape, default=0):
                self.seen.append((rows, last))
        return func(*args, **(kwargs or {}))
