"""What is measured, and what has to be written first. In an argument, "{name}" is the path of that input."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenloom.tools.benchmarks.measure import INLINE


class Job(NamedTuple):
    target: str
    """A module of this package and a function in it, as module:function."""
    arguments: dict[str, Any]
    label: str = ""
    cores: int | None = 2
    """It is pinned to this many, so that figures from different machines can be compared. None means all."""
    once: bool = False
    """It is long, or its figures are counts, so one run does."""
    peer: bool = False
    """It runs in the peers' environment, as all of the folder peers/ does."""

    @property
    def is_peer(self) -> bool:
        return self.peer or self.target.startswith("peers.")

    def with_inputs(self) -> Iterator["Job"]:
        yield self
        for name in re.findall(r"\{(\w+)\}", str(list(self.arguments.values()))):
            yield from INPUTS[name].with_inputs() if name in INPUTS else ()


WORLD_SIZE, SOURCES, FILES = 512, 10, 10_000
SMALL_FILES = 50_000
LATENCY = 0.05
WORKER_COUNTS = (1, 2, 4, 8, 16)

_CORPUS = {"corpus": "{corpus}"}
_TOKENS = {"tokens": "{tokens}/ids.bin"}
_TOKENIZER = {"tokenizer": "{tokenizer}"}

INPUTS = {
    "tokenizer": Job("inputs:tokenizer", {"name": "{tokenizer_name}"}),
    "chat_tokenizer": Job("inputs:tokenizer", {"name": "{tokenizer_name}", "chat": True}),
    "wordpiece": Job("inputs:tokenizer", {"name": "google-bert/bert-base-uncased"}),
    "part": Job("inputs:rewritten", _CORPUS | {"every": 8}),
    "plain": Job("inputs:rewritten", _CORPUS | {"suffix": ""}),
    "tenfold": Job("inputs:new_words", _CORPUS | {"copies": 10}),
    "many": Job("inputs:many_files", _CORPUS | {"sources": SOURCES, "files": FILES}),
    "sample": Job("inputs:first_files", _CORPUS | {"text_bytes": 24 << 20}),
    "copy": Job("inputs:first_files", _CORPUS | {"text_bytes": 1 << 60}),
    "small": Job("inputs:small_files", _CORPUS | {"files": SMALL_FILES}),
    "large": Job("inputs:many_files", _CORPUS | {"sources": SOURCES, "files": 16_000}),
    "hundred": Job("lanes:hundred_sources", _CORPUS | {"suffix": "", "files": 100}),
    "hundred_zstd": Job("lanes:hundred_sources", _CORPUS | {"suffix": ".zst", "files": 100}),
    "chats": Job("inputs:chats", _CORPUS),
    "preferences": Job("inputs:preferences", _CORPUS),
    "qwen": Job("images:qwen", _TOKENIZER),
    "qwen_chats": Job("images:chats", _CORPUS | {"photos": "{photos}"}),
    "smolvlm_chats": Job("images:chats", _CORPUS | {"photos": "{photos}", "every": 10}),
    "tokens": Job("floor:write_tokens", _CORPUS | _TOKENIZER),
    "state": Job("inputs:late_state", {"corpus": "{tenfold}", "passes": 9} | _TOKENIZER | _TOKENS),
    "parquet": Job("inputs:parquet", _CORPUS),
    "mds_texts": Job("peers.mosaic:write_texts", _CORPUS),
    "mds_rows": Job("peers.mosaic:write_rows", _TOKENS),
    "mds_windows": Job("peers.mosaic:write_windows", _TOKENS | {"size": 4096}),
    "chunks": Job("peers.litdata:write", _TOKENS),
}

_RAW = {"data": "{corpus}"} | _TOKENIZER
_SAMPLE = _RAW | {"data": "{sample}"}
"""For the slow peers, whose rate does not depend on how much they read."""
_FAST = _RAW | {"on_engine": "gigatoken"}
_WORDPIECE = {"data": "{part}", "tokenizer": "{wordpiece}"}
_DEFAULTS = {"data": "{tenfold}"} | _TOKENIZER | _TOKENS
_READY = {"data": "{tokens}/ids.bin", "token_dtype": "uint16"} | INLINE
_TENFOLD = _FAST | {"data": "{tenfold}"}
_CEPE = {"data": "{mds_windows}", "graph": "context", "seq_len": 4096, "num_context": 16, "context_size": 256}
_CHATS = {"data": "{chats}/chats.jsonl", "tokenizer": "{chat_tokenizer}"}
_PACKED = _CHATS | {"graph": "sft", "packing": "best_fit", "overlong": "truncate"}
_REFILLED = _PACKED | {"shuffle_window": 32 << 20}
"""The default window would hold all the chats."""
_SFT = _PACKED | INLINE
_MANY = {"data": "{many}", "world_size": WORLD_SIZE} | _TOKENIZER
_TWO_WORKERS = {"workers": 2}
_PASS = "ours:one_pass"


