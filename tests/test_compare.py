import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import VECTORS, sentences, take, tokenizer, write_jsonl
from tiny_processors import item

from tokenloom import graphs
from tokenloom.schemas.plain import plain
from tokenloom.tools.benchmarks import floor, job, training
from tokenloom.tools.benchmarks.chart import chart
from tokenloom.tools.benchmarks.inputs import files_of, texts_of
from tokenloom.tools.benchmarks.jobs import INPUTS, JOBS, Job
from tokenloom.tools.benchmarks.report import markdown
from tokenloom.tools.benchmarks.results import Runner, outcome, run_jobs, why_skipped
from tokenloom.tools.benchmarks.rows import ROWS
from tokenloom.tools.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compare needs Linux")

TOKENIZER = str(VECTORS / "tokenizer")
TEXTS = sentences(400, longest=300)
MACHINE = {"cpu": "<a cpu>", "cores": 2, "gpu": None, "versions": {}}


class InThisProcess(Runner):
    """The same jobs and inputs, without the seconds that each new process spends on imports."""

    def call(self, task, arguments):
        smaller = {name: size for name, size in {"files": 20, "steps": 2}.items() if name in arguments}
        if task.target == "stalls:training_loop":
            smaller = {"steps": 8, "step_seconds": 0.001, "shuffle_window": 1 << 16}
            if "graph" in arguments:  # The first batch must leave chats unread, for a window to be filled again.
                many = self._work / "many-chats.jsonl"
                many.write_bytes(Path(arguments["data"]).read_bytes() * 60)
                smaller["data"] = str(many)
            else:
                smaller["lanes"] = 1
        return job.call(task.target, arguments | smaller)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(2):
        write_jsonl(folder / f"part-{number}.jsonl.zst", [{"text": text} for text in TEXTS[number::2]])
    return folder


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return InThisProcess(tmp_path_factory.mktemp("work"), {"corpus": str(corpus), "tokenizer_name": TOKENIZER})


@pytest.mark.filterwarnings("ignore:With lanes=. on (8|512) ranks")
def test_every_row_that_needs_no_peer_runs_on_the_same_tokens(runner):
    rows = [row for row in ROWS if not why_skipped(row, has_peers=False, has_gpu=False, cores=2)]
    jobs = run_jobs(rows, runner, 1, print)
    outcomes = [outcome(row, jobs, None) for row in rows]
    assert len(rows) > 10 and all(row["value"] is not None for row in outcomes)

    ids = [
        token for text in TEXTS[::2] + TEXTS[1::2] for token in (*tokenizer().encode(text, add_special_tokens=False), 2)
    ]
    assert np.fromfile(runner["tokens"] + "/ids.bin", np.uint16).tolist() == ids
    assert jobs["floor"][0]["tokens"] == jobs["floor_ready"][0]["tokens"] == len(ids) - len(ids) % (8 * 2048)
    assert jobs["raw"][0]["tokens"] == len(ids) + len(TEXTS) * len(tokenizer().encode(""))
    assert runner.run(JOBS["ready"])["tokens"] == len(ids)
    assert jobs["rank_0_of_8_lanes"][0]["repeated_work"] > 32  # Of 64, less what is tokenized once and replayed.
    assert jobs["reads_plain"][0]["bytes_at_1"] > 0

    results = {"machine": MACHINE, "tokenizer": "tiny", "runs": 1, "rows": outcomes, "jobs": jobs}
    assert all(f"| {JOBS[name].label} |" in markdown(results) for name in jobs if JOBS[name].label)


def test_the_rows_about_images_give_trl_the_same_tokens(corpus, tmp_path):
    for number in range(9):
        item("image", number).save(tmp_path / f"{number}.jpg")
    runner = InThisProcess(tmp_path, {"corpus": str(corpus), "tokenizer_name": TOKENIZER, "photos": str(tmp_path)})
    ours, theirs = (runner.run(JOBS[name]) for name in ("qwen_inline", "qwen_trl"))
    assert ours["images"] == theirs["images"] == 9
    assert ours["tokens"] == theirs["tokens"] + 9, "TRL leaves out this tokenizer's BOS"


