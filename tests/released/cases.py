"""The pinned calls: every graph, format and packing. Each runs for two epochs and more, unless it is very long."""

from typing import NamedTuple

import pyarrow as pa
from helpers import VECTORS

from released.data import PINS, chats, documents
from tokenloom import graphs, nodes
from tokenloom.schemas import Documents

KIB, MIB = 1 << 10, 1 << 20


class Case(NamedTuple):
    graph: str
    data: object
    """Paths below the folder of the data, a mix of them, or a function that makes data in memory."""
    steps: int
    options: dict

    def loader(self, folder, encoders, **more):
        options = {name: folder / value if name == "retrieval" else value for name, value in self.options.items()}
        parses = self.graph in ("sft", "dpo", "multimodal", "long_instruct", "sliced")
        options = {"tokenizer": encoders["parse" if parses else "text"], "seed": 11, **options, **more}
        if callable(options.get("steps")):
            options["steps"] = options["steps"]()
        return getattr(graphs, self.graph)(_located(options.pop("data", self.data), folder), **options)


def _located(data, folder):
    if isinstance(data, dict):
        return {name: source | {"data": _located(source["data"], folder)} for name, source in data.items()}
    if isinstance(data, list):
        return [folder / name for name in data]
    return data() if callable(data) else folder / data


def new_encoders():
    return {mode: nodes.Encoder(VECTORS / "tokenizer", mode) for mode in ("text", "parse")}


def _case(graph, data, steps, /, seq_len=64, **options):
    return Case(graph, data, steps, {"seq_len": seq_len} | options)


def _pretrain(data, steps=50, /, **options):
    return _case("pretrain", data, steps, **{"shuffle_window": MIB, "lanes": 2, **options})


class PackedByKey(nodes.BestFitPack):
    key_purpose = "a"


class ShuffledByLane(nodes.ShuffleRows):
    after_mix = True

    def __init__(self, source, lane):
        super().__init__(source, 50, lane.number + lane.of)


class Reversed(nodes.Map):
    takes = gives = Documents

    def apply(self, item):
        return item.with_ids([ids[::-1] for ids in item.split()])


def _like_the_hooks():
    """record.py has the hooks that made these pins."""
    return [nodes.Tokenize.step(), PackedByKey.step(), ShuffledByLane.step(), nodes.LabelPacked.step()]


def _plain_steps():
    return [nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()]


def _steps_after_the_mix():
    return [nodes.Tokenize.step(), nodes.AsRows.step(), nodes.GroupByLength.step(), nodes.LabelPadded.step()]


def _dataset():
    from datasets import Dataset

    return Dataset.from_list(documents("dataset", 900, 0))


def _sources(**data):
    return {name: {"data": one} for name, one in data.items()}


def _weighted(sources, *weights):
    return {name: one | {"weight": weight} for (name, one), weight in zip(sources.items(), weights, strict=True)}


_ONE_LANE = {"repeat": False, "lanes": None}
_WINDOW = {"shuffle_window": MIB}
_MIX = {
    "web": {"data": "zst", "weight": 5, "min_length": 9},
    "books": {"data": "mds", "weight": 3},
    "few": {"data": "small.jsonl", "weight": 0.2},
}
_UNION = {name: {"data": source["data"]} for name, source in _MIX.items()}
_CONTEXTS = {"seq_len": 16, "num_context": 3, "context_size": 8}
_SOUND = {"name": "audio", "token": "<sound>", "data_key": "sounds", "token_width": 3}

