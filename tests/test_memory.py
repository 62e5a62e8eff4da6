"""Data in memory is read as the same records in a file are, with the same exact resume."""

import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import yaml
from every_graph import DATA, RECIPES
from helpers import check_layouts, check_resume, sentences, take, tokenizer, write_jsonl
from reading import read, source_of

from tokenloom import graphs
from tokenloom.graphs.recipe import loader_of
from tokenloom.nodes.io.sources import in_memory
from tokenloom.schemas import OptionError, RecordError, StateError
from tokenloom.tools.prepare import prepare
from tokenloom.tools.validate import validate

RECORDS = [{"text": text, "n": number} for number, text in enumerate(sentences(300))]
ALL_KINDS = [
    {"ids": [n] * (n % 3), "turns": [{"role": "a" * n, "ok": n % 2 == 0}], "text": None if n % 5 else "é" * n}
    for n in range(300)
]


def in_chunks(records, rows):
    return pa.concat_tables([pa.Table.from_batches([one]) for one in pa.Table.from_pylist(records).to_batches(rows)])


FORMS = {
    "list": list,
    "table": lambda records: in_chunks(records, 7),
    "dataset": datasets.Dataset.from_list,
    "dict": lambda records: datasets.DatasetDict(
        test=datasets.Dataset.from_list(records[:1]), train=datasets.Dataset.from_list(records)
    ),
}


def pretrain(data, **options):
    return graphs.pretrain(data, **{"tokenizer": tokenizer(), "seq_len": 32, "batch_size": 2, **options})


def name_of(data):
    return source_of(data).files[0].name


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_gives_its_records(form):
    data = form(RECORDS)
    assert read(data) == RECORDS
    assert read(data, holdout=3, subset="validation") == RECORDS[:3]
    shuffled = read(data, shuffle=True)
    assert shuffled != RECORDS == sorted(shuffled, key=lambda record: record["n"])
    mix = {"a": {"data": data, "weight": 1}, "b": {"data": form(RECORDS[:9]), "weight": 1}}
    assert take(pretrain(mix), 2) == take(pretrain(mix), 2)
    assert validate("pretrain", {"a": data}, tokenizer=tokenizer(), seq_len=32).sources["a"].records == len(RECORDS)


@pytest.mark.parametrize("name", ["pretrain", "focused_doc_aware", "context_text", "sft", "dpo", "sliced"])
def test_the_batches_are_those_of_a_file(name):
    recipe = RECIPES[name] | {"shuffle": False}
    ours, theirs = (take(loader_of(recipe | {"data": data}), 3) for data in (read(recipe["data"]), recipe["data"]))
    assert [batch | {"info": None} for batch in ours] == [batch | {"info": None} for batch in theirs]


def test_media_paths_start_at_the_working_folder(monkeypatch):
    monkeypatch.chdir(DATA)
    recipe = RECIPES["multimodal"] | {"shuffle": False}
    ours, theirs = (
        take(loader_of(recipe | {"data": data}), 1)[0] for data in (datasets.load_from_disk("clips"), "clips")
    )
    assert ours | {"info": None} == theirs | {"info": None}


def test_resume_and_ranks():
    def make(**options):
        view = datasets.Dataset.from_list(RECORDS).shuffle(seed=1)
        return pretrain({"a": {"data": view, "weight": 2}, "b": {"data": RECORDS, "weight": 1}}, lanes=2, **options)

    check_layouts(make, [(2, 2), (1, 3)])
    check_resume(lambda: pretrain(RECORDS[:8], repeat=False))


def test_a_view_is_followed_without_a_copy():
    whole = datasets.Dataset.from_list([{"text": "x" * 10_000, "n": number} for number in range(600)])
    view = whole.filter(lambda record: record["n"] % 3).shuffle(seed=0).select(range(5, 300))
    before = pa.total_allocated_bytes()
    source = source_of(view)
    assert source.index.rows == 295
    assert pa.total_allocated_bytes() - before < 100_000
    assert read(view) == view.to_list()
    assert read(view.with_format("torch", columns=["n"])) == [{"n": number} for number in view["n"]]


