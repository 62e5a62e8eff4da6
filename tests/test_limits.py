"""Limits hold for every format, and a loader that ends badly neither crashes, hangs nor leaks."""

import errno
import gc
import json
import os
import random
import subprocess
import sys
import weakref
from contextlib import suppress
from hashlib import sha1
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from helpers import check_resume, sentences, take, tokenizer, write_jsonl
from reading import positions, read, read_skipping, source_of
from torchdata.nodes import IterableWrapper
from writers import write_arrow, write_bytes, write_mds, write_megatron, write_parquet

from tokenloom import graphs
from tokenloom.nodes.io.formats import json_members
from tokenloom.nodes.io.read import lines as lines_module
from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.tasks.focused import held
from tokenloom.schemas.errors import FileError, ReadError, RecordError, StateError
from tokenloom.schemas.items import RawRecords
from tokenloom.schemas.reading import Reading

IDS = [{"input_ids": [1]}, {"input_ids": [2] * 600}, {"input_ids": [3]}]
TEXTS = [{"text": text} for text in sentences(40)]


def pretrain(data, **options):
    return graphs.pretrain(data, **{"tokenizer": tokenizer(), "seq_len": 64, "batch_size": 2} | options)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_arrow(folder / "a.arrow", IDS),
        lambda folder: write_parquet(folder / "a.parquet", IDS),
        lambda folder: write_megatron(folder / "a", [record["input_ids"] for record in IDS]),
    ],
)
def test_max_record_bytes_in_tables(tmp_path, write):
    path = write(tmp_path)
    with pytest.raises(RecordError, match=r"a\.\w+, row 1: .*max_record_bytes=1,000"):
        read(path, max_record_bytes=1000)
    assert read_skipping(path, max_record_bytes=1000) == (IDS[::2], {"skipped/record_too_large": 1})


def test_a_value_in_a_dictionary_counts_for_each_of_its_rows(tmp_path):
    turns = pa.list_(pa.struct({"content": pa.dictionary(pa.int8(), pa.string())}))
    records = [{"turns": [{"content": "x" * 400}] * count} for count in (1, 3, 0, 2)] * 50
    path = write_arrow(tmp_path / "a.arrow", records, schema=pa.schema({"turns": turns}))
    assert read_skipping(path, max_record_bytes=1000)[1] == {"skipped/record_too_large": 50}
    assert source_of(path).index.sizes[0] == 120_000


def test_long_records_of_many_lines_are_read_whole(tmp_path):
    text = "".join(f'{number} "",\n' if number % 999 else f"{number}\n" for number in range(20_000))
    table = write_bytes(tmp_path / "a.csv", f'text,n\n"{text}",1\n"{text}","{text}"\nb,2\n'.encode())
    value = text.replace('""', '"')
    assert read(table) == [{"text": value, "n": "1"}, {"text": value, "n": value}, {"text": "b", "n": "2"}]
    assert positions(table) == [("line", 2), ("line", 20_003), ("line", 60_004)]
    plain = write_bytes(tmp_path / "a.txt", f"{text} \r\n{text}\nb".encode())
    assert read(plain, text_unit="paragraph") == [{"text": text[:-1]}] * 2 + [{"text": "b"}]
    assert positions(plain, text_unit="paragraph") == [("line", 1), ("line", 20_002), ("line", 40_003)]
    assert read(plain, text_unit="file") == [{"text": f"{text} \n{text}\nb"}]
    with pytest.raises(FileError, match="line 2: the row's quotes"):
        read(write_bytes(tmp_path / "b.csv", f'text\n"{text}'.encode()))


def test_a_row_of_too_many_values(tmp_path):
    many = "," * 100_000
    table = write_bytes(tmp_path / "a.csv", f'text,n\n"{many}",1\n{many}\n"a\n{many}""{many}",2\n'.encode())
    with pytest.raises(RecordError, match="line 3: the row has more than 100,000 values"):
        read(table)
    kept = [{"text": many, "n": "1"}, {"text": f'a\n{many}"{many}', "n": "2"}]
    assert read_skipping(table) == (kept, {"skipped/broken_csv": 1})
    for line, text in (1, f"text{many}\na\n"), (2, f'text\n{many}"a\nb"\n'), (2, f'text\n"a\nb"{many}\n'):
        with pytest.raises(FileError, match=f"line {line}: the row has more"):
            read_skipping(write_bytes(table, text.encode()))


