"""Files as people save them give the records of the clean file, or a message that names the cause."""

import json
import struct

import pyarrow as pa
import pytest
from helpers import check_resume, take, tokenizer
from reading import positions, read, read_skipping, source_of
from writers import write_arrow, write_bytes, write_mds, write_megatron, write_parquet

from tokenloom import graphs
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas import FileError, RecordError
from tokenloom.schemas.reading import Reading

TEXT = Reading(fields=("text", "input_ids"))
TEXTS = ["stone", "a, café"]
ROWS = '1,stone\n2,"a, café"\n'
LINES = [json.dumps({"text": text}) for text in TEXTS]


def saved(tmp_path, name, text):
    return write_bytes(tmp_path / name, text.encode())


def texts(path, reading=TEXT, **options):
    return [record["text"] for record in read(path, reading, **options)]


@pytest.mark.parametrize(
    ("name", "text", "first_line"),
    [
        ("a.csv", f"ID,TEXT\n{ROWS}", 2),
        ("a.csv", f"Text,text\n{ROWS}", 2),
        ("a.csv.gz", f"id,text\n{ROWS}".replace("\n", "\r"), 2),
        ("a.csv", "\ufeffsep=|\r\nid|text\r\n1|stone\r\n2|a, café\r\n", 3),
        ("a.csv", '"sep=;"\n\nid,n;text\n1;stone\n2;a, café', 4),
        ("a.csv", f"Notes of March\n\nid,Text\n{ROWS}", 4),
        ("a.csv", f'"Notes, March",\n,\nid,text\n{ROWS}', 4),
        ("a.csv", 'Notes\ntext\nstone\n"a, café"', 3),
        ("a.tsv", "Notes, March\nid\ttext\n1\tstone\n2\ta, café", 3),
        ("a.csv", 'id, text\n1, stone\n2, "a, café"\n', 2),
        ("a.txt", "\r".join(["", *TEXTS, ""]), 2),
        ("a.jsonl.zst", "\r".join(LINES), 1),
        ("a.json", "\r".join(LINES), 1),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_as_the_clean_file(tmp_path, name, text, first_line):
    path = saved(tmp_path, name, text)
    assert texts(path) == TEXTS
    assert positions(path, TEXT) == [("line", first_line), ("line", first_line + 1)]
    check_resume(lambda: Interleave(source_of(path, TEXT, block_bytes=1)))


def test_cr_in_ranges_and_paragraphs(tmp_path):
    numbers = [str(number) for number in range(1, 2000)]
    path, options = saved(tmp_path, "a.txt", "\r".join(numbers)), {"shuffle": True, "shuffle_window": 4096}
    assert len(source_of(path, **options).splits) > 4
    assert [("line", int(text)) for text in texts(path, **options)] == positions(path, **options)
    assert sorted(texts(path, **options)) == sorted(numbers)
    assert texts(saved(tmp_path, "b.txt", "a\rb\r\rc\r"), text_unit="paragraph") == ["a\nb", "c"]


def test_what_only_looks_untidy_is_kept(tmp_path):
    assert texts(saved(tmp_path, "a.csv", 'id,text\n1, stone\n2,"a\rb"\n')) == [" stone", "a\rb"]
    assert texts(saved(tmp_path, "a.txt", "a\nb\rc\n")) == ["a", "b\rc"]
    assert read(saved(tmp_path, "b.csv", "TEXT,Text\na,b"), TEXT) == [{"TEXT": "a", "Text": "b"}]
    assert read(saved(tmp_path, "c.csv", ",kind\n0,text\n")) == [{"": "0", "kind": "text"}]
    assert read(saved(tmp_path, "a.jsonl", '[{"a": 1}]\n[{"a": 2}]\n')) == [[{"a": 1}], [{"a": 2}]]


def test_a_title_is_counted_also_where_no_field_is_named(tmp_path):
    path = saved(tmp_path, "a.csv", "sep=;\nPairs;\nprompt;completion\na;b\n")
    assert read_skipping(path) == ([{"prompt": "a", "completion": "b"}], {"dropped/title_line": 1})
    with pytest.raises(RecordError, match="If the first line is a title"):
        read(saved(tmp_path, "b.csv", "Pairs\nq,a\n1,2\n"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", f"Exported,March\nid,text\n{ROWS}", 'no column "text" .found: Exported,March.*title'),
        ("a.csv", ",kind,body\n0,text,stone\n", "found: ,kind,body.*text_field"),
        ("a.csv", "```csv\ntext\nstone\n```\n", "Markdown fence"),
        ("a.jsonl", f"[{', '.join(LINES)}]\n", r"one JSON array.*suffix \.json"),
        ("a.jsonl", "[\n" + ",\n".join(LINES * 200) + "\n]", "one JSON array"),
    ],
    ids=range(5),
)
def test_the_cause_is_named_and_never_skipped(tmp_path, name, text, message):
    with pytest.raises(FileError, match=f"{name}: .*{message}"):
        read_skipping(saved(tmp_path, name, text), TEXT, shuffle=True, shuffle_window=4096)


def without_documents(tmp_path):
    path = write_megatron(tmp_path / "a", [[1, 2, 3], [4]], sequence_length=2)
    index = path.with_suffix(".idx").read_bytes()
    path.with_suffix(".idx").write_bytes(index[:26] + struct.pack("<Q", 1) + index[34:-16])
    return path


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda folder: saved(folder, "a.txt", "a\rb\r"), ["a", "b"]),
        (lambda folder: saved(folder, "a.csv", "id, text\n1, a\n"), ["a"]),
        (without_documents, [[1, 2], [3], [4]]),
    ],
)
def test_what_decides_where_records_end(tmp_path, write, expected):
    assert [record.get("text") or record["input_ids"] for record in read(write(tmp_path))] == expected


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, records: write_parquet(folder / "a.parquet", records),
        lambda folder, records: write_arrow(folder / "a.arrow", records, schema=pa.schema({"text": pa.large_binary()})),
        lambda folder, records: write_mds(folder / "mds", records, {"text": "bytes"}),
    ],
)
def test_a_binary_column_of_utf8_is_text(tmp_path, write):
    def ids(path):
        loader = graphs.pretrain(path, tokenizer=tokenizer(), seq_len=4, batch_size=1, repeat=False, shuffle=False)
        return [batch["input_ids"] for batch in take(loader)]

    clean = ids(saved(tmp_path, "a.jsonl", "\n".join(LINES)))
    assert ids(write(tmp_path, [{"text": text.encode()} for text in TEXTS])) == clean != []
    with pytest.raises(RecordError, match='row 1: the field "text" is bytes'):
        ids(write(tmp_path, [{"text": b"a"}, {"text": b"\xff"}]))
