"""Checks that need a process of their own, since they cap its memory. test_input_properties.py runs this file."""

import json
import random
import resource
import struct
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from pyarrow import feather
from reading import read_skipping, source_of
from writers import write_arrow, write_bytes, write_mds, write_megatron, write_parquet

from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.records import records_of
from tokenloom.schemas.errors import DataError, FileError, RecordError
from tokenloom.schemas.reading import Reading

MB = 1 << 20


@contextmanager
def at_most(megabytes):
    """Any allocation past that much more than the process holds now fails."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(status["VmSize"].split()[0]) * 1024 + megabytes * MB, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def large_inputs(folder):
    path = folder / "large.jsonl.zst"
    path.write_bytes(zstandard.compress(b'{"text": "%b"}\n' % (b"word " * 20_000) * 100) * 300)
    with at_most(64):
        assert sum(len(block.values) for block in records_of(source_of(path, Reading(fields=("text",))))) == 30_000

    path.write_bytes(zstandard.compress(b"x" * 10 * MB) * 300)
    with at_most(64):
        try:
            next(records_of(source_of(path, max_record_bytes=MB)))
        except RecordError as error:
            assert error.kind == "record_too_large"
        else:
            raise AssertionError("a line of 3 GB was read")

    write_bytes(path, b'{"text": "%b"}\n' % (b"word " * 20_000_000))
    with at_most(600):
        assert len(next(records_of(source_of(path))).values[0]["text"]) == 100_000_000


def growing_inputs(folder):
    """Tiny files that hold gigabytes. Below the limits they are read in little memory, and past them refused."""
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 50 + [1] * 1000, pa.int8()), ["a", "x" * MB])
    pq.write_table(pa.table({"text": repeated}), folder / "same.parquet", compression="zstd", store_schema=False)
    feather.write_feather(pa.table({"text": repeated}), folder / "same.arrow")
    record = b'{"text": "%b"}' % (b"x" * MB)
    (folder / "array.json.zst").write_bytes(repeating(b"[\n" + record, b",\n" + record, 299) + zstandard.compress(b"]"))
    for name, records in ("same.parquet", 1050), ("same.arrow", 1050), ("array.json.zst", 300):
        with at_most(500):
            assert sum(len(block.values) for block in records_of(source_of(folder / name))) == records, name

    for name, start, part, options in [
        ("open.csv.zst", b'text\n"', b'a ""b"" c\n', {}),
        ("paragraph.txt.zst", b"", b"a b c d\n", {"text_unit": "paragraph"}),
        ("file.txt.zst", b"", b"\n", {"text_unit": "file"}),
        ("line.jsonl.zst", b"", b"a", {}),
        ("string.json.zst", b'["', b"a", {}),
    ]:
        (folder / name).write_bytes(repeating(start, part * (MB // len(part)), 5000))
        try:
            with at_most(500):
                read_skipping(folder / name, max_record_bytes=32 * MB, **options)
        except FileError as error:
            assert error.kind == "record_too_large" and name in str(error), error
        else:
            raise AssertionError(f"{name} was read")


def tiny_values(folder):
    """As Python's objects they would take many times their bytes."""
    for suffix in "txt", "csv":
        (files := folder / suffix).mkdir()
        for number in range(16):
            (files / f"{number}.{suffix}.zst").write_bytes(repeating(b"text\n", b"abc\n" * (MB // 4), 64))
        with at_most(56):
            source = source_of(files, shuffle=True, block_bytes=MB // 16)
            assert next(Shuffle(Interleave(source), 16 * MB)).values[0] == {"text": "abc"}

    (folder / "commas.csv.zst").write_bytes(repeating(b"text\n", b"," * MB, 30) + zstandard.compress(b"\na\n"))
    with at_most(150):
        assert read_skipping(folder / "commas.csv.zst") == ([{"text": "a"}], {"skipped/broken_csv": 1})


def repeating(start, part, times):
    return zstandard.compress(start) + zstandard.compress(part) * times


def damage(data, chance):
    data, at = bytearray(data), chance.randrange(len(data))
    kind = chance.random()
    if kind < 0.7:
        data[at] = chance.choice([0, 0x7F, 0xFF, *b'r",\n[{\x8e\x96', chance.randrange(256)])
    elif kind < 0.8:
        data[at : at + 4] = chance.randbytes(4)
    else:
        data[at : at + chance.choice([1, 9, len(data)])] = chance.randbytes(chance.randrange(3))
    return data


def damaged_inputs(folder, rounds):
    records = [{"text": f'a "{n}",\né', "ids": [n, 7], "more": {"a": [{"b": "c"}]}} for n in range(4)]
    pickled = [{"a": np.arange(3), "b": [np.float32(1), [1, 2]]}] * 3
    arrays = {"ids": "ndarray", "more": "json"}
    np.save(folder / "a.npy", np.arange(12).reshape(3, 4))
    np.save(folder / "b.npy", np.arange(12))
    files = [
        write_bytes(folder / "a.jsonl", "\n".join(map(json.dumps, records)).encode()),
        write_bytes(folder / "a.json", json.dumps(records, indent=1).encode()),
        write_bytes(folder / "b.json", json.dumps(dict(enumerate(records))).encode()),
        write_bytes(folder / "a.csv", b'a,b\n1,"x\n""y"\n2,z\n'),
        *(write_bytes(folder / f"a.txt.{name}", b"one\n\ntwo\n" * 9) for name in ("gz", "zst", "bz2")),
        *folder.glob("*.npy"),
        write_bytes(folder / "llm_c.npy", struct.pack("<3i1012x4H", 20240520, 1, 4, 1, 2, 7, 3)),
        write_arrow(folder / "a.arrow", records, 2),
        write_parquet(folder / "a.parquet", records, 2),
        write_mds(folder / "pickled", pickled) / "shard.00000.mds",
        *sorted(write_mds(folder / "arrays", records, arrays).iterdir()),
        write_megatron(folder / "g", [[1, 2, 3], [4]], sequence_length=2).with_suffix(".idx"),
    ]
    for path in files:
        data, outcomes = path.read_bytes(), Counter()
        assert read_skipping(path)[0]
        for seed in range(rounds):
            path.write_bytes(damage(data, random.Random(seed)))
            try:
                with at_most(1024):
                    reading = Reading(eos_id=7, fields=("ids", "text") if seed % 2 else None)
                    outcomes["skipped" if read_skipping(path, reading)[1] else "read"] += 1
            except DataError as error:
                assert error.file
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"{path.name}, seed {seed}")
                raise
        assert outcomes["refused"] + outcomes["skipped"], path
        path.write_bytes(data)


if __name__ == "__main__":
    tiny_values(Path(sys.argv[1]))
    large_inputs(Path(sys.argv[1]))
    growing_inputs(Path(sys.argv[1]))
    damaged_inputs(Path(sys.argv[1]), rounds=int(sys.argv[2]))