def test_small_records_leave_a_shuffle_window_as_they_came(tmp_path):
    file = source_of(write_bytes(tmp_path / "a.txt", b"a")).files[0]
    blocks = [[b"{}"], [{"a": "\ud800", "b": 1 << 70, "c": None, "d": True}], [{"ids": np.arange(1)}], [{"a": [1]}]]
    raw = [RawRecords(values, [(file, number << 31)], [4]) for number, values in enumerate(blocks)]
    (block,) = Shuffle(IterableWrapper(raw), 1000)
    found = {position >> 31: [value] for value, (_, position) in zip(block.values, block.origins, strict=True)}
    assert repr([found[number] for number in range(4)]) == repr(blocks)


def test_tiny_lines_resume_where_a_chunk_holds_more_than_are_cut_at_once(tmp_path, monkeypatch):
    def make():
        return Interleave(source_of(path, block_bytes=40))

    path = write_bytes(tmp_path / "a.txt", b"".join(b"%d\n" % number for number in range(100)))
    blocks, node = [block.values for block in make()], make()
    for _ in range(5):
        next(node)
    monkeypatch.setattr(lines_module, "_MOST_WAITING", 15)
    (resumed := make()).reset(node.state_dict())
    assert [block.values for block in resumed] == blocks[5:]
    check_resume(make)


def test_a_record_is_not_skipped_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(lines_module, "_MOST_DISCARDED", 1 << 20)
    with pytest.raises(FileError, match=r"a\.jsonl\.zst.*max_record_bytes=1,000.*not in sight"):
        read_skipping(write_bytes(tmp_path / "a.jsonl.zst", b"x" * (8 << 20)), max_record_bytes=1000)


