"""LongLLaMA (Tworkowski et al., "Focused Transformer: Contrastive Training for Context Scaling")."""

from collections.abc import Mapping
from typing import Any

from tokenloom.graphs.builder.sources import entry_of
from tokenloom.graphs.presets.base import BatchTuple, Preset
from tokenloom.schemas.batch import Batch

_MIX = {
    "common_crawl": {"weight": 29},
    "arxiv": {"weight": 25},
    "python": {"weight": 25, "min_length": 4096},
    "book": {"weight": 10},
    "c4": {"weight": 5, "min_length": 1024},
    "github": {"weight": 2, "min_length": 2048},
    "stackexchange": {"weight": 2, "min_length": 1024},
    "wikipedia": {"weight": 2, "min_length": 1024},
}


def _with_the_papers_mix(options: dict[str, Any]) -> dict[str, Any]:
    """A source that has one of the paper's names gets its weight and min_length, unless the call sets them."""
    if not isinstance(options["data"], Mapping):
        return options
    one_pass = options.get("repeat") is False and options.get("epoch_size") is None
    wanted = {"weight": not one_pass, "min_length": "min_length" not in options}
    data = {}
    for name, entry in options["data"].items():
        papers = {key: value for key, value in _MIX.get(name, {}).items() if wanted[key]}
        data[name] = papers | entry_of(entry)
    return {**options, "data": data}


def _arrays_and_metrics(batch: Batch) -> BatchTuple:
    arrays = {name: tensor.numpy(force=True) for name, tensor in batch.items()}
    return BatchTuple.of((arrays, batch.info.metrics), batch.info)


PRESETS = {
    "longllama": Preset(
        "focused", {"packing": "doc_aware_k4", "seq_len": 2048}, _arrays_and_metrics, _with_the_papers_mix
    ),
}
