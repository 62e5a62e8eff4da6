import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_resume, take, tokenizer, unique_documents, write_jsonl

from tokenloom import graphs
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.ready_records import ready_documents
from tokenloom.schemas import RecordError

IDS, DOCUMENTS = [10, 11, 12, 20, 21], [[10, 11, 12], [20, 21]]
PADDED, LABELS = [*IDS, 3, 3], [*IDS, -100, -100]
ONCE = {"batch_size": 1, "shuffle": False, "repeat": False}
ENCODER = Encoder(tokenizer(), "parse")


@pytest.mark.parametrize("stored", [list, np.array, json.dumps])
@pytest.mark.parametrize(
    "fields",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"position_ids": [7, 8, 9, 2, 3]},
        {"seq_lengths": [3, 2]},
        {"seq_lens": [3, 2, -1000]},
        {"doc_lens": [3, 2, 0]},
        {"cu_seqlens": [0, 3, 5, -1]},
        {"cu_seq_lens": [3, 5]},
        {"cu_seq_lens_q": [0, 3, 5], "seq_idx": [0, 0, 0, 1, 1]},
        {"cumulative_len": [0, 3, 5]},
        {"seq_start_id": [0, 3]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"document_ids": [4, 4, 4, 0, 0]},
        {"input_ids": PADDED, "attention_mask": [1, 1, 1, 2, 2, 0, 0], "position_ids": [0, 1, 2, 0, 1, 0, 0]},
        {"input_ids": PADDED, "attention_mask": [1] * 7, "position_ids": [0, 1, 2, 0, 1, 0, 0], "labels": LABELS},
        {"input_ids": PADDED, "position_ids": [0, 1, 2, 0, 1, 0, 0]},
        {"input_ids": PADDED, "seq_lens": [3, 2, 2], "labels": LABELS},
        {"input_ids": PADDED, "cu_seqlens": [0, 3, 5]},
        {"input_ids": PADDED, "segment_ids": [1, 1, 1, 2, 2, 0, 0]},
        {"input_ids": PADDED, "sequence_id": [0, 0, 0, 1, 1, -1, -1]},
        {"input_ids": [3, 3, *IDS], "attention_mask": [0, 0, 1, 1, 1, 1, 1], "seq_lengths": [3, 2]},
        {"input_ids": [3, 3, *IDS], "attention_mask": [0, 0, 1, 1, 1, 1, 1], "cu_seqlens": [0, 2, 5, 7]},
    ],
)
def test_each_way_to_write_boundaries(fields, stored):
    record = {name: stored(values) for name, values in {"input_ids": IDS, **fields}.items()}
    assert [ids.tolist() for ids, _ in ready_documents(record)] == DOCUMENTS


@pytest.mark.parametrize(
    "fields",
    [
        {"position_ids": [5, 6, 7, 8, 9]},
        {"position_ids": None, "seq_lengths": ""},
        {"sequence_id": 17, "seq_lens": 5},
        {"document_ids": ["a", "b"], "segment_ids": [7, 9]},
    ],
)
def test_what_marks_no_boundary(fields):
    assert [ids.tolist() for ids, _ in ready_documents({"input_ids": IDS} | fields)] == [IDS]


@pytest.mark.parametrize("mask", [[0, 0, 1, 0, 1], [0, 1, 0, 1, 0]], ids=["on the target", "before the target"])
def test_both_of_nemos_masks(mask):
    documents = ready_documents({"input_ids": IDS, "loss_mask": mask, "seq_start_id": [0, 3]})
    assert [loss.tolist() for _, loss in documents] == [[False, False, True], [False, True]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_pretrain_and_sft_keep_the_documents_apart(tmp_path, name):
    record = {"text": "a", "input_ids": IDS, "position_ids": [0, 1, 2, 0, 1]}
    for graph, labels, options in [
        (graphs.pretrain, {}, {}),
        (graphs.sft, {"labels": IDS}, {"packing": "best_fit", "ignore_fields": ["text"]}),
    ]:
        path = write_jsonl(tmp_path / name, [record | labels])
        if name == "a.parquet":
            pq.write_table(pa.Table.from_pylist([record | labels]), path)
        tokens = ENCODER if labels else tokenizer()
        (batch,) = take(graph(path, tokenizer=tokens, seq_len=5, **ONCE, **options))
        assert (batch["input_ids"], batch["position_ids"]) == ([IDS], [[0, 1, 2, 0, 1]])
        assert batch["labels"] == [[-100, 11, 12, -100, 21]]


def test_packed_records_resume_and_lose_all_their_documents_to_one_bad_id():
    records = [{"input_ids": [token + n for token in IDS], "seq_lengths": [3, 2]} for n in range(9)]
    check_resume(lambda: graphs.pretrain(records, seq_len=4, batch_size=2, prefetch=0), 14)
    bad = {"input_ids": [5, 6, -7], "seq_lengths": [2, 1]}
    (batch,) = take(graphs.pretrain([bad, records[0]], seq_len=5, on_error="skip", **ONCE))
    assert batch["input_ids"] == [IDS]


def test_a_column_of_boundaries_has_no_part_in_the_order(tmp_path):
    records = [one | {"position_ids": list(range(len(one["input_ids"])))} for one in unique_documents(600)]
    batches = []
    table = pa.Table.from_pylist([one | {"split": "train"} for one in records])
    for names in (["position_ids", "split"], ["unread", "other"]):
        pq.write_table(table.rename_columns(["input_ids", *names]), tmp_path / "a.parquet", 50)
        loader = graphs.pretrain(tmp_path / "a.parquet", seq_len=64, batch_size=8, shuffle_window=4000, repeat=False)
        batches.append([batch["input_ids"] for batch in take(loader)])
    assert batches[0] == batches[1]


def test_ids_without_labels_are_refused_in_sft_and_both_remedies_work():
    def labels(record, **options):
        return take(graphs.sft([record], tokenizer=ENCODER, seq_len=8, **ONCE, **options))[0]["labels"][0][:5]

    with pytest.raises(RecordError, match='"completion_mask", or pass train_on="all"'):
        labels({"input_ids": IDS})
    assert labels({"input_ids": IDS}, train_on="all")[1:] == IDS[1:]
    assert labels({"input_ids": IDS, "completion_mask": [0, 0, 0, 1, 1]}) == [-100, -100, -100, 20, 21]