def _of_preferences(graph: str, written_for: str, batch_size: int) -> Job:
    options = {"data": f"{{preferences}}/{written_for}.jsonl", "graph": graph, "batch_size": batch_size}
    return Job(_PASS, _CHATS | INLINE | options, f"tokenloom {graph}, records for {written_for}")


JOBS = {
    "raw": Job(_PASS, _FAST | INLINE, "tokenloom, raw files"),
    "worker": Job(_PASS, _FAST, "tokenloom, raw files, in its worker"),
    "floor": Job("floor:raw", _CORPUS | _TOKENIZER, "floor, raw files"),
    "datasets": Job("peers.datasets:stream", _SAMPLE, "datasets streaming"),
    "zephon": Job("peers.zephon:stream", _SAMPLE, "Zephon"),
    "zephon_fast": Job("peers.zephon:stream", _RAW | {"data": "{copy}", "fast": True}, "Zephon with gigatoken"),
    "ready": Job(_PASS, _READY, "tokenloom, token file"),
    "floor_ready": Job("floor:ready", _TOKENS, "floor, token file"),
    "mosaic": Job("peers.mosaic:read", {"data": "{mds_rows}"}, "mosaicml-streaming, ready tokens"),
    "litdata": Job("peers.litdata:read", {"data": "{chunks}"}, "litdata, ready tokens"),
    "litdata_workers": Job("peers.litdata:read", {"data": "{chunks}"} | _TWO_WORKERS, "litdata, two workers"),
    "grain": Job("peers.grain:read", {"data": "{tokens}/ids.bin"}, "grain, token file"),
    "refused": Job(_PASS, _WORDPIECE | {"on_engine": "reference", "eos_id": 102}, "tokenloom, BERT, 1/8"),
    "datasets_refused": Job("peers.datasets:stream", _WORDPIECE, "datasets streaming, BERT, 1/8"),
    "validation": Job("costs:validation", _RAW, once=True),
    "fresh": Job("ours:endless", _DEFAULTS | {"passes": 0}),
    "resumed": Job("ours:endless", _DEFAULTS | {"passes": 0, "state": "{state}"}),
    "small_files": Job("costs:first_batch", _RAW | {"data": "{small}"}),
    "loop": Job("stalls:training_loop", _RAW),
    "loop_sft": Job("stalls:training_loop", _REFILLED),
    "loop_sft_of_8": Job("stalls:training_loop", _REFILLED | {"rank": 0, "world_size": 8, "repeats": 3}),
    "held_worker": Job("costs:memory_held", _RAW | {"steps": 5000}),
    "held_inline": Job("costs:memory_held", _RAW | {"steps": 5000} | INLINE),
    "onefold": Job(_PASS, _TENFOLD | {"data": "{tenfold}/0"}, "tokenloom, new words", once=True),
    "tenfold": Job(_PASS, _TENFOLD, "tokenloom, new words, ten times the corpus", once=True),
    "reads_plain": Job("costs:resume_reads", _RAW | _TOKENS | {"data": "{plain}"}, ".jsonl", once=True),
    "reads_zstd": Job("costs:resume_reads", _RAW | _TOKENS, ".jsonl.zst", once=True),
    "context": Job(_PASS, _CEPE, "tokenloom context, MDS"),
    "mosaic_context": Job("peers.mosaic:read", {"data": "{mds_windows}"}, "mosaicml-streaming, the same MDS"),
    "mosaic_workers": Job("peers.mosaic:read", {"data": "{mds_windows}"} | _TWO_WORKERS, "the same, two workers"),
    "focused": Job(
        _PASS, _FAST | INLINE | {"graph": "focused", "packing": "doc_aware_k4"}, "tokenloom focused, doc_aware_k4"
    ),
    "sft": Job(_PASS, _SFT | {"on_engine": "gigatoken"}, "tokenloom sft"),
    "sft_reference": Job(_PASS, _SFT | {"engine": "reference"}, "tokenloom sft, reference engine"),
    "datasets_chats": Job("peers.datasets:map_chats", _CHATS, "datasets.map over apply_chat_template"),
    "dpo": _of_preferences("dpo", "dpo", 8),
    "kto_pairs": _of_preferences("kto", "dpo", 16),
    "kto": _of_preferences("kto", "kto", 16),
    "prompts": _of_preferences("prompts", "prompts", 16),
    "llama": Job("training:step_time", _RAW, "125M Llama", cores=None),
}
JOBS |= {
    f"rank_{rank}_of_{lanes}_lanes": Job(
        "costs:one_rank", _MANY | {"rank": rank, "lanes": lanes, "steps": steps}, f"{rank}, lanes={lanes}", once=True
    )
    for rank, lanes, steps in ((0, WORLD_SIZE, 500), (WORLD_SIZE - 1, WORLD_SIZE, 500), (0, 8, 20))
}
JOBS |= {
    f"workers_{count}": Job(
        _PASS, _TENFOLD | {"workers": count, "device": "cuda"}, f"tokenloom to the GPU, workers={count}", cores=None
    )
    for count in WORKER_COUNTS
}
for _name, _processor in ("qwen", "{qwen}"), ("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct"):
    _data = {"data": f"{{{_name}_chats}}/chats.jsonl", "processor": _processor}
    JOBS[f"{_name}_trl"] = Job("images:trl", _data, f"TRL's collator, {_name}")
    JOBS[f"{_name}_trl_worker"] = Job("images:trl", _data | {"workers": 1}, f"TRL's collator, {_name}, in a worker")
    JOBS[f"{_name}_inline"] = Job("images:ours", _data | INLINE, f"tokenloom sft, {_name}, inline")
    JOBS[f"{_name}_worker"] = Job("images:ours", _data, f"tokenloom sft, {_name}, in the worker")
    JOBS[f"{_name}_packed"] = Job("images:ours", _data | {"packing": "best_fit"}, f"tokenloom sft, {_name}, packed")