def test_the_fingerprint_follows_the_content_and_not_the_layout():
    backwards = datasets.Dataset.from_list(ALL_KINDS[::-1]).select(range(299, -1, -1))
    sliced = pa.Table.from_pylist(ALL_KINDS[-3:] + ALL_KINDS).slice(3)
    assert len({name_of(one) for one in (backwards, sliced, in_chunks(ALL_KINDS, 11))}) == 1
    changes = [{}, {"ids": [7, 8]}, {"ids": []}, {"text": ""}, {"turns": [{"role": "a" * 299, "ok": True}]}]
    for form in list, pa.Table.from_pylist:
        assert len({name_of(form([*ALL_KINDS[:-1], ALL_KINDS[-1] | change])) for change in changes}) == len(changes)
    with pytest.raises(StateError, match=r"digest \w+ is gone"):
        pretrain(RECORDS[::-1]).load_state_dict(pretrain(RECORDS).state_dict())


def test_a_sample_stands_for_a_large_set(monkeypatch):
    monkeypatch.setattr(in_memory, "_BLOCK_ROWS", 10)
    monkeypatch.setattr(in_memory, "_MOST_ROWS", 50)
    records = [{"text": f"{number:03}"} for number in range(300)]
    assert len({name_of(one) for one in (records, records[:-1], records[::-1])}) == 3
    assert source_of(records).size == 30 * source_of(records[:10]).size


def test_another_process_agrees_and_needs_no_datasets():
    records = '[{"text": "a", "tags": {"x", "y", "z"}, "raw": b"1", "other": object(), 1: 2**70}]'
    code = (
        "import sys; from tokenloom.nodes.io.formats.memory_content import record_content;"
        f"from tokenloom.schemas.memory import wrapped; print(record_content(wrapped({records}).value).decode());"
        "assert 'datasets' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip().encode() == source_of(eval(records)).files[0].rows.content(range(1))


def test_the_callers_records_stay_as_they_are():
    def lengthen(record):
        record["ids"].append(0)
        record["array"] += 1
        return record

    records = [{"ids": [1], "array": np.ones(1, int), "text": "a\ud800"}]
    for _ in range(2):
        assert read(records, transform=lengthen) == [{"ids": [1, 0], "array": [2], "text": "a\ufffd"}]


def test_a_dataset_dict_is_not_a_mix(caplog):
    data = FORMS["dict"](RECORDS)
    assert read(data, dataset_split="test") == RECORDS[:1]
    assert "Left out: 'train'" in caplog.text
    for loader in pretrain(data), graphs.preset("longllama", data, tokenizer=tokenizer(), batch_size=4):
        assert [source.index.rows for source in loader.sources.values()] == [len(RECORDS)]
    with pytest.raises(OptionError, match="one of 'test', 'train'"):
        read(data, dataset_split="dev")


def test_records_in_a_recipe_are_no_paths_and_can_be_prepared(tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"graph": "pretrain", "data": RECORDS[:5], "seq_len": 8}))
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS[:5])
    for out, data in ("one", None), ("other", file):
        prepare(tmp_path / "a.yaml", data, out=tmp_path / out, tokenizer=tokenizer(), workers=0)
    assert read(tmp_path / "one") == read(tmp_path / "other")


def test_what_cannot_be_read_is_refused():
    dataset = datasets.Dataset.from_list(RECORDS)
    stream = dataset.to_iterable_dataset()
    for data, message in [
        (stream, "IterableDataset cannot be read by position"),
        ({"a": datasets.IterableDatasetDict(train=stream)}, "IterableDataset cannot"),
        (dataset.with_transform(dict), "would not be run"),
        ([dataset, dataset], "a Dataset.*not a list of Dataset"),
        (iter(RECORDS), "a list of dicts"),
    ]:
        with pytest.raises(OptionError, match=message):
            pretrain(data)
    with pytest.raises(OptionError, match="domains names subfolders"):
        graphs.mlm(dataset, tokenizer=tokenizer(), seq_len=8, batch_size=1, domains="web")
    with pytest.raises(RecordError, match='<data in memory>, row 1: no field "text"'):
        take(pretrain([{"text": "a"}, {"body": "b"}]), 1)
