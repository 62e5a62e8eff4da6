"""Epochs and errors."""

import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import check_resume, plain, take, tokenizer, unique_documents, write_jsonl

from tokenloom import graphs
from tokenloom.schemas import FileError, OptionError, RecordError


@pytest.fixture
def make(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", unique_documents(40))
    return lambda **options: graphs.pretrain(path, **{"seq_len": 16, "batch_size": 4, "repeat": False, **options})


def contents(batches):
    return [batch["input_ids"] for batch in batches]


def test_each_iter_is_an_epoch_and_a_break_starts_the_next(make):
    unbroken, broken, direct = make(), make(), make()
    epochs = [contents(take(unbroken)) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    iter(broken)
    assert contents(take(broken, 2)) == epochs[0][:2]
    iter(broken)
    assert broken.epoch == 0
    assert contents(take(broken)) == epochs[1]
    direct.set_epoch(2)
    assert contents(take(direct)) == epochs[2]
    direct.set_epoch(0)
    assert [direct.epoch for _ in direct] == [0] * len(epochs[0])
    assert direct.epoch == 1


def test_an_endless_loader_goes_on_after_a_break(make):
    loader = make(repeat=True)
    assert take(loader, 3) + take(loader, 3) == take(make(repeat=True), 6)


def test_a_loaded_position_outlasts_idle_iters_and_earlier_epochs(make):
    first = make()
    take(first)
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), [plain(batch) for batch in batches]
    second = make()
    second.load_state_dict(state)
    iter(second), second.set_epoch(0), second.set_epoch(1), iter(second)
    assert take(second) == rest
    second.load_state_dict(state)
    second.set_epoch(2)
    assert contents(take(second)) == contents(take(first))


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_epoch_size(make, repeat, drop_last):
    def sized():
        return make(epoch_size=10, repeat=repeat, drop_last=drop_last)

    assert [len(rows) for rows in contents(take(sized()))] == [4, 4, 2][: 3 - drop_last]
    assert sized().count() == 3 - drop_last
    batches = check_resume(sized, 8)
    if repeat:
        rows = [row for rows in contents(batches) for row in rows]
        assert rows == [rows[0] for rows in contents(take(make(repeat=True, lanes=1, batch_size=1), len(rows)))]
        assert len(sized()) == 3 - drop_last


def test_count_reads_everything_and_leaves_the_position(make):
    loader = make(batch_size=3)
    with pytest.raises(TypeError, match="count\\(\\)"):
        len(loader)
    assert loader.count() == len(take(loader)) == make(batch_size=3, repeat=True).count()


def test_drop_last_counts_its_rows_and_a_resume_never_starts_empty(make):
    rows = sum(map(len, contents(take(make()))))
    loader = make(batch_size=5, drop_last=True)
    assert len(take(loader)) == rows // 5
    assert loader.stats()["counts"] == {"dropped/last_step_rows": rows % 5}
    small, large = make(batch_size=1), make(batch_size=5, drop_last=True)
    take(small, rows - 2)
    large.load_state_dict(small.state_dict())
    assert contents(take(large)) == contents(take(loader))


@pytest.mark.parametrize("repeat", [False, True])
def test_skip(make, repeat):
    expected = check_resume(lambda: make(repeat=repeat), 9)
    for steps in (0, 2, 6):
        loader = make(repeat=repeat)
        take(loader, 1)
        loader.skip(steps)
        assert take(loader, 1) == expected[1 + steps : 2 + steps]


@pytest.mark.parametrize("threads", [0, 2])
def test_an_error_reaches_the_caller_as_itself_and_stays(make, threads):
    class OwnError(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def transform(record):
        if 1 in record["input_ids"]:
            raise OwnError("no", 2)
        return record

    loader = make(transform=transform, workers=threads, prefetch=threads, on_error="skip")
    batches = iter(loader)
    for attempt in (batches, batches, iter(loader)):
        with pytest.raises(OwnError, match=r"a\.jsonl, line 1\.") as caught:
            next(attempt)
    assert caught.traceback[-1].name == "transform"


def test_a_stop_iteration_in_a_function_is_no_end_of_data(make):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        take(make(filter=lambda record: next(iter(()))))


def test_a_truncated_archive_is_an_error_even_when_skipping(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl.zst", unique_documents(400))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(FileError, match=r"a\.jsonl\.zst.*truncated"):
        take(graphs.pretrain(path, seq_len=8, batch_size=2, repeat=False, on_error="skip"))


def test_skipped_records_are_counted_once_and_limited(tmp_path, caplog):
    records = unique_documents(60)
    for line in (3, 30, 60):
        records[line - 1] = {"input_ids": "none"}
    path = write_jsonl(tmp_path / "a.jsonl", records)

    def make(**options):
        return graphs.pretrain(
            path, seq_len=16, batch_size=4, repeat=False, shuffle_window=900, on_error="skip", **options
        )

    check_resume(make, 9)
    loader = make()
    take(loader)
    assert loader.stats()["counts"] == {"skipped/mistyped_field": 3}
    assert 'line 30: the field "input_ids" is a string' in caplog.text
    with pytest.raises(RecordError, match="max_errors=2"):
        take(make(max_errors=2))


SCRIPT = """
import sys, time
from tokenloom import graphs

def transform(record):
    if sys.argv[2] == "interrupt":
        print("stuck", flush=True)
        time.sleep(1000)
    return record

batches = iter(graphs.pretrain(sys.argv[1], seq_len=64, batch_size=8, workers=2, prefetch=10**5, transform=transform))
next(batches)
print("running", flush=True)
if sys.argv[2] == "raise":
    raise KeyError("the user's")
"""


@pytest.mark.parametrize(("ending", "status"), [("abandon", 0), ("raise", 1), ("interrupt", -signal.SIGINT)])
def test_a_process_exits_with_its_loader_still_running(tmp_path, ending, status):
    path = write_jsonl(tmp_path / "a.jsonl", unique_documents(400))
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, path, ending],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline()
            if ending == "interrupt":
                time.sleep(0.2)
                process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == status
        finally:
            process.kill()


def test_a_recipe_has_paths_relative_to_itself(tmp_path):
    write_jsonl(tmp_path / "run" / "data" / "a.jsonl", [{"body": "stone maple"}] * 9)
    tokenizer().save_pretrained(tmp_path / "run" / "tokenizer")
    recipe = tmp_path / "run" / "recipe.yaml"
    recipe.write_text(
        "\ufeffgraph: pretrain\r\ntokenizer: tokenizer\r\nseq_len: 8\r\nbatch_size: 2\r\n"
        "data:\r\n  web: {data: data/*.jsonl, weight: 1, text_field: body}\r\n"
    )
    mix = {"web": {"data": tmp_path / "run" / "data", "weight": 1, "text_field": "body"}}
    expected = take(graphs.pretrain(mix, tokenizer=tokenizer(), seq_len=8, batch_size=3), 2)
    assert take(graphs.load(recipe, batch_size=3), 2) == expected
    for text, message in [
        ("graph: pretrian", "Did you mean 'pretrain'"),
        ("a: !!python/name:os.system", "Cannot read"),
    ]:
        recipe.write_text(text)
        with pytest.raises(OptionError, match=message):
            graphs.load(recipe)


def test_a_recipe_reads_exponents_and_refuses_a_repeated_key(make, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    text = "graph: pretrain\nseq_len: 4\nbatch_size: 4\nepoch_size: 1e2\ndata:\n  a: {data: a.jsonl, weight: 1e-1}\n"
    recipe.write_text(text)
    assert len(graphs.load(recipe)) == 25
    recipe.write_text(text + "  a: {data: a.jsonl, weight: 1}\n")
    with pytest.raises(OptionError, match="line 7 repeats the key 'a'"):
        graphs.load(recipe)


@pytest.mark.parametrize("repeat", [False, True])
def test_rewind(make, repeat):
    loader = make(repeat=repeat)
    first = take(loader, 3)
    loader.rewind()
    assert take(loader, 3) == first


def test_wrong_epochs(make):
    loader = make()
    loader.set_epoch(np.int64(2))
    assert next(iter(loader)).info.epoch == 2
    with pytest.raises(OptionError, match="whole number"):
        loader.set_epoch(-1)
    with pytest.raises(OptionError, match="below one step of 4 rows"):
        make(epoch_size=3, drop_last=True)


def test_a_forked_process_refuses_a_running_loader_and_takes_a_closed_one(make, monkeypatch):
    running, closed = make(repeat=True), make(repeat=True)
    next(iter(running)), take(closed, 1)
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(OptionError, match="forked"):
        take(running, 1)
    assert take(closed, 1) == take(make(repeat=True), 2)[1:]


def test_an_epoch_that_another_iter_has_left_does_not_go_on_in_the_next(make):
    loader = make()
    outer = iter(loader)
    next(outer), next(iter(loader))
    with pytest.raises(OptionError, match="newer iter"):
        next(outer)


def test_pickling_names_the_remedy(make):
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(make())
