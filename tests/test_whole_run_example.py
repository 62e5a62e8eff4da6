"""examples/whole_run.py and its recipe."""

import json
import runpy
import shutil
import sys
from collections import Counter
from functools import partial

import numpy as np
from helpers import ROOT, VECTORS, run_ranks, sentences, write_jsonl
from processes import launch

from tokenloom import graphs
from tokenloom.tools.state import show

SPAN = 10_000_000
TOKENS = {"web": 1_500_000, "code": 400_000, "papers": 150_000, "books": 50_000, "maths": 6_000}
RECIPE = ROOT / "examples" / "whole_run.yaml"


def test_an_anneal_and_a_longer_context(tmp_path):
    for number, (name, tokens) in enumerate(TOKENS.items()):
        documents = np.arange(tokens).reshape(-1, 500) + number * SPAN
        write_jsonl(tmp_path / "data" / name / "0.jsonl.zst", [{"input_ids": ids} for ids in documents.tolist()])
    options = {"tokenizer": None, "holdout": 0, "prefetch": 0, "allow_changes": ["seq_len"]}
    make = partial(graphs.load, shutil.copy(RECIPE, tmp_path), **options)
    rows_of = {"rows_of": lambda batch: batch["input_ids"].tolist()}
    first, state = run_ranks(partial(make, max_tokens=1.9e6), 2, 64, 999, **rows_of)
    later, state = run_ranks(partial(make, seq_len=2048), 3, 2, 999, state, **rows_of)
    rows = [ids for _, ids in sorted((first | later).items())]
    assert [len(ids) for ids in rows] == [512] * 3711 + [2048] * 49

    tokens, stats = np.concatenate(rows), show(state)
    assert stats["run_tokens"] == len(tokens)
    for number, (name, size) in enumerate(TOKENS.items()):
        times = np.bincount(tokens[tokens // SPAN == number] % SPAN, minlength=size)
        assert times.max() - times.min() <= 1
        assert abs(stats["sources"][name]["epochs"] - times.mean()) < 0.03
    before, end = (Counter(int(ids[0]) // SPAN for ids in part) for part in (rows[:3500], rows[-49:]))
    assert abs(before[0] - 2450) <= 3 and before[4] == 0
    assert end[0] < 20 and end[4] >= 7


def run_example(folder):
    sys.path.insert(0, str(ROOT / "examples"))
    runpy.run_path(str(ROOT / "examples" / "whole_run.py"))["main"](folder / "run.yaml", str(folder / "out"))


def test_the_script_goes_on_with_more_data_on_other_ranks(tmp_path):
    recipe = RECIPE.read_text().replace("openai-community/gpt2", str(VECTORS / "tokenizer"))
    recipe = recipe.replace("e6", "e3").replace("e5", "e2").replace("seq_len: 512", "seq_len: 8")
    for seed, name in enumerate(TOKENS):
        write_jsonl(tmp_path / "data" / name / "0.jsonl", [{"text": text} for text in sentences(100, seed)])
    (tmp_path / "run.yaml").write_text(recipe.replace("max_tokens: 2e3", "max_tokens: 1e3"))
    launch(2, run_example, tmp_path)
    write_jsonl(tmp_path / "data" / "web" / "1.jsonl", [{"text": text} for text in sentences(100, 9)])
    (tmp_path / "run.yaml").write_text(recipe)
    launch(1, run_example, tmp_path)
    last = max((tmp_path / "out").glob("checkpoint-*"), key=lambda folder: int(folder.name.partition("-")[2]))
    assert show(last)["run_tokens"] == 2000
    logged = {name for entry in json.loads((last / "trainer_state.json").read_text())["log_history"] for name in entry}
    assert {"loss/web", "loss/books", "eval_maths_loss", "eval_web_bits_per_byte"} <= logged
