"""A worker gives what the graph gives inline, and neither process outlives or wrongs the other."""

import gc
import json
import logging
import os
import random
import signal
import socket
import string
import subprocess
import sys
import threading
import time
import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from every_graph import RECIPES
from helpers import plain, sentences, take, tokenizer, unique_documents, write_jsonl
from processes import is_alive, launch, wait_until, workers
from writers import write_arrow

from tokenloom import graphs, nodes
from tokenloom.graphs.recipe import loader_of
from tokenloom.graphs.run.worker import outward
from tokenloom.nodes.steps.batch.to_device import Copier
from tokenloom.schemas import Batch, ReadError, RecordError, WorkerError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers")
USUAL = {"seq_len": 16, "batch_size": 2, "shuffle_window": 900, "prefetch": 2}


@pytest.fixture(autouse=True)
def alone(caplog):
    """No earlier test's worker is counted, and no test passes because its graph ran inline."""
    gc.collect()
    wait_until(lambda: not workers())
    yield
    assert not [record for record in caplog.get_records("call") if "cannot run in a worker" in record.getMessage()]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", unique_documents(200))


@pytest.fixture
def make(path):
    return partial(graphs.pretrain, path, **USUAL)


def changing(change):
    """A step on batches."""

    class Change(nodes.Map):
        takes = gives = Batch

        def apply(self, batch):
            return Batch.of(batch | change(batch), batch.info)

    return Change.step()


def history(loader, steps=None):
    """Each batch with the state and the counts after it, and then what was raised."""
    found = []
    with loader:
        try:
            for batch in islice(loader, steps):
                found.append((plain(batch), batch.info.num_tokens, loader.state_dict(), loader.stats()["counts"]))
        except Exception as error:
            found.append((type(error), str(error), loader.state_dict()))
    return found


@pytest.mark.parametrize("name", RECIPES)
def test_every_graph_gives_the_same_as_inline(name, caplog):
    inline, told = history(loader_of(RECIPES[name] | {"prefetch": 0}), 20), caplog.messages[:]
    caplog.clear()
    assert history(loader_of(RECIPES[name] | {"prefetch": 3, "workers": 2}), 20) == inline
    assert sorted(caplog.messages) == sorted(told)


def test_a_worker_is_the_default_but_for_small_text(path, tmp_path):
    def process_of(data, **options):
        steps = [changing(lambda _: {"process": os.getpid()})]
        return take(graphs.pretrain(data, seq_len=16, batch_size=2, steps=steps, **options), 1)[0]["process"]

    large = write_jsonl(tmp_path / "b.jsonl", unique_documents(20_000))
    assert process_of(path) == process_of(large, prefetch=0) == os.getpid()
    assert os.getpid() not in (process_of(large), process_of(path, prefetch=1), process_of(path, workers=1))


def test_threads_without_a_worker_are_reported(make, caplog):
    take(make(prefetch=0, workers=2), 1)
    assert "workers=2 has no effect with prefetch=0" in caplog.text


def test_a_batch_may_be_kept_and_changed(make):
    with make() as loader:
        kept = []
        for batch in islice(loader, 40):
            kept.append(batch)
            batch["labels"].zero_()
    assert [batch["input_ids"].tolist() for batch in kept] == [one["input_ids"] for one in take(make(prefetch=0), 40)]
    assert not any(batch["labels"].any() for batch in kept)


