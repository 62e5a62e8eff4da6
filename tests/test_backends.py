"""The real clients of the Hub, S3 and Google Cloud Storage, against servers on loopback that count."""

import json
import random
import re
import time
from email.utils import formatdate
from itertools import cycle, repeat
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import servers
from helpers import change_geometry, tokenizer, unique_documents, write_jsonl
from reading import read, source_of
from servers import COMMIT, S3, Files, Gcs, Hub, serving, stay_on_loopback
from writers import write_bytes, write_mds, write_parquet, write_saved_dataset

from tokenloom import graphs
from tokenloom.nodes.io.read import read as read_node
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage import retry
from tokenloom.schemas.errors import FileError, OptionError, ReadError, StateError
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.reading import Reading
from tokenloom.tools.prepare import prepare

RECORDS = unique_documents(20)
TEXT = Reading(fields=("text",))
HANDLERS = {"http": Files, "hf": Hub, "s3": S3, "gs": Gcs}
BUCKETS_AND_HUB = ["hf", "s3", "gs"]


def only(*backends):
    return pytest.mark.parametrize("remote", backends, indirect=True)


@pytest.fixture(params=HANDLERS)
def remote(request, tmp_path, monkeypatch):
    """Every client gets its endpoint and its lack of credentials spelt out, so that none asks another host."""
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    stay_on_loopback(monkeypatch)
    with serving(tmp_path / "data", HANDLERS[request.param]) as server:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        no_retries = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        server.base, access = {
            "http": (server.url, {}),
            "hf": ("hf://datasets/org/name", {"endpoint": server.url, "token": False}),
            "s3": ("s3://bucket", {"endpoint_url": server.url, "key": "dummy", "secret": "dummy", **no_retries}),
            "gs": ("gs://bucket", {"endpoint_url": server.url, "token": "anon", "project": "dummy"}),
        }[request.param]
        server.options = {"storage_options": access, "retry_seconds": 20}
        write_jsonl(server.root / "small/a.jsonl", RECORDS)
        yield server


@pytest.fixture(scope="module")
def texts():
    chance = random.Random(0)
    return [{"text": chance.randbytes(1000).hex(), "unread": chance.randbytes(300).hex()} for _ in range(1200)]


def test_little_more_is_downloaded_than_is_needed(remote, texts, monkeypatch):
    monkeypatch.setattr(read_node, "REMOTE_CHUNK", 300_000)
    root = remote.root
    files = [
        write_jsonl(root / "a.jsonl", texts),
        write_jsonl(root / "b.jsonl.zst", texts),
        write_jsonl(root / "c.json", texts[:100]),
        write_bytes(root / "d.csv", "\n".join(["text", *(one["text"] for one in texts)]).encode()),
        write_parquet(root / "e.parquet", texts, 200),
        write_mds(root / "f", texts, shard_rows=400),
    ]
    for path, window in [*zip(files, repeat(256 << 20)), (files[0], 16 << 20), (files[4], 16 << 20)]:
        options, remote.sent = {"shuffle": True, "shuffle_window": window}, []
        found = read(f"{remote.base}/{path.name}", TEXT, **options, **remote.options)
        assert sorted(one["text"] for one in found) == sorted(one["text"] for one in read(path, TEXT))
        needed = source_of(path).size * (10 / 13 if path.suffix == ".parquet" else 1)
        assert 0.9 * needed < sum(remote.sent) < 1.1 * needed, path.name


@only(*BUCKETS_AND_HUB)
def test_requests_grow_with_pages_and_not_with_names(remote):
    for number in range(300):
        write_jsonl(remote.root / f"many/{number:03}.jsonl", RECORDS[:1])
    names = [f"{remote.base}/many/{number:03}.jsonl" for number in range(300)]
    for data in f"{remote.base}/many/{{000..299}}.jsonl", names, f"{remote.base}/many":
        remote.requests = []
        assert len(source_of(data, **remote.options).files) == 300
        assert len(remote.requests) <= 6
    with pytest.raises(OptionError, match=r"No file matches .*300\.jsonl"):
        source_of(f"{remote.base}/many/{{000..300}}.jsonl", **remote.options)


def test_a_second_loader_sees_new_files(remote):
    for count in 1, 2:
        write_jsonl(remote.root / f"set/deep/er/{count}.jsonl", RECORDS)
        for data in "set", "set/*/*/*.jsonl":
            assert len(source_of(f"{remote.base}/{data}", **remote.options).files) == count


@only("http", "hf", "s3")
def test_every_request_is_retried(remote):
    for step in range(5):
        remote.faults = iter([*[None] * step, 429 if step % 2 else 503])
        assert read(f"{remote.base}/small", **remote.options) == RECORDS


