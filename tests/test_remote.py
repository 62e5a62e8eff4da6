"""HTTP and S3, against servers on loopback, and the cache of shards."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import fsspec
import numpy as np
import pytest
from helpers import change_geometry, take, unique_documents, write_jsonl
from reading import read, source_of
from servers import serving, stay_on_loopback
from writers import write_bytes, write_mds, write_megatron, write_parquet, write_saved_dataset

from tokenloom import graphs
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.storage import retry
from tokenloom.nodes.io.storage.cache import Copy, cached
from tokenloom.nodes.io.storage.ranges import read_named
from tokenloom.schemas.errors import FileError, OptionError, ReadError
from tokenloom.schemas.options.common import ReadOptions

RECORDS = unique_documents(200)
FOLDERS = ["lines", "parquet", "saved", "mds", "megatron", "flat"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    change_geometry(monkeypatch, megatron_shard_bytes=1000)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    root = tmp_path / "data"
    write_jsonl(root / "lines/é [1].jsonl", RECORDS[:100])
    write_jsonl(root / "lines/more/b.jsonl.zst", RECORDS[100:])
    write_jsonl(root / "lines/empty.jsonl", [])
    write_parquet(root / "parquet/a.parquet", RECORDS, 100)
    write_saved_dataset(root / "saved", RECORDS, 100)
    write_mds(root / "mds", RECORDS, shard_rows=50)
    write_megatron(root / "megatron/a", [record["input_ids"] for record in RECORDS])
    write_bytes(root / "flat/a.bin", np.arange(1500, dtype="<u2").tobytes())
    return root


@pytest.fixture
def server(root):
    with serving(root) as server:
        yield server


def batches(data, **options):
    dtype = "uint16" if str(data).endswith("/flat") else None
    options = {"repeat": False, "shuffle_window": 60_000, "token_dtype": dtype, "retry_seconds": 10, **options}
    return [batch["input_ids"] for batch in take(graphs.pretrain(data, seq_len=32, batch_size=4, **options))]


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_failing_server_gives_the_local_batches(server, root, folder):
    server.faults = cycle([429, "cut", None, 503, None, "stall", "cut", None, None, 500, None])
    assert batches(f"{server.url}/{folder}", read_timeout=0.2) == batches(root / folder)


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_range(server, root, lengths):
    server.ranges, server.lengths = False, lengths
    for folder in "lines", "parquet", "megatron":
        assert batches(f"{server.url}/{folder}/*") == batches(root / folder)


def test_a_cut_reply_is_taken_up_at_its_offset(server):
    source = source_of(f"{server.url}/lines/more/b.jsonl.zst", read_timeout=1)
    size = source.size
    server.faults, server.requests = iter(["stall"]), []
    assert len(next(Interleave(source)).values) == 100
    assert [span for _, span in server.requests] == [f"bytes=0-{size - 1}", f"bytes={size // 2}-{size - 1}"]


def test_what_cannot_be_read_is_raised_and_never_skipped(server):
    url = f"{server.url}/parquet/a.parquet?signature=secret"
    assert read(url) == RECORDS
    assert all(path.endswith("?signature=secret") for path, _ in server.requests)
    for faults, message in [(cycle([503]), "retry_seconds=0.1 .*503"), (cycle([403]), "access is refused")]:
        with graphs.pretrain(url, seq_len=8, batch_size=1, retry_seconds=0.1, on_error="skip") as loader:
            server.faults = faults
            with pytest.raises(ReadError, match=rf"a\.parquet: .*{message}") as raised:
                next(iter(loader))
        assert "secret" not in str(raised.value)
        server.faults = iter(())
    with pytest.raises(OptionError, match="No file matches"):
        read(f"{server.url}/absent.jsonl")


def test_a_file_that_a_record_names(server, root):
    fs, options, url = fsspec.filesystem("http"), ReadOptions(), f"{server.url}/flat/a.bin"
    server.faults = iter([503, None, "cut"])
    assert read_named(fs, url, slice(None), 3000, options) == (root / "flat/a.bin").read_bytes()
    with pytest.raises(FileError, match="larger than 2,999 bytes"):
        read_named(fs, url, slice(None), 2999, options)
    with pytest.raises(FileNotFoundError):
        read_named(fs, f"{url}x", slice(None), 3000, options)


def test_a_served_file_that_changes(server, root):
    source = source_of(f"{server.url}/parquet")
    os.utime(root / "parquet/a.parquet", (1, 1))
    with pytest.raises(ReadError, match="changed during the run"):
        next(Interleave(source))


@pytest.mark.parametrize("fault", ["stall", 503])
def test_close_does_not_wait_for_the_server(server, monkeypatch, fault):
    monkeypatch.setattr(retry, "FIRST_WAIT", 60)
    for number in range(2):
        write_jsonl(server.root / f"two/{number}.jsonl", RECORDS)
    loader = graphs.pretrain(f"{server.url}/two", seq_len=8, batch_size=1, shuffle=False, prefetch=1000, workers=0)
    server.faults, server.requests = iter([None, fault]), []
    next(iter(loader))
    while len(server.requests) < 2:
        time.sleep(0.01)
    closing = threading.Thread(target=loader.close, daemon=True)
    closing.start()
    closing.join(20)
    assert not closing.is_alive()


def test_only_the_shards_of_the_wanted_rows_are_fetched_and_once(server):
    for _ in range(2):
        source = source_of(f"{server.url}/mds")
        assert source.index.fetch([(source.files[2], 1), (source.files[2], 0)]) == [RECORDS[101], RECORDS[100]]
    assert [path for path, span in server.requests if ".mds" in path and span != "bytes=0-0"] == [
        "/mds/shard.00002.mds"
    ]


def test_the_cache_is_bounded_and_shared(root, tmp_path):
    write_mds(root / "packed", RECORDS, compression="zstd", shard_rows=20)
    with ThreadPoolExecutor(3) as ranks:
        runs = ranks.map(lambda _: read(root / "packed", cache_dir=tmp_path / "small", cache_bytes=4000), range(3))
        assert list(runs) == [RECORDS] * 3
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "small/shards").iterdir()) <= 4000
    with pytest.raises(OptionError, match="cache_bytes=100"):
        read(root / "packed", cache_bytes=100)


def test_one_rank_writes_a_copy_while_the_others_wait(root):
    writes = []

    def write(stream):
        writes.append(stream.write(b"abc"))
        time.sleep(0.1)

    copy = Copy(source_of(root / "parquet").files[0], "test", 10, write)
    with ThreadPoolExecutor(3) as ranks:
        (path,) = set(ranks.map(lambda _: cached(copy, ReadOptions(), str), range(3)))
    assert (writes, os.path.getsize(path)) == ([3], 3)


def test_a_blocking_backend_that_fails_cuts_and_stalls(root, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{root}/a.jsonl", (root / "lines/é [1].jsonl").read_bytes())
    faults, real, over = iter(["fail", "cut", "stall"]), memory.cat_file, threading.Event()

    def cat_file(path, start, end):
        fault = next(faults, None)
        if fault == "fail":
            raise ConnectionResetError
        over.wait(60 if fault == "stall" else 0)
        return real(path, start, end - 100 * (fault == "cut"))

    monkeypatch.setattr(memory, "cat_file", cat_file)
    assert read(f"memory://{root}", read_timeout=0.2) == RECORDS[:100]
    over.set()


def test_s3(root, monkeypatch):
    from moto.server import ThreadedMotoServer

    stay_on_loopback(monkeypatch)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        access = {"endpoint_url": f"http://127.0.0.1:{moto.get_host_and_port()[1]}", "key": "dummy", "secret": "dummy"}
        s3 = fsspec.filesystem("s3", **access)
        s3.mkdir("bucket")
        for path in filter(os.path.isfile, root.rglob("*")):
            s3.pipe_file(f"bucket/{path.relative_to(root)}", path.read_bytes())
        for folder in [*FOLDERS, "lines/**/*.jsonl*"]:
            assert batches(f"s3://bucket/{folder}", storage_options=access) == batches(root / folder)
        source = source_of("s3://bucket/flat/a.bin", storage_options=access, token_dtype="uint16")
        fsspec.filesystem("s3", skip_instance_cache=True, **access).pipe_file("bucket/flat/a.bin", bytes(3000))
        with pytest.raises(ReadError, match=r"s3://bucket/flat/a\.bin: the file changed during the run"):
            next(Interleave(source))
        with pytest.raises(OptionError, match="No file matches"):
            read("s3://bucket/lines/*.csv", storage_options=access)
    finally:
        moto.stop()
