"""SharedLLM (arXiv 2410.19318)."""

from tokenloom.graphs.presets.base import Preset
from tokenloom.graphs.presets.cepe import with_paper_domains
from tokenloom.schemas.batch import Batch


def _with_lengths_as_a_list(batch: Batch) -> Batch:
    return Batch.of({**batch, "query_length": batch["query_length"].tolist()}, batch.info)


PRESETS = {
    "sharedllm": Preset(
        "context", {"seq_len": 4096, "num_context": 4, "context_size": 1024}, adjust=with_paper_domains
    ),
    "sharedllm_instruct": Preset(
        "long_instruct", {"seq_len": 4096, "num_context": 16, "context_size": 256}, _with_lengths_as_a_list
    ),
}
