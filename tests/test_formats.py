"""Each format gives the records that were written, with their positions, and resumes anywhere."""

import csv
import io
import json
import struct
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
import zstandard
from helpers import ROOT, change_geometry, check_resume, sentences, take, tokenizer, unique_documents, write_jsonl
from reading import positions, read, read_skipping, source_of
from writers import (
    COMPRESSORS,
    npy,
    write_arrow,
    write_bytes,
    write_mds,
    write_megatron,
    write_parquet,
    write_saved_dataset,
)

from tokenloom import graphs
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.read import text as text_module
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas import FileError
from tokenloom.schemas.reading import Reading

RECORDS = [{"text": text} for text in [*sentences(20), 'a "quote", a\u2028break\x85 and; more']]
LINES = [json.dumps(record, ensure_ascii=False).encode() for record in RECORDS]
CLEAN = b"\n".join(LINES) + b"\n"
TEXTS = [record["text"] for record in RECORDS]
BOM = b"\xef\xbb\xbf"


def separated(records, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([records[0].keys(), *(record.values() for record in records)])
    return text.getvalue().encode()


def feather(path, records):
    pa.feather.write_feather(pa.Table.from_pylist(records), path, compression="zstd", chunksize=4)
    return path


def long_window(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=30, write_content_size=False)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(data) + compressor.flush()


def stored(path, data):
    path.write_bytes(data)
    return path


def typed(kind):
    return pa.schema({"text": kind})


SKIPPABLE = struct.pack("<II", 0x184D2A50, 3) + b"abc"
DICTIONARY = pa.dictionary(pa.int32(), pa.string())
WRITERS = {
    **{f"a.jsonl.{name}": lambda path: write_bytes(path, CLEAN) for name in ("zst", "zstd", "gz", "bz2", "xz")},
    **{name: lambda path: write_bytes(path, CLEAN) for name in ("A.NDJSON", "a.json", "a.JSON.GZ", "é [1] x.jsonl")},
    "bom.jsonl": lambda path: write_bytes(path, BOM + CLEAN),
    "bom.json": lambda path: write_bytes(path, BOM + b"\n" + CLEAN),
    "crlf.jsonl": lambda path: write_bytes(path, CLEAN.replace(b"\n", b"\r\n")),
    "blank.jsonl": lambda path: write_bytes(path, b"\n" + CLEAN.replace(b"\n", b"\n \n\r\n")),
    "unended.jsonl": lambda path: write_bytes(path, CLEAN[:-1]),
    "nan.jsonl": lambda path: write_bytes(path, CLEAN.replace(b"}", b', "score": NaN}')),
    "skippable.jsonl.zst": lambda path: stored(path, SKIPPABLE + zstandard.compress(CLEAN) + SKIPPABLE),
    "long.jsonl.zst": lambda path: stored(path, long_window(CLEAN)),
    "array.json": lambda path: write_bytes(path, json.dumps(RECORDS).encode()),
    "pretty.json.gz": lambda path: write_bytes(path, BOM + json.dumps(RECORDS, indent=1).encode()),
    "rows.json": lambda path: write_bytes(path, b"[\n" + b",\n".join(LINES).replace(b"}", b', "a": NaN}') + b"\n]"),
    "keyed.json": lambda path: write_bytes(path, json.dumps(dict(enumerate(RECORDS)), indent=1).encode()),
    "a.txt": lambda path: write_bytes(path, BOM + "\r\n\n".join(TEXTS).encode()),
    "a.csv": lambda path: write_bytes(path, BOM + separated(RECORDS, ",")),
    "semicolons.csv.gz": lambda path: write_bytes(path, separated([{"n": 1, **record} for record in RECORDS], ";")),
    "a.tsv": lambda path: write_bytes(path, separated([{"n": 1, **record} for record in RECORDS], "\t")),
    "a.parquet": lambda path: write_parquet(path, RECORDS, 6),
    "a.parquet.gz": lambda path: write_bytes(path, write_parquet(path, RECORDS, 6).read_bytes()),
    "large.parquet": lambda path: write_parquet(path, RECORDS, schema=typed(pa.large_string())),
    "dictionary.parquet": lambda path: write_parquet(path, RECORDS, schema=typed(DICTIONARY)),
    "large.arrow.zst": lambda path: write_arrow(path, RECORDS, 4, typed(pa.large_string())),
    "dictionary.arrow": lambda path: write_arrow(path, RECORDS, 4, typed(DICTIONARY)),
    "a.feather": lambda path: feather(path, RECORDS),
    "saved": lambda path: write_saved_dataset(path, RECORDS, 8),
    **{
        f"mds-{name}": lambda path, name=name: write_mds(path, RECORDS, compression=name, shard_rows=8)
        for name in (None, "zstd", "gz", "bz2", "br", "snappy")
    },
}


def batches(data, **options):
    options = {"seq_len": 64, "batch_size": 4, "repeat": False, "shuffle": False, "workers": 0, **options}
    return [batch["input_ids"] for batch in take(graphs.pretrain(data, tokenizer=tokenizer(), **options))]


@pytest.fixture(scope="module")
def clean_batches(tmp_path_factory):
    return batches(write_bytes(tmp_path_factory.mktemp("clean") / "a.jsonl", CLEAN))


@pytest.mark.parametrize("name", WRITERS)
def test_same_batches_as_the_clean_file(tmp_path, clean_batches, name):
    path = WRITERS[name](tmp_path / name)
    assert batches(path) == clean_batches
    check_resume(lambda: Interleave(source_of(path, block_bytes=500)), steps=30)


def test_a_source_may_mix_formats_and_hold_empty_files(tmp_path):
    for name in ("a.parquet", "saved", "mds-zstd", "a.csv", "array.json"):
        WRITERS[name](tmp_path / name.replace("a.csv", "b.csv"))
    for name in ("empty.jsonl", "empty.jsonl.zst", "empty.json", "blank.csv.gz"):
        write_bytes(tmp_path / name, b"")
    assert read(tmp_path) == RECORDS * 5


@pytest.mark.parametrize("suffix", ["zst", "gz", "bz2", "xz"])
def test_frames_cut_anywhere(tmp_path, suffix):
    data, compress = b"\n".join(LINES[-2:]), COMPRESSORS[suffix]
    for at in range(0, len(data), 1 if suffix in ("zst", "gz") else 29):
        assert read(stored(tmp_path / f"a.jsonl.{suffix}", compress(data[:at]) + compress(data[at:]))) == RECORDS[-2:]


def test_a_lone_surrogate_is_replaced_and_counted(tmp_path):
    path = write_bytes(tmp_path / "a.jsonl", rb'{"text": "a\ud83d b \ud83d\ude00"}')
    assert read_skipping(path, Reading(fields=("text",))) == (
        [{"text": "a\ufffd b 😀"}],
        {"repaired/lone_surrogate": 1},
    )


def test_dotted_names_reach_nested_fields(tmp_path, clean_batches):
    nested = [{"page": {"parts": [record]}, "n": 1} for record in RECORDS]
    for path in write_jsonl(tmp_path / "a.jsonl", nested), write_parquet(tmp_path / "a.parquet", nested):
        assert batches(path, text_field="page.parts.0.text") == clean_batches


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"a": [{"x": 1}], "a": {"id": 0}, "b": { }}',
            [{"id": "a", "messages": [{"x": 1}]}, {"id": "a"}, {"id": "b"}],
        ),
        ('{\n "body": "a",\n "n": 1,\n "meta": {}\n}', [{"body": "a", "n": 1, "meta": {}}]),
        ('{"chosen": [{}], "rejected": [{}]}\n', [{"chosen": [{}], "rejected": [{}]}]),
        ('{"a": {"x": 1}\n,"b": {"x": 2}}', [{"x": 1, "id": "a"}, {"x": 2, "id": "b"}]),
        ('[{"a": 1}]\n[{"a": 2}]\n', [[{"a": 1}], [{"a": 2}]]),
        ('[{"a": 1},\n{"a": 2}]\n', [{"a": 1}, {"a": 2}]),
        (" [ ] ", []),
    ],
)
def test_what_a_json_file_may_hold(tmp_path, text, expected):
    assert read(write_bytes(tmp_path / "a.json", text.encode())) == expected