OF_BOTH_RELEASES = {
    "jsonl": _pretrain("plain.jsonl", 80, lanes=None),
    "jsonl_default_window": _case("pretrain", "plain.jsonl", 60, repeat=False),
    "jsonl_in_order": _pretrain("plain.jsonl", 60, shuffle=False, lanes=None, isolate=False),
    "jsonl_large": _pretrain("large.jsonl", 30, shuffle_window=1 << 30, **_ONE_LANE),
    "jsonl_small_window": _pretrain("plain.jsonl", 12, shuffle_window=8 * KIB),
    "jsonl_tiny_window": _pretrain("lines.txt", 12, shuffle_window=4 * KIB),
    "jsonl_many_lanes": _pretrain("plain.jsonl", 8, shuffle_window=16 * KIB, lanes=96),
    "jsonl_many_files": _pretrain("many", shuffle_window=256 * KIB),
    "holdout": _pretrain("zst", holdout=100, drop_last=True, **_ONE_LANE),
    "validation": _pretrain("zst", 12, holdout=100, subset="validation", **_ONE_LANE),
    "zst": _pretrain("zst", 80, lanes=4, cu_seqlens=True, shift_labels=True),
    "gz": _pretrain("a.jsonl.gz"),
    "xz": _pretrain("a.jsonl.xz", **_ONE_LANE),
    "bz2": _pretrain("a.jsonl.bz2", **_ONE_LANE),
    "json_array": _pretrain("array.json"),
    "json_keyed": _pretrain("keyed.json", **_ONE_LANE),
    "text_lines": _pretrain("lines.txt", 16, seq_len=256, shuffle_window=128 * KIB),
    "text_paragraphs": _pretrain("paragraphs.txt", 14, seq_len=256, text_unit="paragraph", shuffle_window=128 * KIB),
    "text_files": _pretrain("whole", 8, text_unit="file", shuffle_window=16 * KIB),
    "csv": _pretrain("table.csv"),
    "tsv": _pretrain("table.tsv", **_ONE_LANE),
    "parquet": _pretrain("a.parquet", shuffle_window=64 * KIB),
    "parquet_few_splits": _pretrain("a.parquet", 30, shuffle_window=16 * MIB, **_ONE_LANE),
    "parquet_short_rows": _pretrain("short.parquet", 10, shuffle_window=64 * MIB, lanes=1, shuffle=False),
    "parquet_uncut": _pretrain("a.parquet", 10, shuffle_window=32 * MIB, **_ONE_LANE),
    "parquet_in_turns": _pretrain(["short.parquet", "a.parquet"], 10, shuffle_window=64 * MIB, **_ONE_LANE),
    "arrow": _pretrain("a.arrow"),
    "mds": _pretrain("mds"),
    "mds_zstd": _pretrain("mds_zstd", shuffle_window=512 * KIB),
    "mds_zstd_small_window": _pretrain("mds_zstd", 12, shuffle_window=16 * KIB),
    "megatron": _pretrain("megatron.bin", 50, seq_len=1024),
    "megatron_large": _pretrain("megatron_large.bin", 8, seq_len=1024),
    "flat": _pretrain("flat.bin", 50, seq_len=1024, token_dtype="uint16"),
    "flat_without_eos": _pretrain("flat.bin", 50, seq_len=1024, token_dtype="uint16", tokenizer=None),
    "npy": _pretrain("flat.npy", 50, seq_len=1024, **_ONE_LANE),
    "npy_rows": _pretrain("rows.npy", 50, seq_len=1024),
    "several_formats": _pretrain(["mds", "a.parquet", "a.jsonl.gz"], 60, seq_len=128),
    "prepared_tokens": _pretrain(PINS / "prepared" / "pretrain", 10),
    "best_fit": _pretrain("zst", 85, seq_len=48, packing="best_fit"),
    "best_fit_finite": _pretrain("plain.jsonl", 75, seq_len=48, packing="best_fit", **_ONE_LANE),
    "mix": _pretrain(_MIX, 140, lanes=4),
    "mix_epoch_size": _pretrain(_MIX, 100, epoch_size=1000, lanes=None),
    "union": _pretrain(_UNION, 60, seq_len=128, **_ONE_LANE),
    "union_endless": _pretrain(_UNION, 60, seq_len=128),
    "union_in_order": _pretrain(_UNION, 60, seq_len=128, shuffle=False, **_ONE_LANE),
    "hooks": _case("build", "zst", 125, seq_len=32, steps=_like_the_hooks, repeat=True, lanes=2, **_WINDOW),
    "focused": _case("focused", "zst", 70, lanes=2, **_WINDOW),
    "focused_finite": _case("focused", "zst", 70, repeat=False, drop_last=True, **_WINDOW),
    "focused_doc_aware": _case("focused", "long.jsonl", 30, packing="doc_aware", repeat=False, **_WINDOW),
    "focused_doc_aware_dropping": _case("focused", "zst", 80, packing="doc_aware", repeat=False, drop_last=True),
    "focused_k2": _case("focused", _MIX, 70, packing="doc_aware_k2", lanes=2, pad_documents=True, **_WINDOW),
    "context": _case("context", "windows", 200, **_CONTEXTS, mask_prob=0.5, mask_seq_prob=0.5),
    "context_one_domain": _case("context", "windows", 10, **_CONTEXTS, domains=["books"]),
    "context_retrieved": _case(
        "context", "windows", 30, **_CONTEXTS, contexts="retrieved", retrieval="passages", domains="web", repeat=True
    ),
    "context_parquet": _case("context", "windows.parquet", 50, **_CONTEXTS, placement="replug", shuffle_window=8 * KIB),
    "context_text": _case("context", "long.jsonl", 75, **_CONTEXTS, placement="decoder", **_WINDOW),
    "context_text_default_window": _case("context", "long.jsonl", 40, **_CONTEXTS),
    "context_text_concat": _case(
        "context", "zst", 40, **_CONTEXTS, windows="concat", repeat=True, lanes=2, shuffle_window=16 * KIB
    ),
    "context_flat": _case("context", "flat.bin", 10, **_CONTEXTS, token_dtype="uint16", tokenizer=None),
    "prepared_windows": _case("context", PINS / "prepared" / "context", 12, **_CONTEXTS),
    "mlm": _case("mlm", "windows", 100, seq_len=12, repeat=True, lanes=2),
    "mlm_text": _case("mlm", "zst", 80, mask_scheme="bert", **_WINDOW),
    "long_instruct": _case("long_instruct", "instructions.jsonl", 40, **_CONTEXTS, **_WINDOW),
    "long_instruct_decoder_first": _case("long_instruct", "instructions.jsonl", 20, **_CONTEXTS, split="decoder_first"),
    "sft": _case("sft", "chats.jsonl.zst", 40, repeat=True, lanes=2, **_WINDOW),
    "sft_grouped": _case("sft", "chats.jsonl", 110, seq_len=128, group_by_length=True, **_WINDOW),
    "sft_packed": _case("sft", "chats.jsonl.zst", 28, seq_len=96, packing="best_fit", split_turns=True, **_WINDOW),
    "dpo": _case("dpo", "pairs.jsonl", 40, consistency="per_pair", padding_side="left", **_WINDOW),
    "dpo_logps": _case("dpo", "pairs.jsonl", 20, reference_logps=PINS / "logps.npz", **_WINDOW),
    "sliced": _case("sliced", "sliced.jsonl", 40, seq_len=24, **_WINDOW),
    "multimodal": _case("multimodal", "clips.jsonl", 40, modalities=[_SOUND], **_WINDOW),
    "parquet_with_masks": _pretrain("masks.parquet", 20, shuffle_window=64 * KIB),
    "parquet_of_repeats": _pretrain("repeats.parquet", 3, filter=bool, shuffle_window=64 * MIB, **_ONE_LANE),
    "arrow_of_repeats": _pretrain("repeats.arrow", 20, seq_len=4, packing="best_fit", **_ONE_LANE),
    "sliced_parquet": _case("sliced", "sliced.parquet", 12, seq_len=24, shuffle_window=64 * KIB),
    "unigram": _pretrain("a.jsonl.gz", 4, tokenizer="google-t5/t5-small", **_ONE_LANE),
    "doc_aware_parquet": _case("focused", "a.parquet", 10, packing="doc_aware", repeat=False, shuffle_window=64 * KIB),
    "hooks_plain": _case("build", "zst", 40, steps=_plain_steps, **_WINDOW),
}