@only("http", "hf", "s3")
def test_a_wait_that_is_asked_for_has_a_limit_of_its_own(remote, monkeypatch, caplog):
    monkeypatch.setattr(retry, "pause", (waits := []).append)
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: sum(waits), time=time.time))
    asked = [{"Retry-After": 7}, {"Retry-After": formatdate(time.time() + 100)}, {"RateLimit": '"api";r=0;t=200'}]
    remote.faults = iter([(429, headers) for headers in asked])
    url = f"{remote.base}/small/a.jsonl"
    assert read(url, **remote.options) == RECORDS
    assert waits == [7, pytest.approx(75, abs=25), 200]
    assert "again in 200 s, as the server asks" in caplog.text
    remote.faults = repeat((503, {"Retry-After": 1000}))
    with pytest.raises(ReadError, match=r"a\.jsonl: the server asks to wait 4,000 s in all.*retry_seconds"):
        read(url, **remote.options)
    remote.faults = iter([(503, {"Retry-After": 4000})])
    assert read(url, **remote.options | {"retry_seconds": 4000}) == RECORDS


@only("hf")
def test_a_listing_goes_on_from_the_page_that_was_limited(remote, monkeypatch):
    monkeypatch.setattr(retry, "pause", (waits := []).append)
    monkeypatch.setattr(servers, "PAGE", 1)
    write_jsonl(remote.root / "b.jsonl", RECORDS)
    remote.faults = iter([None, None, (429, {"RateLimit": '"api";r=0;t=300'})])
    assert len(source_of(remote.base, **remote.options).files) == 2
    assert (waits, len(remote.requests)) == ([300], 5)