def test_text_units_and_positions(tmp_path):
    path = write_bytes(tmp_path / "a.txt.gz", b"\na\r\n b\n\n \nc\n")
    assert read(path) == [{"text": "a"}, {"text": " b"}, {"text": "c"}]
    assert read(path, text_unit="paragraph") == [{"text": "a\n b"}, {"text": "c"}]
    assert read(path, text_unit="file") == [{"text": "\na\n b\n\n \nc\n"}]
    assert positions(path, text_unit="paragraph") == [("line", 2), ("line", 6)]
    check_resume(lambda: Interleave(source_of(path, block_bytes=1, text_unit="paragraph")))
    assert positions(write_bytes(tmp_path / "a.csv", b'a\n"1\n2"\n\n3')) == [("line", 2), ("line", 5)]
    assert positions(write_bytes(tmp_path / "a.json", b"[{}, {}]")) == [("record", 1), ("record", 2)]
    assert positions(write_parquet(tmp_path / "a.parquet", RECORDS[:2], 1)) == [("row", 0), ("row", 1)]


def test_a_csv_value_may_be_a_book(tmp_path):
    records = [{"text": "word\n" * 50_000}]
    assert read(write_bytes(tmp_path / "a.csv", separated(records, ","))) == records


def test_columns_give_what_json_would(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"arguments": {"a": 1}}, {"arguments": {"b": "x"}}]}
    chats = [{"messages": [{"role": "user", "content": "hi"}, call], "note": None}]
    assert read(write_parquet(tmp_path / "a.parquet", chats)) == read(write_arrow(tmp_path / "a.arrow", chats)) == chats
    schema = pa.schema({"tags": pa.map_(pa.string(), pa.int8())})
    assert read(write_parquet(tmp_path / "b.parquet", [{"tags": {"a": 1}}], schema=schema)) == [{"tags": {"a": 1}}]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (partial(write_parquet, group_rows=4), "a.parquet"),
        (partial(write_arrow, batch_rows=4), "a.arrow"),
        (write_mds, "a"),
    ],
)
def test_tables_fetch_any_rows_and_only_the_wanted_columns(tmp_path, write, name):
    records = [{"ids": np.arange(n), "nested": [[n], [1, 2]], "other": "x"} for n in range(1, 12)]
    path = write(tmp_path / name, records)
    source = source_of(path, Reading(fields=("ids", "nested", "absent")))
    rows = [9, 3, 4, 5, 0, 9]
    for row, record in zip(rows, source.index.fetch([(source.files[0], row) for row in rows]), strict=True):
        assert record.keys() == {"ids", "nested"}
        assert record["ids"].tolist() == list(range(row + 1))
        assert [list(inner) for inner in record["nested"]] == records[row]["nested"]
    assert read(path, Reading(fields=("absent", "other"), optional=("other",)))[0].keys() == records[0].keys()


