"""Wherever Ctrl-C arrives, the stream goes on as it would have, and no worker is left behind."""

import gc
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import change_geometry, plain, take, unique_documents, write_jsonl
from processes import wait_until, workers
from servers import serving

from tokenloom import graphs
from tokenloom.graphs import Loader
from tokenloom.schemas.errors import OptionError

INLINE = {"loader.py", "assembly.py", "producer.py"}
WITH_A_WORKER = {"loader.py", "producer.py", "client.py", "channel.py", "launch.py"}


@pytest.fixture
def make(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", unique_documents(14))
    usual = {"seq_len": 16, "batch_size": 2, "repeat": False}
    return lambda **options: graphs.pretrain(path, **usual | options)


@cache
def name_of(file):
    return Path(file).name


def is_a_place(code, event, files):
    """Python handles a signal when a function starts or a built-in returns, and while it waits for a new thread."""
    if code is threading.Thread.start.__code__:
        return event == "return"
    # A generator may be starting only to be closed, which swallows errors.
    ours = name_of(code.co_filename) in files and code.co_name != "<genexpr>"
    return ours and event in ("call", "c_return")


@contextmanager
def watching(stop_at=None, files=INLINE):
    """Counts how often each place is passed, and interrupts at one of those times."""
    places = Counter()

    def watch(frame, event, _):
        if is_a_place(frame.f_code, event, files):
            callers = (frame, frame.f_back, frame.f_back.f_back)
            places[place := (name_of(frame.f_code.co_filename), event, *(one.f_lineno for one in callers))] += 1
            if (place, places[place]) == stop_at:
                raise KeyboardInterrupt  # This also ends the watch.

    sys.setprofile(watch)
    try:
        yield places
    finally:
        sys.setprofile(None)


def run_past_an_epoch(loader, files, stop_at=None):
    """The batches, how often each place was passed, and whether the run was interrupted."""
    batches, found, interrupted = iter(loader), [], False
    with loader, watching(stop_at, files) as places:
        while len(found) < 5:
            try:
                if (batch := next(batches, None)) is None:
                    batches = iter(loader)
                else:
                    found.append(batch)
            except KeyboardInterrupt:
                interrupted = True
    return [plain(batch) for batch in found], places, interrupted


def cut_short_everywhere(make, call, files=INLINE):
    """A new loader for each place in the call, interrupted there."""

    def attempt(stop_at):
        loader = make()
        with suppress(KeyboardInterrupt), watching(stop_at, files) as places:
            call(loader)
        return loader, places

    loader, places = attempt(None)
    loader.close()
    for place, times in places.items():
        for nth in {1, times}:
            yield attempt((place, nth))[0]


@pytest.mark.parametrize(("prefetch", "files"), [(0, INLINE), (2, WITH_A_WORKER)], ids=["inline", "worker"])
def test_the_stream_goes_on_wherever_ctrl_c_arrives(make, prefetch, files):
    before = set(workers())
    expected, places, _ = run_past_an_epoch(loader := make(prefetch=prefetch), files)
    assert loader.epoch == 1
    assert {place[0] for place in places} >= files
    interrupts = 0
    for number, (place, times) in enumerate(places.items()):
        # Each try starts workers, so with those the places take turns at their first and their last pass.
        for nth in {times if number % 2 else 1} if prefetch else {1, times}:
            found, _, interrupted = run_past_an_epoch(make(prefetch=prefetch), files, (place, nth))
            assert found == expected, (place, nth)
            interrupts += interrupted
    # Not at every try: some places are passed only when the worker is late.
    assert interrupts > len(places) * (0.8 if prefetch else 1)
    gc.collect()
    wait_until(lambda: set(workers()) <= before)


@pytest.mark.parametrize("change", ["geometry", "length", "rewind"])
def test_a_load_that_is_cut_short_leaves_one_whole_stream(tmp_path, change):
    np.arange(2000, dtype="<u2").tofile(path := tmp_path / "a.bin")

    def make(**options):
        usual = {"seq_len": 32, "allow_changes": ["seq_len"], "repeat": False, "prefetch": 0}
        loader = graphs.pretrain(path, batch_size=2, token_dtype="uint16", **usual | options)
        if change == "rewind" and not options:
            loader.load_state_dict(state)
        return loader

    def call(loader):
        loader.rewind() if change == "rewind" else loader.load_state_dict(state)

    with pytest.MonkeyPatch.context() as patch:
        change_geometry(patch, **{"block_bytes": 40} if change == "geometry" else {})
        take(old := make() if change == "geometry" else make(seq_len=16))
        state = old.state_dict()
    call(whole := make())
    before, after = (make().state_dict(), take(make(), 3)), (whole.state_dict(), take(whole, 3))
    assert before[1] != after[1]
    found = [(loader.state_dict(), take(loader, 3)) for loader in cut_short_everywhere(make, call)]
    assert before in found
    assert [one for one in found if one not in (before, after)] == []


def test_a_skip_that_is_cut_short_goes_on_from_the_step_that_it_reached(make):
    def after_an_epoch():
        take(loader := make(epoch_size=4, repeat=True))
        return loader

    whole = make(epoch_size=4, repeat=True)
    expected, reached = [batch for _ in range(3) for batch in take(whole)], set()
    for loader in cut_short_everywhere(after_an_epoch, lambda loader: loader.skip(3)):
        with loader:
            batch = next(iter(loader))
        assert plain(batch) == expected[batch.info.step]
        assert batch.info.step + 1 == loader.stats()["step"]
        reached.add(batch.info.step)
    assert reached > {2, 5}  # Its start, its end, and some step between.


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_second_ctrl_c_during_the_first_loses_no_batch(make, prefetch):
    def interrupt_at(name):
        def watch(frame, *_):
            if frame.f_code.co_name == name:
                raise KeyboardInterrupt

        return watch

    with make(prefetch=prefetch) as loader:
        next(batches := iter(loader))
        sys.settrace(interrupt_at("_stop"))
        sys.setprofile(interrupt_at("after"))
        try:
            with pytest.raises(KeyboardInterrupt) as caught:
                next(batches)
        finally:
            sys.settrace(None)
            sys.setprofile(None)
        assert isinstance(caught.value.__context__, KeyboardInterrupt)
        assert [plain(batch) for batch in islice(batches, 2)] == take(make(), 3)[1:]


def test_a_remote_read_goes_on_wherever_ctrl_c_arrives(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", unique_documents(14))
    with serving(tmp_path) as server:

        def make():
            urls, patience = [f"{server.url}/{name}.jsonl" for name in "ab"], {"read_timeout": 5, "retry_seconds": 5}
            return graphs.pretrain(urls, seq_len=16, batch_size=2, lanes=1, prefetch=0, **patience)

        def first_batch(loader):
            next(iter(loader))

        with watching(files={"_base.py"}) as futures:
            expected = take(make(), 2)
        assert {place[0] for place in futures} <= {"threading.py"}, "This thread took a Future's lock."
        for loader in cut_short_everywhere(make, first_batch, {"background.py", "retry.py", "pieces.py"}):
            step = loader.stats()["step"]  # 1 if that place was not passed this time.
            assert take(loader, 1) == [expected[step]]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("options", [{}, {"skip_steps": [1]}], ids=str)
def test_a_state_taken_at_any_instant_is_that_after_the_last_batch_handed_out(make, prefetch, options):
    """As a signal handler would take it. A few of the steps end an epoch."""
    loader, found, handed_out = make(prefetch=prefetch, **options), set(), 0
    states = [loader.state_dict()]

    def watch(frame, event, _):
        if is_a_place(frame.f_code, event, {"loader.py", "standing.py", "batcher.py", "producer.py", "client.py"}):
            found.add((handed_out, *loader.state_dict().values()))

    with loader:
        for _ in range(2):
            sys.setprofile(watch)
            try:
                for _ in loader:
                    handed_out += 1
                    states.append(loader.state_dict())
            finally:
                sys.setprofile(None)
    assert loader.epoch == 2
    assert found == {(number, *state.values()) for number, state in enumerate(states)}


def test_a_handler_may_save_and_close_while_the_samples_are_taken(tmp_path):
    def make(transform=dict):
        mix = {name: write_jsonl(tmp_path / f"{name}.jsonl", unique_documents(9 * len(name))) for name in ("a", "bb")}
        return graphs.pretrain(mix, seq_len=16, batch_size=2, transform=transform, prefetch=0)

    def signalling(record):
        if not saved:
            signal.raise_signal(signal.SIGUSR1)
        return record

    def handler(*_):
        saved.append(loader.state_dict())
        loader.close()

    saved, loader, usual = [], make(signalling), signal.signal(signal.SIGUSR1, handler)
    try:
        loader.state_dict()
        batches = take(loader, 3)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    (resumed := make()).load_state_dict(*saved)
    assert take(resumed, 3) == batches == take(make(), 3)


def test_a_second_thread_may_take_a_state_and_close_but_not_take_a_step(make):
    def held_up(record):
        is_inside.set()
        may_go_on.wait()
        return record

    is_inside, may_go_on, batches = threading.Event(), threading.Event(), []
    loader = make(transform=held_up)
    first = threading.Thread(target=lambda: batches.append(plain(next(iter(loader)))))
    first.start()
    try:
        assert is_inside.wait(60)
        assert loader.state_dict() == make().state_dict()
        for use in (Loader.rewind, lambda loader: next(iter(loader)), partial(Loader.skip, steps=1)):
            with pytest.raises(OptionError, match="in the middle of a step"):
                use(loader)
        loader.close()
    finally:
        may_go_on.set()
        first.join()
    assert batches == take(make(), 1)


def test_a_state_is_whole_while_a_plan_takes_its_samples(tmp_path):
    def saving(record):
        if is_planning:
            found.append(loader.state_dict())
        return record

    mix = {name: {"data": write_jsonl(tmp_path / f"{name}.jsonl", unique_documents(20)), "weight": 1} for name in "ab"}
    loader = graphs.pretrain(mix, seq_len=16, batch_size=2, transform=saving, prefetch=0)
    is_planning, found = False, []
    take(loader, 2)
    is_planning = True
    loader.plan()
    assert found and all(state == loader.state_dict() for state in found)