@pytest.mark.parametrize("seed", range(8))
def test_a_json_array_is_read_in_pieces_of_any_size(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(json_members, "_LEAST_READ", 1 + seed)
    parts = [1.5e-30, -12345, True, None, "", 'é"\\\U0001f600' * 9, [], {"a": [False, {"b": "]"}]}]
    values = [chance.choice([*parts, {"text": chance.choice(parts)}]) for _ in range(60)]
    text = "\ufeff" * (seed % 2) + json.dumps(values, indent=seed % 3 or None)
    path = write_bytes(tmp_path / chance.choice(["a.json", "a.json.gz"]), text.encode())
    assert read(path) == values
    check_resume(lambda: Interleave(source_of(path, block_bytes=100)))


def edited_index(folder, edit):
    index = json.loads((folder / "index.json").read_text())
    edit(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(("name", "hash_of"), [("sha1", sha1), ("xxh3_64", xxhash.xxh3_64)])
def test_the_hashes_of_mds_are_checked(tmp_path, name, hash_of):
    folder = write_mds(tmp_path / "mds", TEXTS, compression="gz")
    content = pa.input_stream(folder / "shard.00000.mds.gz").read()
    edited_index(folder, lambda shard: shard["raw_data"].update(hashes={name: hash_of(content).hexdigest()}))
    assert read(folder) == TEXTS
    write_bytes(folder / "shard.00000.mds.gz", content.replace(b"stone", b"Stone"))
    with pytest.raises(FileError, match=rf"00000\.mds\.gz: .*its {name} hash"):
        read(folder, cache_dir=tmp_path / "other")


def test_an_unknown_mds_encoding_is_fatal_only_where_it_is_needed(tmp_path, caplog):
    folder = write_mds(tmp_path, [{"image": b"", **record} for record in TEXTS], {"image": "bytes"})
    edited_index(folder, lambda shard: shard.update(column_encodings=["pil", "str"]))
    assert take(pretrain(folder, filter=bool), 2) == take(pretrain(folder), 2)
    assert '"image" has the unknown encoding "pil"' in caplog.text
    with pytest.raises(FileError, match='unknown encoding "pil"'):
        read(folder, Reading(fields=("image",)))


def test_the_shards_of_the_other_writers(tmp_path, caplog):
    write_jsonl(tmp_path / "shard.00000.json.gz", TEXTS)
    write_bytes(tmp_path / "shard.00000.json.meta.gz", b"offsets")
    names = {"raw_data": "", "zip_data": ".gz", "raw_meta": ".meta", "zip_meta": ".meta.gz"}
    files = {key: {"basename": f"shard.00000.json{end}", "bytes": 1, "hashes": {}} for key, end in names.items()}
    shard = {"format": "json", "columns": {"text": "str"}, "compression": "gz:6", "samples": len(TEXTS), **files}
    (tmp_path / "index.json").write_text(json.dumps({"shards": [shard], "version": 2}))
    assert (read(tmp_path), caplog.text) == (TEXTS, "")
    with pytest.raises(FileError, match=r"of the format 'csv'.*MDSWriter"):
        read(edited_index(tmp_path, lambda shard: shard.update(format="csv")))


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = write_mds(tmp_path / "mds", TEXTS, compression="zstd")
    with pytest.raises(ReadError, match=r"cache in .*index\.json/shards.*cache_dir"):
        read(folder, cache_dir=folder / "index.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ReadError, match=r"cache in .*small/shards .*No space left.*cache_dir.*cache_bytes"):
        read(folder, cache_dir=tmp_path / "small")
    assert not list((tmp_path / "small/shards").glob("*.draft"))


def test_the_cache_evicts_a_draft_that_a_killed_writer_of_the_same_shard_left(tmp_path):
    folder = write_mds(tmp_path / "mds", TEXTS, compression="zstd")
    read(folder, cache_dir=tmp_path)
    shards = list(tmp_path.glob("shards/*.shard"))
    most = sum(shard.stat().st_size for shard in shards)
    for shard in shards:
        shard.rename(shard.with_suffix(".left.draft"))
    assert read(folder, cache_dir=tmp_path, cache_bytes=most) == TEXTS
    assert sum(file.stat().st_size for file in tmp_path.glob("shards/*")) <= most


def test_a_mapped_file_that_is_cut_between_reads(tmp_path):
    source = source_of(path := write_arrow(tmp_path / "a.arrow", TEXTS))
    assert source.index.fetch([(source.files[0], 1)]) == TEXTS[1:2]
    os.truncate(path, 0)
    with pytest.raises(ReadError, match="changed during the run"):
        source.index.fetch([(source.files[0], 1)])


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("last", [TEXTS[0], {"text": 1}])
def test_a_closed_loader_is_freed(tmp_path, prefetch, last):
    loader = pretrain(write_jsonl(tmp_path / "a.jsonl", [*TEXTS, last]), repeat=False, prefetch=prefetch, workers=2)
    with suppress(RecordError):
        take(loader)
    gone = [weakref.ref(loader), weakref.ref(loader.assembly.root)]
    del loader
    gc.collect()
    assert [one() for one in gone] == [None, None]


@pytest.mark.parametrize("wrong", [None, 3, str.encode, json.loads])
def test_a_state_value_of_the_wrong_type(wrong):
    loader = pretrain(TEXTS, lanes=1)
    state = loader.state_dict()
    for key in state:
        for load in loader.load_state_dict, lambda state: graphs.merge_states([state]):
            with pytest.raises(StateError, match=f"{key} is of type"):
                load(state | {key: wrong(state[key]) if callable(wrong) else wrong})


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.arrow"])
def test_a_state_keeps_the_place_of_a_long_document(tmp_path, monkeypatch, name):
    def make(**options):
        sizes = {"seq_len": 64, "batch_size": 2, "shuffle_window": 40_000, "engine": "reference"}
        return graphs.focused(path, tokenizer=tokenizer(), packing="doc_aware_k1", **sizes, **options)

    monkeypatch.setattr(held, "_MOST_WRITTEN", 500)
    records = [{"text": f"{number} " + "stone maple " * 400} for number in range(3)]
    path = (write_arrow if "arrow" in name else write_jsonl)(tmp_path / name, records)
    check_resume(make, 3)
    take(loader := make(), 1)
    state = loader.state_dict()
    assert "chunks" not in str(state)
    (other := make(transform=lambda record: {"text": record["text"].upper()})).load_state_dict(state)
    with pytest.raises(StateError, match="not what it was"):
        take(other, 1)


def test_an_exit_with_open_readers_is_quiet(tmp_path):
    write_parquet(tmp_path / "a.parquet", TEXTS)
    write_arrow(tmp_path / "a.arrow", TEXTS)
    write_jsonl(tmp_path / "a.jsonl.zst", TEXTS)
    for name, text in {"a.json": json.dumps(TEXTS), "a.csv": "text\na\nb\nc", "a.txt": "a\n\nb\n\nc"}.items():
        write_bytes(tmp_path / name, text.encode())
    write_bytes(tmp_path / "a.bin", bytes(99))
    code = f"""
import pathlib, weakref, pyarrow, reading
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas.reading import Reading
options = dict(reading=Reading(span=1), block_bytes=1, text_unit="paragraph", token_dtype="uint8")
nodes = [Interleave(reading.source_of(path, **options)) for path in pathlib.Path({str(tmp_path)!r}).iterdir()]
print(len([next(node) for node in nodes]))
pyarrow.kept = weakref.kept = nodes
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert (run.stdout, run.stderr, run.returncode) == ("7\n", "", 0)


def test_the_many_short_lines_of_a_files_last_two_blocks_are_all_read(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"Ship {n} left the harbor."} for n in range(20_000)])
    loader = graphs.pretrain(path, tokenizer=tokenizer(), seq_len=4096, batch_size=64, repeat=False)
    assert len({at.position for batch in loader for row in batch.info.origins for at in row}) == 20_000
