"""Options for documents that the data gives nothing to do. Those for reading are tested with the splits."""

import pytest
from every_graph import DATA, RECIPES
from helpers import take, write_jsonl

from tokenloom.graphs.recipe import loader_of
from tokenloom.schemas import OptionError
from tokenloom.tools.prepare import prepare
from tokenloom.tools.validate import validate


@pytest.mark.parametrize(
    "option",
    [
        {"text_field": "body"},
        {"add_bos": True},
        {"add_eos": False},
        {"windows": "concat"},
        {"prev_len": 40},
        {"stride": 99},
    ],
)
def test_ready_rows_refuse_the_options_of_raw_documents(option):
    with pytest.raises(OptionError, match=f"{next(iter(option))}=.* applies to nothing in the data"):
        loader_of(RECIPES["context"] | option)


def test_text_field_needs_some_source_of_text(tmp_path):
    ids = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [7, 8, 9]}] * 9)
    recipe = RECIPES["pretrain"] | {"text_field": "prompt"}
    with pytest.raises(OptionError, match="these hold ids"):
        loader_of(recipe | {"data": ids})
    assert validate(recipe | {"data": {"ids": ids, "text": DATA / "documents.jsonl"}}).faults == []


def test_the_recipe_that_prepared_a_folder_reads_it(tmp_path):
    recipe = RECIPES["pretrain"] | {"text_field": "prompt", "shuffle": False}
    prepare(recipe, out=tmp_path / "out", workers=0)
    (stored,), (raw,) = (take(loader_of(recipe | more), 1) for more in ({"data": tmp_path / "out"}, {}))
    assert stored["input_ids"] == raw["input_ids"]


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("context_text", {"mask_seq_prob": 0.5}),
        ("context_text", {"retrieval_mode": "joint"}),
        ("focused", {"subfield_separator": "-"}),
        ("pretrain", {"max_errors": 5}),
    ],
)
def test_an_option_that_waits_for_another_is_named(name, option, caplog):
    loader_of(RECIPES[name])
    assert not caplog.text
    loader_of(RECIPES[name] | option)
    assert f"{next(iter(option))} has no effect without" in caplog.text