def test_what_datasets_itself_saves(tmp_path):
    import datasets

    train, test = datasets.Dataset.from_list(RECORDS), datasets.Dataset.from_list(RECORDS[:2])
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    write_arrow(tmp_path / "train" / "cache-1f.arrow", [{"text": "left by a map"}])
    assert read(tmp_path) == read(tmp_path / "train") == RECORDS
    assert read(tmp_path, dataset_split="test") == RECORDS[:2]
    with pytest.raises(ValueError, match=r"no split 'dev'.*train"):
        read(tmp_path, dataset_split="dev")


def test_mds_encodings(tmp_path):
    grid = [[1, 2, 3], [4, 5, 6]]
    values = {"int": -5, "uint8": 200, "float32": 0.5, "bytes": b"\0\xff", "json": {"a": [None]}, "str": "é"}
    values |= {"ndarray": np.array(grid, "float16"), "ndarray:uint16": grid, "ndarray:int32:2,3": grid, "pkl": [1.5]}
    path = write_mds(tmp_path, [values] * 2, {name: name for name in values})
    assert read(path) == [values | {"ndarray": grid}] * 2


DOCUMENTS = [[*record["input_ids"], 256] for record in unique_documents(60, first=257)] + [[1, 1]]
IDS = [token for document in DOCUMENTS for token in document]


