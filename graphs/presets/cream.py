"""CREAM (Wang et al., "Consistency Regularized Self-Rewarding Language Models", arXiv 2410.12735)."""

from typing import Any

from tokenloom.graphs.presets.base import Preset
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.batch import Batch

_SHARED = {
    "seq_len": 2048,
    "overlong": "drop",
    "min_length": 5,
    "train_on": "after_prompt",
    "padding_side": "left",
    "with_records": True,
}
_NOT_TENSOR_INPUTS = ("records", "consistency", "loss_mask", "position_ids", "num_items_in_batch")


def _as_cream(batch: Batch) -> Batch:
    from transformers import BatchEncoding

    tensors = BatchEncoding({name: value for name, value in batch.items() if name not in _NOT_TENSOR_INPUTS})
    result = {"tensor_inputs": tensors, "uuid": batch.info.ids, "content": batch.get("records")}
    result |= {"consistency": batch["consistency"].tolist()} if "consistency" in batch else {}
    return Batch.of(result, batch.info)


def _ignoring_pad(options: dict[str, Any]) -> dict[str, Any]:
    """CREAM's DPO loss finds its targets by comparing the labels with the pad id."""
    tokenizer = options.get("tokenizer")
    if tokenizer is None or "ignore_index" in options:
        return options
    encoder = (
        tokenizer if isinstance(tokenizer, Encoder) else Encoder(tokenizer, "parse", options.get("engine", "auto"))
    )
    return options | {"tokenizer": encoder, "ignore_index": encoder.need("pad")}


PRESETS = {
    "cream_sft": Preset("sft", _SHARED, _as_cream),
    "cream_dpo": Preset("dpo", _SHARED | {"consistency": "per_pair"}, _as_cream, _ignoring_pad),
}
