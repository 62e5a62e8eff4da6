"""JSON that keeps its records under a key, or that came from a chat model."""

import json

import pytest
from helpers import check_resume, take, tokenizer
from reading import read, read_skipping, source_of
from writers import write_bytes

from tokenloom import graphs
from tokenloom.nodes.io.formats import json_members
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas.errors import FileError, OptionError
from tokenloom.schemas.reading import Reading

TRAIN, TEST = ([{"question": f"{name}{n}", "answer": "é ]"} for n in range(3)] for name in ("Q", "T"))
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
CHATS = [{"messages": CHAT}] * 2


def saved(path, value, indent=None):
    return write_bytes(path, json.dumps(value, indent=indent, ensure_ascii=False).encode())


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.jsonl", "a.jsonl.zst"])
@pytest.mark.parametrize("indent", [None, 1])
def test_splits_under_keys(tmp_path, monkeypatch, name, indent):
    monkeypatch.setattr(json_members, "_LEAST_READ", 3)
    path = saved(tmp_path / name, {"test": TEST, "version": 1, "train": TRAIN}, indent)
    assert (read(path), read(path, dataset_split="test")) == (TRAIN, TEST)
    assert read(path, dataset_split="all") == TEST + TRAIN
    check_resume(lambda: Interleave(source_of(path, block_bytes=1, dataset_split="all")), steps=6)
    with pytest.raises(OptionError, match=r"no split 'dev'.*one of 'test', 'train'"):
        read(path, dataset_split="dev")


def test_a_loader_takes_dataset_split_for_such_a_file(tmp_path):
    def batches(data, **options):
        loader = graphs.sft(data, tokenizer=tokenizer(), seq_len=64, batch_size=1, shuffle=False, **options)
        return [batch["labels"] for batch in take(loader)]

    both = {"train": TRAIN, "dev": TEST}
    for data in both, saved(tmp_path / "a.json", both):
        assert (batches(data), batches(data, dataset_split="validation")) == (batches(TRAIN), batches(TEST))


@pytest.mark.parametrize(
    ("value", "records"),
    [
        ({"data": TRAIN, "version": 1}, TRAIN),
        ({"type": "conversation", "instances": CHATS}, CHATS),
        ({"info": {"year": 1}, "labels": [{"name": "a"}], "Examples": TRAIN}, TRAIN),
        ({"name": "a", "qa_pairs": TRAIN}, TRAIN),
        ({"conversations": CHATS}, CHATS),
        ({"conversations": [CHAT, CHAT]}, [CHAT, CHAT]),
        ({"data": {"train": TRAIN, "test": TEST}}, TRAIN),
        ({"train": {"data": TRAIN}, "test": {"data": TEST}}, TRAIN),
        ({"train": {"a": TRAIN[0]}, "test": {"b": TEST[0]}}, [TRAIN[0] | {"id": "a"}]),
        ({"train_sft": TRAIN, "Test": TEST}, TRAIN),
        ({"data": []}, []),
        ({"train_1": CHAT, "test_1": CHAT}, [{"id": key, "messages": CHAT} for key in ("train_1", "test_1")]),
        ({"first": CHAT, "second": CHAT}, [{"id": key, "messages": CHAT} for key in ("first", "second")]),
        ({"train2017": TRAIN, "test2017": TEST}, TRAIN),
        ({"c1": TRAIN, "c2": TEST}, [{"id": "c1", "messages": TRAIN}, {"id": "c2", "messages": TEST}]),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, None),
        ({"conversation": TRAIN, "system": "s"}, None),
        ({"question": "q", "answer": "a", "test": TEST, "examples": TRAIN}, None),
        ({"id": 1, "data": CHAT}, None),
        ({"segments": [{"text": "a", "label": True}]}, None),
    ],
)
def test_where_the_records_are(tmp_path, value, records):
    assert read(saved(tmp_path / "a.json", value, 1)) == ([value] if records is None else records)


def test_a_field_that_the_graph_reads_is_no_key(tmp_path):
    path = saved(tmp_path / "a.json", {"items": [{"text": "a"}]})
    assert read(path, Reading(fields=("items",))) == [{"items": [{"text": "a"}]}]
    assert read(path, columns={"text": "items.0.text"}) == [{"text": "a"}]


def test_two_meanings_are_refused(tmp_path):
    path = saved(tmp_path / "a.json", {"math": TRAIN, "code": TEST})
    with pytest.raises(OptionError, match=r"a\.json, the lists under 'math', 'code' may hold records, or be one chat"):
        read(path)
    assert (read(path, dataset_split="code"), read(path, dataset_split="all")) == (TEST, TRAIN + TEST)
    assert len(read(saved(path, {"math": {"messages": TRAIN}, "code": {"messages": TEST}}))) == 2
    shared = {"system": "Be brief.", "data": TRAIN}
    with pytest.raises(OptionError, match="under 'data' that share 'system'"):
        read(saved(path, shared))
    assert (read(path, dataset_split="data"), read(saved(path, [shared]))) == (TRAIN, [shared])


def test_damage_in_another_split_is_raised(tmp_path):
    path = write_bytes(tmp_path / "a.json", json.dumps({"train": TRAIN, "test": TEST}).encode()[:-9])
    with pytest.raises(FileError, match="broken JSON"):
        read_skipping(path)


def test_a_jsonl_that_was_cut_into_ranges_names_the_key(tmp_path):
    path = saved(tmp_path / "a.jsonl", {"data": TRAIN * 3000}, 1)
    with pytest.raises(FileError, match=r"records under 'data'.*suffix \.json"):
        read(path, shuffle=True, shuffle_window=1000)
    assert len(read(path.rename(tmp_path / "a.json"), shuffle=True, shuffle_window=1000)) == 9000


LINES = "\n".join(map(json.dumps, TRAIN))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.json.gz"])
@pytest.mark.parametrize("before", ["", "Sure! Here it is:\n\n"])
def test_a_markdown_fence_is_named(tmp_path, name, before):
    def fenced(text):
        return write_bytes(tmp_path / name, f"{before}```json\n{text}\n```\n".encode())

    for text in json.dumps(TRAIN), json.dumps(TRAIN, indent=2), json.dumps({"data": TRAIN}, indent=2), LINES:
        with pytest.raises(FileError, match=rf"{name}: the JSON is in a Markdown fence\. Remove"):
            read(fenced(text))
    assert read_skipping(fenced(LINES), on_error="skip")[0] == TRAIN
    with pytest.raises(FileError, match="Markdown fence"):
        read_skipping(fenced(json.dumps(TRAIN)), on_error="skip")


def test_text_before_an_array_is_named(tmp_path):
    with pytest.raises(FileError, match="other text comes before the JSON"):
        read(write_bytes(tmp_path / "a.json", f"Here it is:\n{json.dumps(TRAIN, indent=1)}".encode()))
