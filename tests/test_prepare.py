import json
import subprocess
import sys
import time

import command_line
import pytest
from helpers import ROOT, VECTORS, sentences, take, tokenizer, write_jsonl

from tokenloom import graphs
from tokenloom.schemas import OptionError, RecordError
from tokenloom.schemas.errors import DataError, IdleOptionError
from tokenloom.tools.prepare import prepare

TOKENIZER = str(VECTORS / "tokenizer")
UNSHUFFLED = {"tokenizer": TOKENIZER, "batch_size": 4, "shuffle": False, "repeat": False}


@pytest.fixture
def raw(tmp_path):
    for number, name in enumerate(["s1.jsonl.zst", "s2.jsonl", "s10.jsonl.gz"]):
        write_jsonl(tmp_path / "raw" / name, [{"text": text} for text in sentences(150, number)])
    return tmp_path / "raw"


def tensors(loader):
    return [{name: value for name, value in batch.items() if name != "info"} for batch in take(loader)]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*words):
    return [sys.executable, "-m", "tokenloom.tools", "prepare", *map(str, words), "--tokenizer", TOKENIZER]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_prepared_tokens_give_the_batches_of_the_raw_text(raw, tmp_path, packing):
    counts = prepare("pretrain", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0, part_bytes=3000)
    expected = graphs.pretrain(raw, seq_len=64, packing=packing, **UNSHUFFLED)
    assert tensors(graphs.pretrain(tmp_path / "out", seq_len=64, packing=packing, **UNSHUFFLED)) == tensors(expected)
    assert counts == {"records": 450, "tokens": expected.stats()["sources"]["data"]["tokens"]}


def test_windows_are_those_of_the_raw_text_and_a_mix_gets_a_folder_for_each_source(raw, tmp_path):
    sizes = {"seq_len": 8, "num_context": 2, "context_size": 4}
    mix = {"a": raw / "s1.jsonl.zst", "b": {"data": raw / "s2.jsonl", "windows": "concat"}}
    words = ["--seq-len=8", "--num-context=2", "--context-size=4", "--workers=2", "--tokenizer", TOKENIZER]
    done = command_line.run("prepare", "context", raw, "--out", tmp_path / "all", *words)
    assert done.code == 0, done.err
    prepare("context", mix, out=tmp_path / "mix", tokenizer=TOKENIZER, workers=0, **sizes)
    for prepared, data in [("all", raw), ("mix", mix)]:
        found, expected = (graphs.context(data, **sizes, **UNSHUFFLED) for data in (tmp_path / prepared, data))
        assert tensors(found) == tensors(expected)