def test_any_value_arrives_as_it_was(make):
    class Own:
        pass

    def values(batch):
        ids = batch["input_ids"]
        tensors = [ids.T, ids[:, ::3], ids[0, 0], ids[:0], ids > 20, ids.bfloat16(), ids[0].expand(3, -1)]
        return {"all": [*tensors, (ids * 1j).conj(), ids.to_sparse()], "same": ids, "rest": [Own(), ids.numpy()]}

    found, expected = (next(iter(make(steps=[changing(values)], prefetch=depth))) for depth in (2, 0))
    for one, other in zip(found["all"], expected["all"], strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert found["same"] is found["input_ids"]
    assert type(found["rest"][0]) is Own and np.array_equal(found["rest"][1], expected["rest"][1])


def test_large_batches_take_nothing_of_dev_shm_and_few_are_held(make):
    def pixels(batch):
        return {"pixels": torch.full((24 + batch.info.step, 1 << 20), batch.info.step, dtype=torch.uint8)}

    with make(steps=[changing(pixels)], prefetch=None, workers=1) as loader:
        for step, batch in enumerate(islice(loader, 12)):
            assert batch["pixels"].min() == batch["pixels"].max() == step
        time.sleep(0.5)
        (worker,) = workers()
        assert "/dev/shm" not in Path(f"/proc/{worker}/maps").read_text()
        memory = next(one for one in Path(f"/proc/{worker}/fd").iterdir() if "batches" in os.readlink(one))
        assert 64 << 20 < memory.stat().st_blocks * 512 < 10 * 40 << 20


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_device_gets_every_batch(make, prefetch):
    assert history(make(device="cpu", prefetch=prefetch, repeat=False)) == history(make(prefetch=0, repeat=False))
    assert next(iter(make(device="meta", prefetch=prefetch)))["labels"].is_meta


def test_a_copy_starts_early_only_if_its_item_is_ready():
    def items():
        for number in range(5):
            taken.append(number)
            yield number

    taken = []
    found = [(item, len(taken)) for item in Copier("cpu").ahead(items(), lambda: len(taken) in (1, 2, 4))]
    assert found == [(0, 2), (1, 3), (2, 3), (3, 5), (4, 5)]


class Fussy(OSError):
    def __init__(self, *, code):
        super().__init__(2, "not here", "a.txt")
        self.code = code


@pytest.mark.parametrize(
    "error",
    [
        Fussy(code=7),
        json.JSONDecodeError("no", "{", 1),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "no"),
        SystemExit(3),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_has_its_class_its_values_its_cause_and_its_traceback(make, error):
    kind, values = type(error), error.__reduce__()[1]

    def fail(_):
        try:
            {}["key"]
        except KeyError as cause:
            raise Fussy(code=7) if kind is Fussy else kind(*values) from cause

    with pytest.raises(kind) as caught:
        take(make(steps=[changing(fail)]))
    assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))
    shown = "".join(traceback.format_exception(caught.value))
    assert '{}["key"]\n    ~~^^^^^^^\nKeyError' in shown and "in fail\n    raise Fussy(code=7) if" in shown
    # IPython looks for each frame's last instruction, and hangs if there is none.
    entry = caught.value.__traceback__
    while entry:
        assert entry.tb_lineno == list(entry.tb_frame.f_code.co_positions())[entry.tb_lasti // 2][0]
        entry = entry.tb_next


@pytest.fixture
def faulty(tmp_path):
    records = unique_documents(200)
    for line in (40, 90, 140, 190):
        records[line - 1] = {"input_ids": "none"}
    path = write_jsonl(tmp_path / "bad.jsonl", records)
    return partial(graphs.pretrain, path, seq_len=16, batch_size=2, shuffle_window=900, repeat=False)


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"on_error": "skip", "max_errors": 2}], ids=str)
def test_bad_records_stop_the_run_at_the_same_batch(faulty, caplog, options):
    inline, told = history(faulty(**options)), caplog.messages[:]
    caplog.clear()
    assert history(faulty(**options, prefetch=50)) == inline
    assert len(inline) > 3 and caplog.messages == told


@pytest.mark.parametrize("most", [2, 9])
def test_on_error_runs_here_once_for_each_fault_and_may_end_the_run(faulty, most):
    def run(**options):
        def on_error(error):
            with lock:  # It cannot be pickled.
                heard.append((type(error), error.position))
            if len(heard) > most:
                raise KeyError(error.position)

        heard, lock = [], threading.Lock()
        return history(faulty(on_error=on_error, **options)), heard

    batches, heard = run(prefetch=50)
    assert (batches, heard) == run()
    assert [kind for kind, _ in heard] == [RecordError] * min(4, most + 1)


def test_on_error_does_not_hear_a_fault_again_when_the_graph_goes_inline(faulty, caplog):
    def run(**options):
        heard, steps = [], [changing(lambda _: {"unsent": threading.Lock()})]
        for _ in faulty(on_error=lambda error: heard.append(error.position), steps=steps, **options):
            pass
        return heard

    faulty = partial(faulty, shuffle_window=1 << 20, batch_size=50)
    assert run(prefetch=2) == run() and "cannot run in a worker" in caplog.text
    caplog.clear()