@pytest.mark.parametrize(
    ("name", "data", "token_dtype"),
    [
        ("a.bin", np.array(IDS, "<u2").tobytes(), "uint16"),
        ("a.bin.zst", np.array(IDS, "<u4").tobytes(), "uint32"),
        ("llm_c.bin", struct.pack("<3i1012x", 20240520, 1, len(IDS)) + np.array(IDS, "<u2").tobytes(), "uint16"),
        ("a.npy", npy(np.array(IDS, ">i8")), None),
        ("a.npy.gz", npy(np.array(IDS, "u2")), None),
        ("bare.npy", np.array(IDS, "<u4").tobytes(), "uint32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_flat_token_files(tmp_path, name, data, token_dtype):
    path = write_bytes(tmp_path / name, data)
    spans = [IDS[at : at + 9] for at in range(0, len(IDS), 9)]
    for reading, expected in (Reading(eos_id=256), DOCUMENTS), (Reading(span=9), spans):
        assert [record["input_ids"] for record in read(path, reading, token_dtype=token_dtype)] == expected
        assert positions(path, reading, token_dtype=token_dtype)[1] == ("token", len(expected[0]))
        check_resume(lambda r=reading: Interleave(source_of(path, r, block_bytes=400, token_dtype=token_dtype)), 20)


def test_the_rows_of_an_array_are_documents(tmp_path):
    path = write_bytes(tmp_path / "a.npy", npy(np.arange(6).reshape(2, 3)))
    assert read(path, Reading(eos_id=1)) == [{"input_ids": [0, 1, 2]}, {"input_ids": [3, 4, 5]}]
    assert positions(path) == [("row", 0), ("row", 1)]


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatron_documents_span_sequences(tmp_path, monkeypatch, dtype):
    change_geometry(monkeypatch, megatron_shard_bytes=100)
    documents = [[], *DOCUMENTS, []]
    write_megatron(tmp_path / "web_text", documents, dtype, sequence_length=5)
    for name in "", "web_text", "web_text.bin", "web_text.idx", "*.bin", "*":
        assert [record["input_ids"] for record in read(tmp_path / name)] == documents


def test_stray_quotes_in_a_tsv_never_join_rows(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('id\ttext\n1\t"two\nlines"\n2\t"open\n3\tclose"\n')
    with pytest.raises(FileError, match=r"line 4: this is one row with a quoted value, or several"):
        take(graphs.pretrain(path, tokenizer=tokenizer(), seq_len=8, batch_size=1, on_error="skip"), 1)


@pytest.mark.parametrize("name", ["a.ft", "a.FastText.gz"])
def test_a_format_is_added_as_the_manual_says(tmp_path, monkeypatch, name):
    passage, made = (ROOT / "docs" / "inputs.md").read_text("utf-8").partition("## Adding a format")[2], {}
    exec(passage.partition("```python")[2].partition("```")[0], made)
    monkeypatch.setitem(FORMATS, "fasttext", made["FastText"]("ft", "fasttext"))
    lines = [f"__label__news {text}\r\n".encode() for text in TEXTS]
    path = write_bytes(tmp_path / name, BOM + b"".join(lines) + b"\n__label__news \xff\n")
    records, counts = read_skipping(tmp_path)
    assert (records, sum(counts.values())) == ([{"label": "news", "text": text} for text in TEXTS], 1)
    write_bytes(path, b"\n" + b"".join(lines))
    assert positions(path) == [("line", number + 2) for number in range(len(lines))]
    check_resume(lambda: graphs.pretrain(path, tokenizer=tokenizer(), seq_len=8, batch_size=2))


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.csv", b"A title\n" + separated([{"id": 1, **record} for record in RECORDS], ";")), ("a.jsonl", CLEAN)],
    ids=["csv", "jsonl"],
)
def test_the_start_of_a_file_is_looked_at_once(tmp_path, monkeypatch, name, data):
    looks, head_of = [], text_module.head_of
    monkeypatch.setattr(text_module, "head_of", lambda *given: looks.append(given) or head_of(*given))
    source = source_of(write_bytes(tmp_path / name, data))
    for _ in range(3):
        blocks = FORMATS[source.files[0].format].stream(source.splits[0], source.reading)
        assert sum(len(block.values) for block in blocks) == len(RECORDS)
    assert len(looks) == 1
