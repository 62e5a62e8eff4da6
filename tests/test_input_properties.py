"""Seeded properties of the input layer."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import plain
from reading import source_of
from writers import write_bytes, write_parquet

from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.read import read as read_module
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.records import records_of
from tokenloom.nodes.io.sources.shares import LaneId
from tokenloom.schemas.reading import Reading

EOS = 256  # Its bytes also occur across the border of two other ids.


def random_file(folder, chance):
    """A file in a format that can be cut, how to read it, and its records."""
    documents = [[n + 257, *chance.choices([0, 1, 255], k=chance.choice([0, 3, 400])), EOS] for n in range(25)]
    ids, reading = np.concatenate(documents).astype(chance.choice(["uint16", "uint32"])), Reading(eos_id=EOS)
    records = [{"input_ids": document} for document in documents]
    path = folder / f"a.{chance.choice(['jsonl', 'json', 'jsonl.gz', 'txt', 'parquet', 'bin', 'npy'])}"
    if path.suffix == ".parquet":
        write_parquet(path, records, chance.randint(1, 9))
    elif path.suffix in (".bin", ".npy"):
        np.save(path, ids) if path.suffix == ".npy" else ids.tofile(path)
        if chance.random() < 0.5:
            reading = Reading(span=chance.randint(30, 300))
            records = [{"input_ids": ids[at : at + reading.span].tolist()} for at in range(0, len(ids), reading.span)]
    else:
        lines = list(map(json.dumps, records))
        text = chance.choice(["", "\ufeff"]) + "".join(line + chance.choice(["\n", "\r\n", "\n\n"]) for line in lines)
        write_bytes(path, (text.rstrip() if chance.random() < 0.5 else text).encode())
        records = [{"text": line} for line in lines] if path.suffix == ".txt" else records
    return path, {"reading": reading, "token_dtype": ids.dtype.name}, records


@pytest.mark.parametrize("seed", range(60))
def test_ranges_give_each_record_once_in_blocks_that_ignore_read_sizes(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    path, options, records = random_file(tmp_path, chance)
    source = source_of(path, block_bytes=chance.randint(1, 2000), **options)
    format = FORMATS[source.files[0].format]
    splits = format.cut(source.files[0], chance.choice([17, 64, 333, 1024, 10**6]), source.reading)
    runs = []
    for chunk_bytes in chance.randint(7, 300), 10**6:
        monkeypatch.setattr(read_module, "_LOCAL_CHUNK", chunk_bytes)
        runs.append([plain(block) for split in splits for block in format.stream(split, source.reading)])
    assert runs[0] == runs[1]
    values = [value for block in runs[0] for value in block["values"]]
    assert [json.loads(value) if isinstance(value, bytes) else value for value in values] == records
    positions = [position for block in runs[0] for _, position in block["origins"]]
    assert positions == sorted(set(positions))


@pytest.mark.parametrize("seed", range(60))
def test_lanes_give_each_record_once(tmp_path, seed):
    chance = random.Random(seed)
    path, options, records = random_file(tmp_path, chance)
    source, lanes = source_of(path, shuffle=True, shuffle_window=5000, seed=seed, **options), chance.randint(1, 9)
    chains = [records_of(source, Interleave(source, 1, LaneId(lane, lanes))) for lane in range(lanes)]
    found = [plain(value) for chain in chains for block in chain for value in block.values]
    assert sorted(map(json.dumps, found)) == sorted(map(json.dumps, records))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is set from /proc")
def test_large_and_damaged_input_under_a_cap_on_memory(tmp_path):
    script = Path(__file__).with_name("under_memory_cap.py")
    run = subprocess.run([sys.executable, script, tmp_path, "150"], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