for _name in "corpus", "parquet", "mds_texts":
    _data = _TOKENIZER | {"data": f"{{{_name}}}"}
    JOBS[f"local_{_name}"] = Job(_PASS, _data)
    JOBS[f"remote_{_name}"] = Job("remote:over_http", _data | {"latency": LATENCY})
_SMALL_SOURCES: dict[str, dict[str, Any]] = {
    "tiny": {"sizes": [0]},
    "small": {"sizes": [12_000_000, 30_000_000]},
    "small_zstd": {"sizes": [12_000_000, 30_000_000], "suffix": ".zst"},
}
JOBS |= {
    f"{name}_among_{ranks}": Job(
        "lanes:among_ranks", _CORPUS | _TOKENIZER | {"large": "{large}", "world_size": ranks, "steps": 2000} | own
    )
    for name, own in _SMALL_SOURCES.items()
    for ranks in (8, WORLD_SIZE)
}
_LARGE = _TOKENIZER | {"data": "{large}", "steps": 500}
_LANES: dict[str, tuple[str, dict[str, Any]]] = {
    "union_8": ("times_seen", _TOKENS | {"records": 20, "weight": None, "lanes": 8}),
    "union_512": ("times_seen", _TOKENS | {"records": 20, "weight": None, "lanes": 512}),
    "weighted_64": ("times_seen", _TOKENS | {"records": 333, "weight": 0.1, "lanes": 64}),
    "tiny_heavy": ("tiny_source", _CORPUS | _TOKENIZER | _TOKENS | {"weight": 0.5}),
    "tiny_absent": ("tiny_source", _CORPUS | _TOKENIZER | _TOKENS | {"weight": 0}),
    "hundred": ("memory", _TOKENIZER | {"data": "{hundred}", "steps": 500}),
    "hundred_zstd": ("memory", _TOKENIZER | {"data": "{hundred_zstd}", "steps": 500}),
    "hundred_union": ("memory", _TOKENIZER | {"data": "{hundred_zstd}", "steps": 500, "weight": None}),
    "one_of_64": ("memory", _LARGE | {"rank": 0, "world_size": 64, "lanes": 512}),
    "eight_lanes": ("memory", _LARGE),
    "shared_files": ("shared_files", _CORPUS | _TOKENIZER),
    "drift": ("drift", _CORPUS | _TOKENIZER),
    "plan": ("plan_error", _CORPUS | _TOKENIZER | _TOKENS),
}
JOBS |= {name: Job(f"lanes:{job}", given, once=job != "tiny_source") for name, (job, given) in _LANES.items()}