@only(*BUCKETS_AND_HUB)
def test_only_the_folders_of_the_chosen_config_are_listed(remote, caplog):
    def files(data, config, **options):
        source = Source("data", Options(data, batch_size=1, dataset_config=config, **remote.options), **options)
        return [(file.name, file.size, file.left_out) for file in source.files]

    for folder in (f"{number}/{split}" for number in range(10) for split in ("train", "test")):
        write_jsonl(remote.root / f"set/{folder}/a.jsonl", RECORDS[:1])
    splits = [{"split": split, "path": f"1/{split}/*"} for split in ("train", "test")]
    configs = {
        "splits": {"data_files": splits},
        "folder": {"data_dir": "2"},
        "deep": {"data_files": "3/**/a.*"},
        "wild": {"data_files": ["[54]/tr*/a.jsonl"]},
        "absent": {"data_files": "nowhere/*"},
    }
    card = {"configs": [{"config_name": name, **config} for name, config in configs.items()]}
    (remote.root / "set/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    for config, folders in {"splits": "1", "folder": "2", "deep": "3", "wild": "45"}.items():
        remote.requests = []
        assert files(f"{remote.base}/set", config) == files(remote.root / "set", config)
        assert {*re.findall(r"set/([0-9])", unquote(str(remote.requests)))} == {*folders}
    assert re.search(r"1 file.s. of the split 'test'.* 9 folder.s. outside that config", caplog.text)
    with pytest.raises(OptionError, match=r"names 'nowhere/\*', where there is no file"):
        files(f"{remote.base}/set", "absent")
    # The state of a run that began with all the splits.
    whole = files(f"{remote.base}/set", "splits", whole_folders=True)
    assert (len(whole), whole) == (20, files(remote.root / "set", "splits", whole_folders=True))


@only("hf")
def test_many_folders_on_the_hub_cost_few_requests(remote):
    for number in range(40):
        write_jsonl(remote.root / f"many/{number}/a.jsonl", RECORDS[:1])
    card = {"configs": [{"config_name": "default", "data_files": "many/*/*"}]}
    (remote.root / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    for data in "", "many", "many/[0-9]*/a.jsonl", "many/**/a.jsonl", "many/**":
        remote.requests = []
        assert len(source_of(f"{remote.base}/{data}", **remote.options).files) == 40
        assert len(remote.requests) <= 5


def test_a_server_that_drips_is_retried_and_then_raised(remote):
    source = source_of(f"{remote.base}/small/a.jsonl", **remote.options | {"read_timeout": 1, "retry_seconds": 0.01})
    remote.faults, remote.requests = repeat("drip"), []
    with pytest.raises(ReadError, match=r"retry_seconds=0\.01 .*read_timeout=1"):
        next(read_node.Read(source.files[0], source.options))
    # Downloads alone: gcsfs abandons a request while it describes a file, and that one may arrive at any time.
    assert len([span for _, span in remote.requests if span]) == 2


def refusal(status, message):
    return status, {}, json.dumps({"error": {"code": status, "message": message}}).encode()


@pytest.mark.parametrize(
    ("remote", "fault", "remedy"),
    [
        ("gs", refusal(401, "Anonymous caller"), "Check storage_options"),
        ("gs", refusal(403, "No access"), "Check storage_options"),
        ("gs", refusal(400, "Bucket is a requester pays bucket"), '"requester_pays": True'),
        ("s3", 403, "Check storage_options"),
        ("s3", 400, "Check storage_options"),
        ("hf", (403, {"X-Error-Code": "GatedRepo"}), "hf auth login.*terms"),
    ],
    indirect=["remote"],
)
def test_a_refusal_is_not_retried(remote, monkeypatch, fault, remedy):
    monkeypatch.setattr(retry, "pause", pytest.fail)
    remote.faults = cycle([fault])
    with pytest.raises(ReadError, match=f"access is refused.*{remedy}"):
        read(f"{remote.base}/small/a.jsonl", **remote.options)


@only("hf")
def test_a_repository_that_is_not_there(remote, monkeypatch):
    monkeypatch.setattr(retry, "pause", pytest.fail)
    for path, message in [
        ("datasets/name", "no repository with its namespace.*hf://datasets/org/name"),
        ("datasets/org/nmae", "no dataset 'org/nmae'.*hf auth login"),
        ("org/name", "no model 'org/name'.*hf://datasets/org/name"),
        ("datasets/org/name@nope", "no revision 'nope'"),
        ("datasets/org/name/absent/a.jsonl", "No file matches"),
    ]:
        with pytest.raises(OptionError, match=message):
            read(f"hf://{path}", **remote.options)


@only("hf")
def test_a_repository_is_divided_by_its_card_at_one_commit(remote):
    write_jsonl(remote.root / "é 1/test.jsonl", RECORDS[:2])
    splits = [{"split": "train", "path": "small/*"}, {"split": "test", "path": "é 1/*"}]
    card = json.dumps({"configs": [{"config_name": "default", "data_files": splits}]})
    (remote.root / "README.md").write_text(f"---\n{card}\n---\n")
    assert read(remote.base, **remote.options) == RECORDS
    for revision in "main", "refs/convert/parquet", "refs%2Fconvert%2Fparquet":
        assert read(f"{remote.base}@{revision}/", dataset_split="test", **remote.options) == RECORDS[:2]
    assert source_of(remote.base, **remote.options).files[0].url == f"{remote.base}@{COMMIT}/small/a.jsonl"


@only("hf")
def test_a_state_is_refused_after_a_push_unless_its_commit_is_named(remote):
    def make(url):
        return graphs.pretrain(url, seq_len=8, batch_size=1, **remote.options)

    state, remote.head = make(remote.base).state_dict(), "d1" * 20
    with pytest.raises(StateError, match=f"revision was .*{COMMIT}"):
        make(remote.base).load_state_dict(state)
    make(f"{remote.base}@{COMMIT}").load_state_dict(state)


@only("hf")
def test_arrow_is_downloaded_when_it_is_wanted(remote, texts):
    write_saved_dataset(remote.root / "saved", texts, 1100)
    source = source_of(f"{remote.base}/saved", **remote.options)
    assert source.index.rows == len(texts)
    assert sum(remote.sent) < 5000
    assert source.index.fetch([(source.files[1], 3)]) == [texts[1103]]
    assert sum(remote.sent) < 5000 + source.files[1].size
    write_bytes(remote.root / "cut.arrow", next((remote.root / "saved").glob("*00001-*")).read_bytes()[:-8])
    with pytest.raises(FileError, match="end mark"):
        read(f"{remote.base}/cut.arrow", **remote.options)


@only("http")
@pytest.mark.parametrize(("shuffle", "expected"), [(False, 3), (True, 4)])
def test_the_next_shards_are_fetched_ahead_but_not_while_skipping(remote, monkeypatch, shuffle, expected):
    def shards():
        return {path for path, span in remote.requests if ".mds" in path and span != "bytes=0-0"}

    write_mds(remote.root / "mds", [{"token_ids": [1, 2]}] * 120, shard_rows=10)
    with graphs.mlm(f"{remote.base}/mds", tokenizer=tokenizer(), seq_len=2, batch_size=8) as loader:
        remote.requests = []
        loader.skip(5)
        assert not shards()
    change_geometry(monkeypatch, indices_at_once=1)
    source = source_of(f"{remote.base}/mds", shuffle=shuffle, shuffle_window=1, cache_dir=remote.root / "other")
    source.index.fetch(next(Indices(source)).origins)
    for _ in range(2000):
        time.sleep(0.01 * (len(shards()) < expected))
    source.pieces.close()
    assert len(shards()) == expected


def test_a_prepared_folder_is_checked_wherever_it_is_and_opens_without_its_manifest(remote):
    prepare("pretrain", {"a": [{"input_ids": [5, 6]}] * 4}, out=remote.root / "out", holdout=1, workers=0)
    options = {"seq_len": 2, "batch_size": 1, "repeat": False, "holdout": 2, **remote.options}
    with pytest.raises(OptionError, match="holds only the subset"):
        graphs.pretrain(f"{remote.base}/out/a", **options)
    (remote.root / "out" / ".tokenloom.json").unlink()
    assert len(list(graphs.pretrain(f"{remote.base}/out/a", **options))) == 1