def test_it_goes_on_after_a_kill_under_torchrun_and_nothing_partial_is_data(raw, tmp_path):
    out, work = tmp_path / "outputs" / "out", tmp_path / "outputs" / ".out.partial"
    words = ["pretrain", raw, "--out", out, "--part-bytes", 20, "--workers", 0]
    with subprocess.Popen(command(*words)) as process:
        while process.poll() is None and not list(work.glob(".parts/3.json")):
            time.sleep(0.002)
        process.kill()
    assert not out.exists()
    for data in (out, out.parent, out.parent / "*" / "*.bin"):
        with pytest.raises(OptionError):
            graphs.pretrain(data, seq_len=8, batch_size=1)
    with pytest.raises(OptionError, match="holds something else"):
        prepare("pretrain", raw, out=out, tokenizer=TOKENIZER, part_bytes=20, add_eos=False)
    written = (work / "part-000000.bin").stat().st_mtime_ns

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    done = subprocess.run([*torchrun, *local, *command(*words, "--json")], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b'"whole": true' in done.stdout
    assert (out / "part-000000.bin").stat().st_mtime_ns == written
    prepare("pretrain", raw, out=tmp_path / "unbroken", tokenizer=TOKENIZER, part_bytes=20, workers=0)
    assert files(out) == files(tmp_path / "unbroken")


def test_a_bad_record_stops_it_or_is_counted(raw, tmp_path):
    write_jsonl(raw / "s3.jsonl", [{"text": None}])
    with pytest.raises(RecordError, match=r"s3\.jsonl, line 1"):
        prepare("pretrain", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0)
    counts = prepare("pretrain", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0, on_error="skip")
    assert (counts["records"], counts["skipped/null_field"]) == (450, 1)


def test_an_old_output_is_never_passed_off_as_new(raw, tmp_path):
    def run(**options):
        return prepare("pretrain", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0, **options)

    def short(record):
        return len(record["text"]) < 50

    with pytest.raises(RecordError, match="no field"):
        run(text_field="body")
    with pytest.raises(DataError, match="dropped/filter: 450"):
        run(filter=lambda record: False)
    assert run() == run()
    with pytest.raises(OptionError, match="what differs: functions"):
        run(filter=short)
    (raw / "s2.jsonl").write_bytes((raw / "s2.jsonl").read_bytes().replace(b"stone", b"stoke"))
    with pytest.raises(OptionError, match="what differs: file_times"):
        run()


def test_it_leaves_other_folders_and_graphs_alone(raw):
    with pytest.raises(OptionError, match="holds something else"):
        prepare("pretrain", raw, out=raw, tokenizer=TOKENIZER)
    with pytest.raises(OptionError, match="not a URL"):
        prepare("pretrain", raw, out="memory://out", tokenizer=TOKENIZER)
    with pytest.raises(OptionError, match="prepare serves pretrain and context"):
        prepare("sft", raw, out=raw / "out", tokenizer=TOKENIZER)


def test_token_files_of_version_1_open():
    folder = ROOT / "tests" / "formats" / "tokens-v1"
    texts = [json.loads(line)["text"] for line in (VECTORS / "data" / "sliced_text.jsonl").read_bytes().splitlines()]
    (batch,) = take(graphs.pretrain(folder, seq_len=1000, **UNSHUFFLED))
    assert tokenizer().decode(batch["input_ids"][0]).replace("<pad>", "") == "".join(f"<s>{t}</s>" for t in texts)


SIZES = {"seq_len": 8, "num_context": 2, "context_size": 4}


def with_folders(root, *folders):
    for number, folder in enumerate(folders):
        write_jsonl(root / folder / "a.jsonl", [{"text": text} for text in sentences(8, number)])
    return root


def folders_in(out):
    return sorted({path.parent.relative_to(out).as_posix() for path in out.rglob("*.arrow")})


def test_domains_name_the_same_windows_after_prepare(tmp_path):
    raw, out = with_folders(tmp_path / "raw", "book", "wiki/2024", "wiki/2025"), tmp_path / "out"
    prepare("context", raw, out=out, tokenizer=TOKENIZER, workers=0, **SIZES)
    for domains in (None, ["wiki", "book"], ["wiki/2025"]):
        found, expected = (graphs.context(data, domains=domains, **SIZES, **UNSHUFFLED) for data in (out, raw))
        assert tensors(found) == tensors(expected)
    with pytest.raises(OptionError, match="prepared with another tokenizer"):
        graphs.context(out / "wiki", batch_size=1, tokenizer=tokenizer("openai-community/gpt2"), **SIZES)


@pytest.mark.parametrize(
    ("data", "options", "folders"),
    [
        ("a", {"domains": ["book"]}, ["book"]),
        ("a", {"domains": ["book", "dev"]}, ["book", "dev"]),
        ("a/book", {}, ["."]),
        ("a/book/a.jsonl", {}, ["."]),
        ("a/*/*.jsonl", {"dataset_split": "all"}, [".", "book"]),
        ("a,b", {"domains": "book;_wiki"}, ["a/book", "b/wiki"]),
        ("c", {"dataset_split": "test"}, ["book"]),
        ({"one": "a", "two": "c"}, {"domains": "book"}, ["one/book", "two/book"]),
    ],
)
def test_the_folders_of_windows(tmp_path, monkeypatch, data, options, folders):
    monkeypatch.chdir(with_folders(tmp_path, "a/book", "a/dev", "b/_wiki", "c/book/train", "c/book/test"))
    prepare("context", data, out="out", tokenizer=TOKENIZER, workers=0, **SIZES, **options)
    assert folders_in(tmp_path / "out") == folders


@pytest.mark.parametrize(
    ("preset", "own"),
    [("cepe_distill", {}), ("cepe_distill", {"distill": "later"}), ("replug_retrieved", {"retrieval": "later"})],
)
def test_windows_are_prepared_before_their_side_data(raw, tmp_path, preset, own):
    options = {"tokenizer": TOKENIZER, "workers": 0, **SIZES}
    expected = prepare("context", raw, out=tmp_path / "plain", **options)
    assert prepare(preset, raw, out=tmp_path / "one", **options, **own) == expected
    assert prepare(preset, {"a": {"data": raw, **own}}, out=tmp_path / "mix", **options) == expected


def test_windows_need_no_previous_text_for_contexts_that_take_none(raw, tmp_path):
    options = {**SIZES, **UNSHUFFLED, "prev_len": 0, "stride": 12}
    prepare("cepe_warmup", raw, out=tmp_path / "out", workers=0, **options)
    found, expected = (graphs.preset("cepe_warmup", data, **options) for data in (tmp_path / "out", raw))
    assert tensors(found) == tensors(expected)


def test_a_loss_is_told_once_for_all_parts(raw, tmp_path, caplog):
    prepare("pretrain", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0, min_length=30)
    assert caplog.text.count("counted as dropped/too_short") == 1


@pytest.mark.parametrize("other", [{"stride": 16}, {"prev_len": 16}, {"windows": "concat"}])
def test_prepared_windows_refuse_another_cut(raw, tmp_path, other):
    sizes = {"seq_len": 8, "num_context": 2, "context_size": 4, "batch_size": 1}
    prepare("context", raw, out=tmp_path / "out", tokenizer=TOKENIZER, workers=0, min_length=3, **sizes)
    with pytest.raises(IdleOptionError, match=f"{next(iter(other))}=.* has no effect: .* was prepared with"):
        graphs.context(tmp_path / "out", **sizes, **other)
    graphs.context(tmp_path / "out", **sizes, stride=8, prev_len=8, min_length=3)