def test_the_floor_makes_the_same_batches_as_pretrain(runner, corpus):
    folder = runner["tokenizer"]
    blocks = map(floor._tokenizer(folder), floor._in_blocks(floor._windows(str(corpus)), shuffle=False))
    made = [plain(batch) for batch in floor._batches(blocks)]
    loader = graphs.pretrain(corpus, tokenizer=folder, seq_len=2048, batch_size=8, shuffle=False, add_bos=False)
    assert made == [{name: batch[name] for name in made[0]} for batch in take(loader, len(made))]


def test_each_copy_of_the_tenfold_corpus_has_words_of_its_own(runner):
    copies = [files_of(f"{runner['tenfold']}/{number}")[0] for number in range(10)]
    words = [set(" ".join(texts).split()) for texts in (TEXTS, *map(texts_of, copies))]
    assert all(own - words[0] for own in words[1:])
    assert len(set(map(frozenset, words))) == 11


def test_the_gpu_row_runs_with_a_tiny_model_on_the_cpu(corpus):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    figures = training.step_time(str(corpus), TOKENIZER, "cpu", sizes, steps=2, seq_len=16)
    row = next(row for row in ROWS if row.jobs == "llama")
    assert outcome(row, {"llama": [figures]}, None)["value"] > 0


def test_verdicts_and_bars_follow_the_medians():
    def runs(*seconds):
        return [{"tokens": 12e6, "cpu_seconds": time} for time in seconds]

    jobs = {"raw": runs(1, 100, 2), "datasets": runs(100), "ready": runs(1), "litdata": runs(3), "grain": runs(1.5)}
    jobs["litdata_workers"] = runs(9)
    rows = {row.jobs: outcome(row, jobs, None) for row in ROWS}
    assert (rows["raw datasets"]["measured"], rows["raw datasets"]["verdict"]) == ("50.00×", "met")
    ready = rows["ready litdata litdata_workers grain"]
    assert (ready["measured"], ready["verdict"]) == ("1.50×", "met")
    assert outcome(ROWS[0], {"raw": runs(2), "floor": runs(1)}, None)["verdict"] == "missed"
    assert rows["raw floor"]["verdict"] == "failed"
    picture = ElementTree.fromstring(chart({"machine": MACHINE, "tokenizer": "tiny", "jobs": jobs}))
    bars = [float(shape.get("width")) for shape in picture if shape.tag.endswith("rect") and shape.get("x")]
    assert bars == [440, 8.8, 440, 293.3, 146.7]


def test_the_command_runs_jobs_in_processes_and_skips_what_it_cannot_run(corpus, tmp_path, capsys):
    arguments = ["--only", "validation,context", "--tokenizer", TOKENIZER, "--out", str(tmp_path), "--json"]
    assert main(["compare", str(corpus), *arguments]) == 0
    results = json.loads(capsys.readouterr().out)
    validation, context, *_ = results["rows"]
    assert 0 < validation["value"] < 1 and context["verdict"] == "skipped: no --peers"
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert validation["measured"] in (tmp_path / "results.md").read_text()
    assert (tmp_path / "headline.svg").exists()


def test_a_failed_job_is_reported_and_the_others_run(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(INPUTS, "tokenizer", Job("machine:no_such_function", {}))
    monkeypatch.setitem(JOBS, "gpu", Job("machine:versions", {"packages": []}))
    told, row = [], ROWS[0]._replace(jobs="floor gpu")
    jobs = run_jobs([row], Runner(tmp_path, {"corpus": str(corpus)}), 2, told.append)
    assert list(jobs) == ["gpu"] and sum("no_such_function" in message for message in told) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "rwa"], "raw"),
        (["--peers", "/no/python"], "cannot be run"),
        (["--peers", "false"], "needs datasets"),
    ],
)
def test_a_wrong_call_says_what_to_pass(corpus, capsys, arguments, message):
    assert main(["compare", str(corpus), "--only", "raw", *arguments]) == 2
    assert message in capsys.readouterr().err
