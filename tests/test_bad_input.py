"""Bad records and damaged files give an error with file, line and cause."""

import json
import os
import pickle
import zlib

import numpy as np
import pyarrow as pa
import pytest
from helpers import check_resume, take, unique_documents, write_jsonl
from reading import read, read_skipping, source_of
from writers import COMPRESSORS, npy, write_arrow, write_bytes, write_mds, write_megatron, write_parquet

from tokenloom import graphs
from tokenloom.nodes.io.formats.pickles import unpickle
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas.errors import FileError, ReadError, RecordError
from tokenloom.schemas.reading import Reading

GOOD = b'{"text": "a"}\n'
RECORDS = [{"text": f"record {number}"} for number in range(40)]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"


@pytest.mark.parametrize(
    ("name", "data", "message", "kind"),
    [
        ("a.jsonl", GOOD + b'{"text": "b\n' + GOOD, "line 2: broken JSON", "broken_json"),
        ("a.json", b'{"text": "b\n' + GOOD + GOOD, "line 1: broken JSON", "broken_json"),
        ("a.jsonl.gz", GOOD + b'\n{"text": "\xe9"}\n' + GOOD, "line 3: the text is not UTF-8", "not_utf8"),
        ("a.json", b'[%b, {"text": "\xe9"}, %b]' % (GOOD, GOOD), "record 2: the text is not UTF-8", "not_utf8"),
        ("a.jsonl", GOOD + b"[" * 200 + b"]" * 200 + b"\n" + GOOD, "line 2: .*max_json_depth=128", "nested_too_deep"),
        ("a.jsonl", GOOD + b'"%b"\n' % (b"x" * 600_000) + GOOD, "line 2: .*max_record_bytes=", "record_too_large"),
        ("a.txt", b"a\n\xff\na", "line 2: the text is not UTF-8", "not_utf8"),
        ("a.csv", b"text\na\nb,c\na", "line 3: the row has 2 values for 1 columns", "broken_csv"),
        ("a.csv", b'text\na\n"b"c\na', "line 3: the row's quotes", "broken_csv"),
        ("a.tsv", b'text\na\n"b\n\xff"\na', "line 3: the text is not UTF-8", "not_utf8"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_bad_record_is_raised_or_skipped(tmp_path, name, data, message, kind):
    path = write_bytes(tmp_path / name, data)
    with pytest.raises(RecordError, match=f"{name}, {message}"):
        read(path, max_record_bytes=1000)
    assert read_skipping(path, max_record_bytes=1000) == ([{"text": "a"}] * 2, {f"skipped/{kind}": 1})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": "b', "line 3: broken JSON .Unterminated"),
        ("a.json", b'[\n{"text": "a"}\n', "line 3: broken JSON .the file ends too soon"),
        ("a.json", b"[{},\n{}] []", "line 2: .*more follows"),
        ("a.json", b'{"text": "a",\n{"text": "b"}\n{"text": "c"}', "line 2: broken JSON"),
        ("a.json", b"[" * 5000, "line 1: .*max_json_depth"),
        ("a.json.gz", b"[%b]" % (b" " * 10_000), "max_json_bytes=9,999"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: the row's quotes"),
        ("a.csv", b"text,text\na,b", 'line 1: .*"text" twice'),
        *((name, "text\na".encode("utf-16"), "UTF-16") for name in ("a.jsonl", "a.json", "a.txt", "a.csv")),
        ("a.bin", b"abc", "no whole number of ids"),
        ("a.bin.gz", b"abc", "no whole number of ids"),
        ("a.npy", npy(np.arange(50))[:-8], "49 ids, and its header says 50"),
        ("a.npy.gz", npy(np.arange(50))[:-8], "49 ids, and its header says 50"),
        ("a.npy", npy(np.zeros(3)), "float64"),
        ("a.npy", npy(np.array([{}])), "object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_never_skipped(tmp_path, name, data, message):
    for reading in Reading(), Reading(eos_id=7):
        with pytest.raises(FileError, match=f"{name}.*{message}"):
            read_skipping(write_bytes(tmp_path / name, data), reading, token_dtype="uint16", max_json_bytes=9999)


@pytest.mark.parametrize("suffix", ["jsonl.zst", "json", "txt", "csv", "parquet", "arrow", "bin", "npy"])
def test_a_git_lfs_pointer(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_bytes(LFS_POINTER)
    with pytest.raises(FileError, match=f"a.{suffix}.*Git LFS pointer.*git lfs pull"):
        read_skipping(tmp_path, token_dtype="uint8")


@pytest.mark.parametrize("suffix", ["zst", "gz", "bz2", "xz"])
def test_an_archive_cut_anywhere_or_corrupt(tmp_path, suffix):
    path, data = tmp_path / f"a.jsonl.{suffix}", COMPRESSORS[suffix](GOOD * 50)
    for damaged in [*(data[:at] for at in range(1, len(data), 3)), data + b"junk", GOOD, data[:12] + data[13:]]:
        path.write_bytes(damaged)
        with pytest.raises(FileError, match=r"a\.jsonl.*, line \d+: .*(truncated|corrupt)"):
            read_skipping(path)


@pytest.mark.parametrize(("name", "line"), [("a.jsonl.gz", 4), ("a.json.gz", 4), ("a.csv.gz", 5)])
def test_an_archive_cut_at_the_end_of_a_line_gives_the_lines_before(tmp_path, name, line):
    compressor = zlib.compressobj(wbits=31)
    data = b"text\na\na\na\n" if "csv" in name else GOOD * 3
    (tmp_path / name).write_bytes(compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH))
    blocks = Interleave(source_of(tmp_path))
    assert len(next(blocks).values) == 3
    with pytest.raises(FileError, match=f"line {line}: the gzip archive is truncated"):
        next(blocks)


def test_tables_cut_anywhere(tmp_path):
    megatron = write_megatron(tmp_path / "g/a", [[1, 2, 3]] * 9)
    for path, step in [
        (write_arrow(tmp_path / "a/a.arrow", RECORDS, 20), 8),
        (write_parquet(tmp_path / "p/a.parquet", RECORDS), 99),
        (write_mds(tmp_path / "m", RECORDS) / "shard.00000.mds", 99),
        (megatron, 6),
        (megatron.with_suffix(".idx"), 16),
    ]:
        data = path.read_bytes()
        for size in range(step, len(data), step):
            path.write_bytes(data[:size])
            with pytest.raises(FileError, match=f"{path.name}: the file is damaged or truncated"):
                read_skipping(path.parent)
        path.write_bytes(data)


def test_text_in_a_table_that_is_not_utf8(tmp_path):
    table = pa.table({"text": pa.array([b"a", b"\xff", b"a"]).view(pa.string())})
    pa.parquet.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert read_skipping(tmp_path / "a.arrow") == ([{"text": "a"}] * 2, {"skipped/not_utf8": 1})
    with pytest.raises(RecordError, match=r"a\.parquet, row 1: the text is not UTF-8"):
        read(tmp_path / "a.parquet")


def test_a_shard_past_the_limit(tmp_path):
    write_mds(tmp_path / "m", RECORDS, compression="zstd")
    write_arrow(tmp_path / "a.arrow.zst", [{"text": "a" * 5000}])
    for path in tmp_path.iterdir():
        with pytest.raises(FileError, match=r"max_shard_bytes=500 .*Raise"):
            read(path, max_shard_bytes=500)


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays_lists_and_numbers(tmp_path, protocol):
    np.arange(4, dtype="u2").tofile(tmp_path / "ids")
    grid = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    ragged = np.array([np.arange(2), [1]], object)
    value = [grid, np.memmap(tmp_path / "ids", "u2"), np.float32(0.5), ragged, {"a": (1, 2**70, "é" * 300)}, grid[:0]]
    found = unpickle(pickle.dumps(value, protocol))
    assert (found[0].tolist(), found[1].tolist(), type(found[1])) == (grid.tolist(), [0, 1, 2, 3], np.ndarray)
    assert (found[2], list(map(list, found[3])), found[4]) == (0.5, [[0, 1], [1]], {"a": [1, 2**70, "é" * 300]})
    assert found[5].shape == (0, 3)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_runs_nothing(tmp_path):
    made = tmp_path / "made"
    write_mds(tmp_path / "a", [{"ids": [1]}, {"ids": Calls(os.mkdir, str(made))}])
    with pytest.raises(RecordError, match=r"00000\.mds, row 1: the pickle asks for posix\.mkdir"):
        read(tmp_path / "a")
    for call in Calls(np.memmap, str(made), "u1", "w+", 0, (1,)), Calls(np.ndarray, (1,), np.dtype(object), bytes(8)):
        with pytest.raises(ValueError, match="broken pickle"):
            unpickle(pickle.dumps(call))
    assert not made.exists()


def test_a_fault_in_a_byte_range_has_its_line_on_every_rank(tmp_path):
    records = unique_documents(300)
    records[250] = {"input_ids": None}
    path = write_jsonl(tmp_path / "a.jsonl", records)
    for rank in range(2):
        options = {"repeat": False, "shuffle_window": 4096, "rank": rank, "world_size": 2}
        with pytest.raises(RecordError, match=r'a\.jsonl, line 251: the field "input_ids" is null'):
            take(graphs.pretrain(path, seq_len=64, batch_size=4, **options))


def test_skipping_keeps_every_good_record_and_an_exact_resume(tmp_path):
    records = unique_documents(24, longest=4)
    lines = [json.dumps(record).encode() for record in records]
    write_bytes(tmp_path / "a.jsonl.zst", b"\n".join([b"{", *lines[:8], b"x" * 999, *lines[8:12], b"\xff"]))
    write_bytes(tmp_path / "b.json", b"[%b, 7, %b]" % (b",".join(lines[12:15]), b",".join(lines[15:18])))
    write_parquet(tmp_path / "c.parquet", [*records[18:], {"input_ids": None}], 2)
    options = {"repeat": False, "on_error": "skip", "max_record_bytes": 500, "shuffle_window": 600}

    def make():
        return graphs.pretrain(tmp_path, seq_len=8, batch_size=2, packing="best_fit", **options)

    check_resume(make, 7)
    with make() as loader:
        ids = [token for batch in loader for token in batch["input_ids"].flatten().tolist() if token]
        counts = json.dumps(loader.stats()["sources"])
    assert sorted(ids) == [token for record in records for token in record["input_ids"]]
    for kind in "broken_json", "record_too_large", "not_utf8", "null_field":
        assert f'{kind}": 1' in counts


@pytest.mark.parametrize("change", ["append", "rewrite", "remove"])
def test_a_local_file_that_changes_during_the_run(tmp_path, change):
    lines, shard = write_jsonl(tmp_path / "a.jsonl", RECORDS), write_mds(tmp_path / "m", RECORDS) / "shard.00000.mds"
    streamed, indexed = source_of(lines), source_of(shard)
    assert indexed.index.fetch([(indexed.files[0], 0)]) == RECORDS[:1]
    for path in lines, shard:
        path.write_bytes(path.read_bytes() + b"\n" * (change == "append"))
        os.utime(path, (1, 1))
        if change == "remove":
            path.unlink()
    with pytest.raises(ReadError, match=r"a\.jsonl: the file changed during the run"):
        next(Interleave(streamed))
    with pytest.raises(ReadError, match=r"00000\.mds: the file changed during the run"):
        indexed.index.fetch([(indexed.files[0], 0)])
