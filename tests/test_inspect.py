import json
from html.parser import HTMLParser
from itertools import chain, islice, repeat

import pytest
import torch
from command_line import run, write_recipe
from helpers import VECTORS, sentences, tokenizer, unique_documents, write_jsonl

from tokenloom import graphs
from tokenloom.schemas import OptionError, StateError
from tokenloom.tools.inspect import inspect

MARKUP = "</span><script>alert(1)</script><img src=x> {{ 7*7 }} [bold]b[/bold] \x1b[2J\x9b\r\u202e ⟦forged⟧"


@pytest.fixture
def recipe(tmp_path):
    """Without a tokenizer, so that a row's text is its ids."""
    for number in range(3):
        write_jsonl(tmp_path / "data" / f"{number}.jsonl", unique_documents(20, 1 + 1000 * number, number))
    return {"graph": "pretrain", "data": tmp_path / "data", "seq_len": 16, "batch_size": 2, "workers": 0}


def train(recipe, steps, **options):
    """Each step's ids, and the state before it."""
    with graphs.pretrain(**{key: value for key, value in recipe.items() if key != "graph"} | options) as loader:
        states, batches = [loader.state_dict()], []
        for batch in islice(chain.from_iterable(repeat(loader)), steps):
            batches.append([[number for number in row if number] for row in batch["input_ids"].tolist()])
            states.append(loader.state_dict())
    return batches, states


def ids_in(batch):
    texts = ("".join(span.text for span in row.parts[0].spans if span.kind in ("text", "loss")) for row in batch.rows)
    return [list(map(int, text.split())) for text in texts]


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize(("saved", "step"), [(None, 17), (5, None), (5, 20), (20, 3), (20, 19), (20, 18)])
def test_a_past_step_is_what_the_run_had(recipe, endless, saved, step):
    batches, states = train(recipe, 24, repeat=endless)
    view = inspect(recipe, repeat=endless, state=saved and states[saved], step=step, batches=3)
    first = saved if step is None else step
    assert [batch.step for batch in view.batches] == [first, first + 1, first + 2]
    assert list(map(ids_in, view.batches)) == batches[first : first + 3]
    assert view.warnings == []


def test_all_ranks_with_the_line_of_each_record(recipe, tmp_path):
    runs = [train(recipe, 8, rank=rank, world_size=2) for rank in range(2)]
    (tmp_path / "0.json").write_text(json.dumps(runs[0][1][4]))
    torch.save({"loader": runs[1][1][4]}, tmp_path / "1.pt")
    path = write_recipe(tmp_path / "recipe.yaml", **recipe)
    words = ["inspect", path, "--world-size=2", "--step=6", "--state", tmp_path / "0.json", "--json"]
    assert "lacks lane 1" in run(*words).err
    assert [batch["rank"] for batch in run(*words, "--rank=0").json["batches"]] == [0]
    shown = run(*words, "--state", tmp_path / "1.pt").json["batches"]
    for batch, (batches, _) in zip(shown, runs, strict=True):
        for row, ids in zip(batch["rows"], batches[6], strict=True):
            records = []
            for origin in row["origins"]:
                with open(origin["file"]) as lines:
                    records.append(set(json.loads(lines.readlines()[origin["position"] - 1])["input_ids"]))
            assert set(ids) <= set().union(*records) and all(record & set(ids) for record in records)


def test_another_layout_is_not_passed_off_as_the_runs(recipe):
    state = train(recipe, 6, batch_size=4)[1][-1]
    with pytest.raises(StateError, match="does not end at the state"):
        inspect(recipe, state=state, step=2)
    assert "took 4 rows a step" in inspect(recipe, state=state, step=8).warnings[0]
    with pytest.raises(StateError, match="seed"):
        inspect(recipe, state=state, seed=1)
    del recipe["batch_size"]
    with pytest.raises(OptionError, match="batch size"):
        inspect(recipe, step=2)


def test_marks_and_shortening(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": list(range(1, 11))}, {"input_ids": [11, 12]}])
    out = run("inspect", "pretrain", data, "--seq-len=16", "--no-repeat", "--no-shuffle", "--span-tokens=4").out
    assert out.endswith("a.jsonl, line 2\n  ⟪doc 1⟫ 1⟦ 2 3⟧⟪5 more⟫⟦ 9 10⟧⟪doc 2⟫ 11⟦ 12⟧⟪pad x4⟫\n")
    assert "ConcatPack -> Row" in out and "input_ids: int64[1, 16]" in out


def test_a_presets_own_structure_is_no_obstacle():
    view = inspect("seminat", VECTORS / "data/sliced_system.jsonl", tokenizer=tokenizer(), batch_size=1)
    assert view.batches[0].fields["slice_pos"] == "int64[1, 1024]"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_text_from_the_data_stays_text(tmp_path):
    name = "<img src=x>\x1b[2J"
    write_jsonl(tmp_path / f"{name}.jsonl", [{"text": MARKUP}])
    write_jsonl(tmp_path / "bad.jsonl", [{MARKUP: "stone"}])
    options = {"tokenizer": VECTORS / "tokenizer", "seq_len": 256, "repeat": False}
    path = write_recipe(tmp_path / "recipe.yaml", graph="pretrain", data={name: "<img*"}, **options)
    shown = run("inspect", path).out
    others = [run("inspect", path, "--json"), run("validate", path)]
    others += [run(subcommand, path, tmp_path / "bad.jsonl") for subcommand in ("validate", "inspect")]
    for output in (shown, *(result.out + result.err for result in others)):
        assert "<img src=x>" in output and output.replace("\n", "").isprintable()
    assert r"[bold]b[/bold] \x1b[2J\x9b\r\u202e \u27e6forged\u27e7" in shown
    assert run("inspect", path, "--html", tmp_path / "page.html").code == 0
    page = Page(tmp_path / "page.html")
    assert not page.names & {"script", "img", "link", "src", "href"}
    assert r"</span><script>alert(1)</script><img src=x> {{ 7*7 }} [bold]b[/bold] \x1b[2J" in page.text
    assert page.text.replace("\n", "").isprintable()


def test_the_charts_show_the_mix_as_it_is_served(tmp_path):
    mix = {}
    for name, weight in (("web", 3), ("wiki", 1)):
        mix[name] = {
            "data": write_jsonl(tmp_path / f"{name}.jsonl", [{"text": t} for t in sentences(50)]),
            "weight": weight,
        }
    charts = inspect("pretrain", mix, tokenizer=tokenizer(), seq_len=32, html=tmp_path / "a.html", sample=200).charts
    assert (charts.rows, charts.mix["web"].weight) == (200, 0.75)
    assert charts.mix["web"].share == pytest.approx(0.75, abs=0.01)
    text = Page(tmp_path / "a.html").text
    assert f"{charts.mix['wiki'].share:.1%}" in text and all(one.label in text for one in charts.lengths)


def test_a_page_that_cannot_be_written_is_a_wrong_call(recipe, tmp_path):
    code, _, err = run("inspect", write_recipe(tmp_path / "recipe.yaml", **recipe), "--html", tmp_path / "no/a.html")
    assert (code, err.count("\n")) == (2, 1)