_SIZED = {size: f"sized/{size}.jsonl" for size in (200, 300, 500, 700, 1500)}
_SCHEDULED = _weighted(_UNION, [[0, 6], [90_000, 1]], 3, [[50_000, 0], [50_000, 1]])
_SIX = _weighted(_sources(**dict.fromkeys("abcdef", "plain.jsonl")), 9, 1, 1, 1, 1, 1)

SINCE_THE_SECOND = {
    "schedule": _pretrain(_SCHEDULED, 60, lanes=4),
    "budget": _pretrain(_MIX, 40, max_tokens=130_000, skip_steps=(3, 4)),
    "repeats": _pretrain(
        {"a": {"data": "zst", "repeats": 0.25}, "b": {"data": "small.jsonl", "repeats": 2.5}}, 20, **_ONE_LANE
    ),
    "two_shares": _pretrain("large.jsonl", 30, lanes=None, shuffle_window=4 * MIB),
    "six_sources": _pretrain(_SIX, 20),
    "small_sources": _pretrain(_weighted(_sources(a=_SIZED[700], b=_SIZED[1500], c="small.jsonl"), 2, 2, 1), 40),
    "held_source": _case("pretrain", "plain.jsonl", 40, seq_len=256),
    "unheld_source": _case("pretrain", ["plain.jsonl", "array.json", "keyed.json"], 40, seq_len=256),
    "union_of_strands": _pretrain(_sources(a="large.jsonl", b=_SIZED[200], c=_SIZED[300]), 10),
    "union_of_long_strands": _pretrain(_sources(a="large.jsonl", b="large.jsonl", c=_SIZED[300], d=_SIZED[500]), 10),
    "many_lanes_of_rows": _case("context", "long.jsonl", 10, **_CONTEXTS, repeat=True, lanes=16, **_WINDOW),
    "holdout_nested": _pretrain("nested", 30, holdout=0.2, **_ONE_LANE),
    "holdout_nested_listed": _pretrain(["nested/books", "nested/web"], 30, holdout=0.2),
    "validation_nested": _pretrain("nested/books", 8, holdout=0.2, subset="validation", **_ONE_LANE),
    "holdout_of_tables": _pretrain(["mds", "a.arrow"], 30, holdout=0.1, **_ONE_LANE),
    "holdout_of_tokens": _pretrain("flat.bin", 20, seq_len=1024, token_dtype="uint16", tokenizer=None, holdout=0.1),
    "list": _pretrain(lambda: documents("list", 900, 0), 30),
    "table": _pretrain(lambda: pa.Table.from_pylist(documents("table", 900, 0)), 30, **_ONE_LANE),
    "dataset": _pretrain(_dataset, 30, holdout=0.1),
    "chats_in_memory": _case("sft", lambda: chats("memory", 300, 0), 10),
    "columns": _case("sft", "pairs.jsonl", 10, columns={"completion": "rejected", "prompt": "prompt"}, **_WINDOW),
    "added_step": _pretrain("zst", 30, steps=lambda: [Reversed.step()]),
    "own_steps": _case("build", "zst", 40, steps=_plain_steps, repeat=True, **_WINDOW),
    "own_steps_after_the_mix": Case("build", "zst", 60, {"steps": _steps_after_the_mix, **_WINDOW}),
    "hooks_beside_steps": _case("build", "zst", 40, steps=_plain_steps, **_WINDOW),
    "hooks_with_a_mapper": _case("build", "zst", 40, steps=_plain_steps, **_WINDOW),
    "first_version_sliced": OF_BOTH_RELEASES["sliced_parquet"],
    "first_version_in_format_2": _pretrain(_MIX, 60, lanes=4),
}

