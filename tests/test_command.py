"""The command's frame, and `schema`."""

import json
import os
import pty
import subprocess
import sys

import jsonschema
import pytest
from command_line import run, run_process, write_recipe
from helpers import VECTORS, write_jsonl

from tokenloom.graphs.calls import GRAPHS
from tokenloom.graphs.presets import PRESETS
from tokenloom.tools.cli import SUBCOMMANDS
from tokenloom.tools.common.flags import recipe_from_words
from tokenloom.tools.schema import schema

TOKENIZER = VECTORS / "tokenizer"


def test_help_imports_no_torch():
    lines = [["--help"], *([name, "--help"] for name in SUBCOMMANDS)]
    code = (
        "import sys; from tokenloom.tools.cli import main\n"
        f"print([main(words) for words in {lines}], {{'torch', 'transformers', 'pyarrow'}} & sys.modules.keys())"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.splitlines()[-1] == f"{[0] * len(lines)} set()"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("pretrain a b --seq-len 12 --seed=-3", {"data": ["a", "b"], "seq_len": 12, "seed": -3}),
        (
            "pretrain --no-shuffle --repeat a --add-bos false",
            {"shuffle": False, "repeat": True, "data": "a", "add_bos": False},
        ),
        ("pretrain --text-field 0 --seed -1 --lanes null", {"text_field": "0", "seed": -1, "lanes": None}),
        ('pretrain --data {"web":{"data":"a","weight":1}}', {"data": {"web": {"data": "a", "weight": 1}}}),
        (
            "focused --fields [question] --allow-changes [weights]",
            {"fields": "[question]", "allow_changes": ["weights"]},
        ),
        ("mlm --mask-prob 0.25", {"mask_prob": 0.25}),
    ],
)
def test_flags_become_options(words, expected):
    assert recipe_from_words(words.split()) == {"graph": words.split()[0], **expected}


def test_flags_replace_a_recipes_options(tmp_path):
    path = write_recipe(tmp_path / "recipe.yaml", preset="cepe", data="web", seed=1)
    assert recipe_from_words([str(path), "--seed", "2"]) == {"preset": "cepe", "data": str(tmp_path / "web"), "seed": 2}


@pytest.mark.parametrize("subcommand", ["validate", "inspect"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pretrian"], "Did you mean 'pretrain'?"),
        (["absent.yaml"], "Cannot read the recipe absent.yaml"),
        (["--seed", "1"], "Name a recipe"),
        (["pretrain", "--seqlen", "8"], "Did you mean '--seq-len'?"),
        (["pretrain", "--seq-len"], "--seq-len needs a value"),
        (["pretrain", "--seq-len", "8"], "data is required"),
        (["pretrain", "a.jsonl", "--seq-len", "many"], "seq_len='many'"),
        (["pretrain", "absent.jsonl", "--seq-len", "8"], "absent.jsonl"),
        (["pretrain", "a.jsonl", "--seq-len", "8"], "needs a tokenizer"),
        (["pretrain", "a.jsonl", "--seq-len", "8", "--tokenizer", "./not/a/folder"], "Cannot load the tokenizer"),
    ],
)
def test_a_wrong_call_gets_one_line(subcommand, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [{"text": "stone"}])
    code, out, err = run(subcommand, *words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_exit_codes_of_a_real_process(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"content": "stone"}])
    assert run_process("valdate").code == 2
    code, out, err = run_process(
        "inspect", "pretrain", "a.jsonl", "--seq-len=8", "--tokenizer", TOKENIZER, cwd=tmp_path
    )
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert 'line 1: no field "text" (found: content). Pass text_field="content".' in err


def test_progress_goes_to_a_terminal_and_stays_out_of_json(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7, 8]}] * 50)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tokenloom.tools", "validate", "pretrain", data, "--seq-len=4", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        shown = b""
        os.close(terminal)
        while b"50 rows" not in shown:
            shown += os.read(screen, 1 << 16)
        assert json.load(process.stdout)["sources"]["data"]["rows"] == 50
    os.close(screen)
    assert process.returncode == 0


def test_the_recipe_schema_tells_good_recipes_from_bad():
    printed = run("schema").json
    jsonschema.Draft202012Validator.check_schema(printed)
    accepts = jsonschema.Draft202012Validator(printed).is_valid
    assert len(printed["oneOf"]) == len(GRAPHS) + len(PRESETS)
    good = {"graph": "pretrain", "data": "a", "batch_size": 1, "seq_len": 8}
    assert accepts(good)
    assert accepts({"preset": "cepe", "data": "a", "batch_size": 1})
    assert not accepts({"graph": "pretrain", "data": "a", "batch_size": 1})
    for change in ({"seqlen": 8}, {"seq_len": 0}, {"packing": "tight"}, {"graph": "other"}, {"preset": "cepe"}):
        assert not accepts(good | change), change


def test_the_record_schema_needs_a_graph():
    accepts = jsonschema.Draft202012Validator(schema("pretrain", records=True)).is_valid
    assert [accepts(one) for one in ({"text": "a"}, {"input_ids": [1]}, {"text": 1}, {})] == [True, True, False, False]
    assert run("schema", "--records").code == run("schema", "other").code == 2
