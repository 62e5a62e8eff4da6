"""Documents that come as ids, with labels or masks, and documents that are empty or framed already."""

from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_resume, take, tokenizer, write_jsonl

from tokenloom import graphs
from tokenloom.schemas import OptionError
from tokenloom.tools.prepare import prepare

EOS, NO = 2, -100
PADDED = {"input_ids": [100, 101, 102, 103, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0]}
LABELLED = PADDED | {"labels": [NO, NO, 102, 103, NO, NO]}


@pytest.fixture(params=[".jsonl", ".parquet"])
def save(request, tmp_path):
    def save(records):
        if request.param == ".jsonl":
            return write_jsonl(tmp_path / "a.jsonl", records)
        names = dict.fromkeys(name for record in records for name in record)
        pq.write_table(pa.table({name: [one.get(name) for one in records] for name in names}), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return save


pretrain = partial(graphs.pretrain, tokenizer=tokenizer(), batch_size=1, repeat=False, shuffle=False, isolate=False)


def only_row(loader):
    (batch,) = take(loader)
    return batch["input_ids"][0], batch["labels"][0]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize(
    "record",
    [
        LABELLED,
        LABELLED | {"text": "the text that the ids were made of"},
        PADDED | {"completion_mask": [0, 0, 1, 1, 1, 1]},
        PADDED | {"assistant_masks": [0, 0, 1, 1, 0, 0]},
    ],
)
def test_padding_goes_and_labels_stay(save, record, packing):
    loader = pretrain(save([record, {"input_ids": [7, 8]}]), seq_len=8, add_eos=True, packing=packing)
    assert only_row(loader) == ([100, 101, 102, 103, EOS, 7, 8, EOS], [NO, NO, 102, 103, EOS, 7, 8, EOS])
    assert loader.stats()["sources"]["data"]["targets"] == 6


def test_a_class_label_is_no_loss_mask(save):
    assert only_row(pretrain(save([PADDED | {"labels": 1}]), seq_len=4)) == ([100, 101, 102, 103],) * 2


def test_blocks_with_and_without_labels_share_rows(tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [{"input_ids": [7, 8, 9]} if n % 2 else LABELLED]) for n in range(8)]
    batches = check_resume(partial(pretrain, paths, seq_len=5, repeat=True), 7)
    assert [label for batch in batches for label in batch["labels"][0]] == [NO, NO, 102, 103, 7, 8, 9] * 5


@pytest.mark.parametrize("windows", ["filter", "concat"])
def test_context_keeps_the_labels_too(save, windows):
    sizes = {"seq_len": 3, "num_context": 1, "context_size": 1, "batch_size": 1}
    assert only_row(graphs.context(save([LABELLED]), windows=windows, **sizes)) == ([101, 102, 103], [NO, 102, 103])


def test_prepare_refuses_to_lose_labels(save, tmp_path):
    with pytest.raises(OptionError, match="labels or masks would be lost"):
        prepare("pretrain", save([LABELLED]), out=tmp_path / "out", workers=0)


def test_no_second_bos_or_eos(save):
    path = save([{"input_ids": [1, 7, EOS]}, {"input_ids": [8]}])
    assert only_row(pretrain(path, seq_len=6, add_bos=True, add_eos=True))[0] == [1, 7, EOS, 1, 8, EOS]


def test_an_empty_document_is_dropped_and_counted(save):
    loader = pretrain(save([{"text": ""}, {"input_ids": []}, {"input_ids": [7]}]), seq_len=2, add_eos=True)
    assert only_row(loader)[0] == [7, EOS]
    assert loader.stats()["counts"] == {"dropped/empty": 2}