def test_warnings_and_logs_arrive_with_their_batch_and_meet_this_processs_filters(make, caplog):
    def noisy(batch):
        if batch.info.step == 3:
            warnings.warn("heard", DeprecationWarning, stacklevel=1)
            warnings.warn("unheard", stacklevel=1)
            logging.getLogger("own").info("step %d", 3)
            logging.getLogger("own").debug("unheard")
        return {}

    caplog.set_level(logging.INFO, "own")
    with warnings.catch_warnings(record=True) as seen, make(steps=[changing(noisy)], prefetch=9, workers=0) as loader:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "unheard", module=__name__)
        assert [(len(seen), len(caplog.messages)) for _ in islice(loader, 5)] == [(0, 0)] * 3 + [(1, 1)] * 2
    assert (seen[0].category, seen[0].filename, caplog.messages) == (DeprecationWarning, __file__, ["step 3"])


def test_a_function_sees_what_the_program_has_set(make, tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text(
        "import functools\nLIMIT = 0\n@functools.cache\ndef limit():\n    return LIMIT\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import own_settings

    def look(_):
        return {"seen": [own_settings.limit(), os.environ["OWN"], Path("own_settings.py").read_text()]}

    loader = make(steps=[changing(look)], repeat=False)
    monkeypatch.chdir(tmp_path)
    for value in 1, 2:
        own_settings.LIMIT = value
        monkeypatch.setenv("OWN", str(value))
        (tmp_path / "own_settings.py").write_text("edited")
        assert take(loader)[0]["seen"] == [value, str(value), "edited"]
    del sys.modules["own_settings"]


def test_a_module_and_its_functions_share_their_variables(make, tmp_path, monkeypatch):
    (tmp_path / "own_a.py").write_text("import own_b\nWORDS = []\ndef load():\n    global WORDS\n    WORDS = ['a']\n")
    (tmp_path / "own_b.py").write_text("import own_a\nSHIFT = 0\ndef shift():\n    return SHIFT\n")
    monkeypatch.syspath_prepend(tmp_path)
    import own_a

    def look(_):
        own_a.load()
        own_a.own_b.SHIFT = 5
        return {"seen": [own_a.WORDS, own_a.own_b.shift()]}

    assert take(make(steps=[changing(look)]), 1)[0]["seen"] == [["a"], 5]
    del sys.modules["own_a"], sys.modules["own_b"]


def test_each_epoch_draws_other_random_numbers_which_follow_the_programs_seeds(make):
    draws = [np.random.rand, random.random, lambda: torch.rand(1).item()]

    def drawn(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        loader = make(steps=[changing(lambda _: {"drawn": [draw() for draw in draws]})], repeat=False)
        return [number for _ in range(2) for number in take(loader)[0]["drawn"]]

    assert drawn(1) == drawn(1) and len({*drawn(1), *drawn(2)}) == 12


def test_a_unigram_model_keeps_its_scores_and_special_tokens_stay_text():
    encoder = nodes.Encoder("google-t5/t5-small")
    with open(os.memfd_create("test"), "wb") as file:
        file.write(outward.pack(encoder)[0])
        file.flush()
        copy = outward.unpack(file.fileno())[0]
    assert copy.backend.to_str() == encoder.backend.to_str()
    assert plain(copy.encode(["a </s> b"])) == plain(encoder.encode(["a </s> b"]))


def test_a_position_in_a_file_has_the_unit_that_the_worker_found(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(unique_documents(30), indent=1))
    np.save(tmp_path / "b.npy", np.arange(64).reshape(4, 16))
    for name in "a.json", "b.npy":
        make = partial(graphs.pretrain, tmp_path / name, seq_len=16, batch_size=2, repeat=False)
        assert take(make(prefetch=1)) == take(make())


@pytest.mark.parametrize(
    "case",
    [
        "function",
        "batch",
        "error",
        "size",
        "memory",
        "template",
        "import",
        "setting",
        "globals",
        "modules",
        "generator",
    ],
)
def test_what_cannot_be_sent_runs_inline_with_one_warning(make, path, caplog, monkeypatch, case):
    def lock_in_error(batch):
        if batch.info.step == 3:
            raise Fussy(code=threading.Lock())
        return {}

    def importing(batch):
        return {"words": __import__("helpers").WORDS if batch.info.step == 3 else []}

    monkeypatch.setattr(string, "digits", "01")
    lock, own, generator = threading.Lock(), tokenizer.__wrapped__(), np.random.default_rng()
    monkeypatch.setattr(outward, "MOST_BYTES", 200_000)
    fsspec.filesystem("memory").pipe("/worker/a.jsonl", path.read_bytes())
    chats = [{"prompt": text, "completion": text} for text in sentences(9)]
    other = {"batch_size": 2, "seq_len": 256}
    make, cause = {
        "function": (partial(make, filter=lambda _: not lock.locked()), "cannot pickle '_thread.lock'"),
        "batch": (partial(make, steps=[changing(lambda b: {"f": (lambda: 0) if b.info.step == 3 else 0})]), "lambda"),
        "error": (partial(make, steps=[changing(lock_in_error)]), "_thread.lock"),
        "size": (partial(graphs.pretrain, unique_documents(9000), **other), "data in memory"),
        "memory": (partial(graphs.pretrain, "memory://worker/a.jsonl", **other), "memory://"),
        "import": (partial(make, steps=[changing(importing)]), "imports your module helpers"),
        "setting": (
            partial(make, filter=lambda record: len(record["input_ids"]) > len(string.digits)),
            "other records",
        ),
        "globals": (partial(make, steps=[changing(lambda _: {"n": len(globals().get("USUAL", ""))})]), "uses globals"),
        "modules": (partial(make, steps=[changing(lambda _: {"n": __name__ in sys.modules})]), "uses sys.modules"),
        "generator": (partial(make, steps=[changing(lambda _: {"n": generator.integers(1)})]), "random generator"),
        "template": (partial(graphs.sft, chats, tokenizer=own, **other), "has changed"),
    }[case]
    loaders = [make(prefetch=depth, repeat=False, holdout=1) for depth in (2, 0)]
    if case == "template":
        own.chat_template += " "
        loaders = [loader.validation()["data"] for loader in loaders]
        own.chat_template = "{{ raise_exception('no') }}"
    found, expected = ([step[1:] for _ in range(2) for step in history(loader)] for loader in loaders)
    assert found == expected
    (warning,) = [message for message in caplog.messages if "cannot run in a worker" in message]
    assert cause in warning
    assert case != "function" or "Worker" not in repr(loaders[0])
    caplog.clear()


def test_count_runs_in_a_worker_too(make, tmp_path):
    def noting(record):
        (tmp_path / f"process-{os.getpid()}").touch()
        return record

    assert make(repeat=False, transform=noting).count() == len(take(make(repeat=False, prefetch=0)))
    assert {file.name for file in tmp_path.glob("process-*")} - {f"process-{os.getpid()}"}


def test_no_worker_outlives_its_epoch_a_close_or_its_loader(make):
    expected, loader = take(make(prefetch=0), 3), make()
    next(batches := iter(loader))
    assert len(workers()) == 1
    loader.close()
    wait_until(lambda: not workers())
    assert [plain(batch) for batch in islice(batches, 2)] == expected[1:]
    del loader, batches
    wait_until(lambda: not workers())
    assert list(finite := make(repeat=False)) and finite.epoch == 1
    wait_until(lambda: not workers())


def test_twenty_validation_loaders_share_one_interpreter_and_leave_no_file_open(path):
    mix = {str(number): {"data": path, "weight": 1} for number in range(20)}
    parents = [changing(lambda _: {"server": os.getppid()})]
    loader = graphs.pretrain(mix, seq_len=16, batch_size=2, holdout=9, prefetch=2, steps=parents)
    server, before = take(loader, 1)[0]["server"], len(os.listdir("/proc/self/fd"))
    parts = loader.validation()
    assert [{batch["server"] for batch in part} for part in parts.values()] == [{server}] * 20
    wait_until(lambda: not workers())
    assert len(os.listdir("/proc/self/fd")) <= before and server != os.getpid()


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_killed_worker_is_an_error_before_its_batches_run_out_and_the_state_goes_on(make, victim):
    expected, loader = take(make(prefetch=0), 12), make(prefetch=50, steps=[changing(lambda _: {})])
    batches = iter(loader)
    found = [plain(next(batches))]
    time.sleep(0.2)
    (worker,) = workers()
    os.kill(worker if victim == "worker" else int(Path(f"/proc/{worker}/stat").read_text().split()[3]), signal.SIGKILL)
    wait_until(lambda: not is_alive(worker))
    with pytest.raises(WorkerError, match=r"killed by SIGKILL.*state is still valid"):
        found.extend(plain(batch) for batch in islice(batches, 3))
    loader.load_state_dict(loader.state_dict())
    assert found + take(loader, 12 - len(found)) == expected


def test_a_worker_that_exits_is_no_end_of_data(make):
    with pytest.raises(WorkerError, match="exited with 0"):
        take(make(steps=[changing(lambda _: os._exit(0))], repeat=False))


def test_a_mapped_file_that_is_cut_during_a_read_is_named(tmp_path):
    def cut(_):
        import pyarrow as pa

        buffer = pa.memory_map(str(path)).read_buffer()
        os.truncate(path, 0)
        return {"bytes": buffer.to_pybytes()}

    path = write_arrow(tmp_path / "a.arrow", unique_documents(50))
    with pytest.raises(ReadError, match=r"a\.arrow: the file changed during the run"):
        take(graphs.pretrain(path, seq_len=16, batch_size=2, prefetch=1, steps=[changing(cut)]))


def test_a_default_timeout_for_sockets_changes_nothing(make):
    socket.setdefaulttimeout(1e-6)
    try:
        assert take(make(), 3) == take(make(prefetch=0), 3)
    finally:
        socket.setdefaulttimeout(None)


def rank_with_a_mesh(path):
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    steps = [changing(lambda _: {"process": os.getpid()})]
    batches = take(graphs.pretrain(path, mesh=mesh, steps=steps, **USUAL), 3)
    torch.distributed.destroy_process_group()
    assert os.getpid() not in {batch.pop("process") for batch in batches}
    return batches


def test_each_rank_has_a_worker_of_its_own(make, path):
    assert launch(2, rank_with_a_mesh, path) == [take(make(prefetch=0, rank=rank, world_size=2), 3) for rank in (0, 1)]


SCRIPT = """
import dataclasses, multiprocessing, os, signal, sys, time
from tokenloom import graphs, nodes
from tokenloom.schemas import Batch

@dataclasses.dataclass
class Where:
    server: int
    worker: int

class Mark(nodes.Map):
    takes = gives = Batch
    def apply(self, batch):
        time.sleep(1000 * (batch.info.step == 40))
        return Batch.of(batch | {"where": Where(os.getppid(), os.getpid())}, batch.info)

signal.signal(signal.SIGTERM, lambda *_: None)
loader = graphs.pretrain(sys.argv[1], seq_len=16, batch_size=2, prefetch=2, filter=lambda _: True, steps=[Mark.step()])
where = next(batches := iter(loader))["where"]
assert type(where) is Where
fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
fork.start()
print(where.server, where.worker, fork.pid, flush=True)
sys.stdin.readline()
for _ in range(39):
    assert next(batches)["where"] == where
print("stuck", flush=True)
next(batches)
"""


@contextmanager
def running(command):
    restore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=restore_ctrl_c) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda ending: ending.name)
def test_a_script_without_a_guard_outlasts_sigterm_to_all_and_leaves_no_process(path, tmp_path, ending):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    # With -c, as in a notebook, the classes are in no file.
    with running([sys.executable, *([script] if ending == signal.SIGKILL else ["-c", SCRIPT]), path]) as process:
        server, worker, fork = map(int, process.stdout.readline().split())
        for one in process.pid, server, worker:
            os.kill(one, signal.SIGTERM)
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"stuck\n"
        os.kill(fork, signal.SIGSTOP)
        process.send_signal(ending)
        wait_until(lambda: ending == signal.SIGINT or not (is_alive(server) or is_alive(worker)))
        os.kill(fork, signal.SIGKILL)
        assert process.wait(60) == -ending
        wait_until(lambda: not (is_alive(server) or is_alive(worker)))
