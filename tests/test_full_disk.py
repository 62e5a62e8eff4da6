"""A write that fails names its path and cause, and leaves no part of a file."""

import os
import resource
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import unique_documents, write_jsonl
from reading import read
from writers import write_mds

from tokenloom.nodes.io.storage.writing import write_text
from tokenloom.nodes.steps.chat.logps_file import LogpsFile
from tokenloom.schemas import ReadError
from tokenloom.tools.inspect import inspect
from tokenloom.tools.prepare import prepare

FULL = r"cannot be written \(File too large\)\. .*[Ff]ree some space"
SIZES = {"pretrain": {}, "context": {"seq_len": 8, "num_context": 2, "context_size": 4}}


@contextmanager
def room_for(size):
    """The system itself fails a write past that size, as on a full disk."""
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # An import would leave half a .pyc.
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = before


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("graph", SIZES)
def test_prepare_keeps_its_whole_parts_and_goes_on(tmp_path, graph):
    def run(out):
        return prepare(graph, tmp_path / "raw", out=tmp_path / out, workers=0, **SIZES[graph])

    for name, length in ("a", 20), ("b", 9000):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"input_ids": [5] * length}] * 2)
    for room, parts in (100, set()), (10_000, {"part-000000"}):
        with pytest.raises(OSError, match=f"{tmp_path}/\\.?out\\S* {FULL}"), room_for(room):
            run("out")
        assert not (tmp_path / "out").exists()
        left = [
            path
            for path in (tmp_path / ".out.partial").rglob("*")
            if path.name.startswith("part") or path.suffix == ".draft"
        ]
        assert {path.stem for path in left} == parts
    assert run("out") == run("unbroken")
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")


def test_prepare_does_not_take_a_functions_error_for_its_own(tmp_path):
    def transform(record):
        if record["input_ids"] == [6]:
            os.read(-1, 1)
        return record

    for number in 5, 6:
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [{"input_ids": [number]}] * 2000)
    with pytest.raises(OSError, match=r"^\[Errno 9\]"):
        prepare("pretrain", tmp_path / "raw", out=tmp_path / "out", workers=0, transform=transform)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: inspect("pretrain", [{"input_ids": [5, 6]}], seq_len=2, html=path, sample=1),
        LogpsFile.of({bytes(16): -1.0}, "", np.ones(1, np.bool_)).write,
    ],
    ids=["page", "logps"],
)
def test_the_old_file_stays(tmp_path, write):
    (tmp_path / "old").write_text("whole")
    with pytest.raises(OSError, match=f"{tmp_path}/old {FULL}"), room_for(500):
        write(tmp_path / "old")
    assert files(tmp_path) == {"old": b"whole"}
    with pytest.raises(OSError, match=r"absent/new cannot be written \(No such file or directory\)\. Check the path"):
        write(tmp_path / "absent/new")


def test_a_link_a_mode_and_a_pipe_outlast_a_write(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "é")
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == ("é".encode(), 0o600)
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb"):
            write_text(f"/dev/fd/{writing}", "page")
        assert pipe.read() == b"page"


def test_the_cache_keeps_no_draft(tmp_path):
    data = write_mds(tmp_path / "mds", unique_documents(200), compression="zstd")
    with pytest.raises(ReadError, match=f"cache in {tmp_path}/cache/shards {FULL}"), room_for(500):
        read(data, cache_dir=tmp_path / "cache")
    assert not any(files(tmp_path / "cache").values())