DIRTY = {
    "empty_documents": _pretrain("dirty/empty.jsonl", 20, seq_len=32, **_ONE_LANE),
    "empty_documents_endless": _pretrain("dirty/empty.jsonl", 20, seq_len=32, lanes=1),
    "empty_documents_best_fit": _pretrain("dirty/empty.jsonl", 20, seq_len=32, packing="best_fit", **_ONE_LANE),
    "splits": _pretrain("dirty/splits", 20, seq_len=32, **_ONE_LANE),
    "splits_endless": _pretrain("dirty/splits", 20, seq_len=32, lanes=1),
    "splits_indexed": _pretrain("dirty/indexed_splits", 20, seq_len=32, **_ONE_LANE),
    "splits_doc_aware": _case("focused", "dirty/splits", 12, seq_len=16, packing="doc_aware", repeat=False, **_WINDOW),
    "marked_chats": _case("sft", "dirty/chats.jsonl", 20, seq_len=256, **_WINDOW),
    "marked_chats_packed": _case("sft", "dirty/chats.jsonl", 8, seq_len=128, packing="best_fit", **_WINDOW),
    "marked_chats_grouped": _case("sft", "dirty/chats.jsonl", 20, seq_len=256, group_by_length=True, **_WINDOW),
    "spaced_csv": _pretrain("dirty/spaced.csv", 20, seq_len=32, **_ONE_LANE),
    "cr_lines": _pretrain("dirty/cr", 20, seq_len=32, shuffle_window=64 * KIB, **_ONE_LANE),
    "cr_lines_in_a_window": _case("pretrain", ["dirty/cr/mac.txt", "dirty/rest.jsonl"], 20, seq_len=32, repeat=False),
    "cr_lines_in_splits": _pretrain("dirty/cr", 18, seq_len=32, shuffle_window=16 * KIB, **_ONE_LANE),
}
"""The first release read these wrongly, and the second rightly."""

CASES = OF_BOTH_RELEASES | SINCE_THE_SECOND | DIRTY

_FEW = _pretrain("a.jsonl.gz", 10, **_ONE_LANE)
_CHATS = _case("sft", "chats.jsonl.zst", 10, **_WINDOW)
_TWO = _weighted(_sources(a="a.jsonl.gz", b="lines.txt"), 1, 1)

IDLE = {
    "text_unit": (_FEW, {"text_unit": "paragraph"}),
    "token_dtype": (_FEW, {"token_dtype": "uint16"}),
    "dataset_split": (_FEW, {"dataset_split": "test"}),
    "text_field": (_pretrain("megatron.bin", 10, **_ONE_LANE), {"text_field": "body"}),
    "windows": (_case("context", "windows", 10, **_CONTEXTS), {"windows": "concat", "add_eos": False}),
    "partial_context": (_case("long_instruct", "instructions.jsonl", 10, **_CONTEXTS), {"partial_context": "drop"}),
    "chat_date": (_CHATS, {"chat_date": "2024-01-02"}),
    "chat_template_kwargs": (_CHATS, {"chat_template_kwargs": {"enable_thinking": False}}),
    "of_a_source": (_pretrain(_TWO, 10), {"data": _TWO | {"a": _TWO["a"] | {"text_unit": "file"}}}),
}
"""A call, and the options without effect that the first release took beside it."""
