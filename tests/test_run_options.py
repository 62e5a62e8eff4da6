"""A run's budget, schedules, limits and changes."""

import json
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_layouts, check_resume, run_ranks, take, unique_documents, write_jsonl
from writers import write_mds

from tokenloom import graphs, nodes
from tokenloom.schemas import OptionError, StateError

SPAN = 100_000
ANNEAL = {"a": [[0, 3], [400, 3], [800, 0]], "b": 1, "c": [[600, 0], [600, 2]]}


@pytest.fixture
def make(tmp_path):
    for number, (name, size) in enumerate(zip("abc", (400, 100, 10), strict=True)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": [number * SPAN + n] * 4} for n in range(size)])

    def make(weights=None, limits=(), **options):
        weights = weights or {"a": 3, "b": 1}
        mix = {name: {"data": tmp_path / f"{name}.jsonl", "weight": weight} for name, weight in weights.items()}
        for name, most in dict(limits).items():
            mix[name]["max_epochs"] = most
        return graphs.pretrain(mix, **{"seq_len": 4, "batch_size": 10, "prefetch": 0, "workers": 0} | options)

    return make


def numbers(batches):
    return [row[0] for batch in batches for row in batch["input_ids"]]


def state_after(loader, steps):
    take(loader, steps)
    return loader.state_dict()


def test_max_tokens_ends_the_run_and_may_be_raised(make):
    whole, loader = numbers(take(make(), 9)), make(max_tokens=2.02e2, prefetch=4)
    assert (len(loader), loader.count(), loader.layout.lanes) == (6, 6, 8)
    assert numbers(take(loader)) == whole[:51]
    assert (take(loader), len(loader), loader.stats()["run_tokens"]) == ([], 6, 204)
    with pytest.raises(OptionError, match="reached max_tokens"):
        loader.skip(1)
    longer = make(max_tokens="3.6e2", batch_size=20)
    longer.load_state_dict(loader.state_dict())
    assert len(longer) == 8
    assert numbers(take(longer)) == whole[51:]
    dropping = make(max_tokens=202, drop_last=True)
    assert len(dropping) == len(take(dropping)) == 5


@pytest.mark.parametrize("world_size", [3, 4, 8])
def test_a_last_step_that_misses_some_lanes_gives_their_ranks_fillers(make, world_size):
    rows, state = run_ranks(partial(make, max_tokens=4 * 25), world_size, 1, None)
    assert [ids[0] for _, (ids, _) in sorted(rows.items())] == numbers(take(make(batch_size=25), 1))
    assert json.loads(state["header"])["tokens"] == 100


def test_max_tokens_runs_over_finite_epochs(make):
    loader = make({"c": None}, repeat=False, batch_size=4, max_tokens=4 * 23)
    assert [len(numbers(take(loader))) for _ in range(4)] == [10, 10, 3, 0]
    longer = make({"c": None}, repeat=False, max_tokens=1000)
    longer.load_state_dict(loader.state_dict())
    assert len(numbers(take(longer))) == 7


@pytest.mark.parametrize("drop_last", [False, True])
def test_lanes_with_epoch_size(make, drop_last):
    epochs = partial(make, lanes=8, epoch_size=25, drop_last=drop_last)
    loader = epochs()
    first, second = numbers(take(loader)), numbers(take(loader))
    assert len(first) == (20 if drop_last else 25) and first + second == numbers(take(make(), 5))[: 2 * len(first)]
    rows, state = run_ranks(epochs, 4, 2, None)
    more, _ = run_ranks(epochs, 8, 1, None, state)
    assert [ids[0] for _, (ids, _) in sorted((rows | more).items())] == numbers(take(make(), 5))[: 50 - 2 * drop_last]
    check_resume(partial(epochs, rank=3, world_size=4, batch_size=2), 6)


def test_a_schedule_is_linear_between_points_and_steps_where_two_meet(make):
    sources = np.array(numbers(take(make(ANNEAL, batch_size=50), 6))) // SPAN
    for (start, stop), expected in {
        (0, 100): (75, 25, 0),
        (100, 150): (34.5, 15.5, 0),
        (200, 300): (0, 33, 67),
    }.items():
        assert np.bincount(sources[start:stop], minlength=3) == pytest.approx(expected, abs=2)
    assert 2 not in sources[:150] and 2 in sources[150:154] and 0 not in sources[200:]
    check_layouts(partial(make, ANNEAL), [(2, 20), (3, 11), (1, 30), (4, 7)])


def test_only_a_schedules_past_needs_leave(make, caplog):
    state = state_after(make({"a": 3, "b": 1, "c": 0}), 10)
    for weights in (ANNEAL, {"a": [[400, 6], [400, 1]], "b": 2, "c": 0}):
        resumed = make(weights)
        resumed.load_state_dict(state)
        assert take(resumed, 15) == take(make(weights), 25)[10:]
    assert "goes on after 400 tokens with a change: the weights were" in caplog.text
    for points in ([[396, 3], [800, 0]], [[100, 3], [200, 1], [300, 3]]):
        with pytest.raises(StateError, match='add "weights" to allow_changes'):
            make(ANNEAL | {"a": points}).load_state_dict(state)
        make(ANNEAL | {"a": points}, allow_changes="weights").load_state_dict(state)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([], "points"),
        ([1, 2], "points"),
        ([[0, -1]], "0 or more"),
        ([[5, 1], [4, 1]], "in order"),
        ([[0, 1], [0.9, 1], [1, 2]], "not at fractions"),
        ([[5, 1], [5, 2], [5, 3]], "at most two"),
        ([[0, 1], [70, 0], [70, 1]], "All weights are 0 at 70 tokens"),
    ],
)
def test_wrong_schedules(make, weight, message):
    with pytest.raises(OptionError, match=message):
        make({"a": weight, "b": 0})


def test_graphs_that_cannot_follow_tokens_say_so(tmp_path):
    data, steps = [{"input_ids": [1, 2]}], [nodes.Tokenize.step(), nodes.AsRows.step(), nodes.LabelPadded.step()]
    with pytest.raises(OptionError, match="max_tokens counts rows times seq_len"):
        graphs.build(data, steps=steps, batch_size=1, max_tokens=5)
    mix = {"a": {"data": data, "weight": [[0, 1], [9, 2]]}, "b": {"data": data, "weight": 1}}
    steps[1] = type(
        "ByTokens", (nodes.AsRows,), {"declare": classmethod(lambda cls: nodes.Declaration(weighs_tokens=True))}
    ).step()
    with pytest.raises(OptionError, match="cannot follow a schedule"):
        graphs.build(mix, steps=steps, batch_size=1, seq_len=4, repeat=True)


@pytest.mark.parametrize("most", [2, 1.5])
def test_max_epochs_is_an_error_in_place_of_one_more_repeat(make, most):
    loader, seen = make({"a": 1, "c": 1}, {"c": most}, batch_size=1), []
    with pytest.raises(OptionError, match=f"Source 'c' has reached max_epochs={most}"):
        seen.extend(int(batch["input_ids"][0, 0]) for batch in loader)
    assert sum(number >= SPAN for number in seen) == 10 * most
    raised = make({"a": 1, "c": 1}, {"c": 3}, batch_size=1)
    raised.load_state_dict(loader.state_dict())
    assert numbers(take(raised, 1))[0] >= SPAN


def test_max_epochs_is_checked_against_the_rest_of_the_run(make):
    limited = partial(make, {"a": 1, "c": 1}, {"c": 3})
    with pytest.raises(OptionError, match=r"'c' would be read 5 times.*max_epochs=3"):
        take(limited(max_tokens=400), 1)
    state = state_after(limited(max_tokens=160), None)
    fitting, too_long = limited(max_tokens=224), limited(max_tokens=320)
    for loader in (fitting, too_long):
        loader.load_state_dict(state)
    assert len(take(fitting)) == 2
    with pytest.raises(OptionError, match="would be read 4 times"):
        take(too_long, 1)


def test_more_than_four_epochs_in_a_mix_are_told_once(make, caplog):
    take(make({"a": 1, "c": 1}), 7)
    take(make({"a": 1, "c": 1}, {"c": 50}), 20)
    take(make({"c": 1}), 20)
    assert not caplog.messages
    take(make({"a": 1, "c": 1}), 20)
    assert [message[:30] for message in caplog.messages] == ["Source 'c' has passed 4 epochs"]


def test_another_row_length_goes_on_with_the_next_token(tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", [*unique_documents(60), {"input_ids": []}])
    make = partial(graphs.pretrain, path, repeat=False, batch_size=2, allow_changes="seq_len", eos_id=0)
    whole = [token for batch in take(make(seq_len=5)) for row in batch["input_ids"] for token in row if token]
    state, tokens = None, []
    for seq_len, steps in ((8, 2), (50, 0), (3, 4), (64, None)):
        loader = make(seq_len=seq_len)
        if state:
            loader.load_state_dict(state)
        tokens += [token for batch in take(loader, steps) for row in batch["input_ids"] for token in row if token]
        state = loader.state_dict()
    assert tokens == whole
    assert loader.stats()["counts"] == {"dropped/empty": 1}
    assert "seq_len was 3 and is 64" in caplog.text


def test_a_flat_file_keeps_its_records_when_the_rows_change(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1, 961, dtype=np.uint16))
    options = {"batch_size": 5, "lanes": 1, "allow_changes": "seq_len"}
    short, long, again = (graphs.pretrain(tmp_path, seq_len=seq_len, **options) for seq_len in (8, 20, 20))
    batches = take(short, 4)
    long.load_state_dict(short.state_dict())
    batches += take(long, 3)
    again.load_state_dict(long.state_dict())
    tokens = [token for batch in batches + take(again, 5) for row in batch["input_ids"] for token in row]
    assert sorted(tokens) == list(range(1, 961))


def test_a_change_of_length_is_refused_where_it_would_lose_tokens(make, tmp_path):
    state = state_after(make(), 2)
    with pytest.raises(StateError, match=r'seq_len was 4 and is 8.*add "seq_len" to allow_changes'):
        make(seq_len=8).load_state_dict(state)
    with pytest.raises(StateError, match="only for concat packing, and its rows come from BestFitPack"):
        make(seq_len=8, packing="best_fit", allow_changes="seq_len").load_state_dict(
            make(packing="best_fit").state_dict()
        )
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("7", "8"))
    changed = make(seq_len=8, allow_changes="seq_len")
    changed.load_state_dict(state)
    with pytest.raises(StateError, match="not what it was"):
        take(changed, 1)


def test_added_files_go_on_as_a_new_source(tmp_path):
    old = write_jsonl(tmp_path / "0.jsonl", [{"input_ids": [n] * 4} for n in range(60)])
    make = partial(graphs.pretrain, seq_len=4, batch_size=10)
    first = make(tmp_path)
    seen = numbers(take(first, 2))
    added = write_jsonl(tmp_path / "1.jsonl", [{"input_ids": [n] * 4} for n in range(60, 90)])
    with pytest.raises(StateError, match=r"1\.jsonl is new.*allow_changes"):
        make(tmp_path).load_state_dict(first.state_dict())
    second = make({"data": old, "added": added}, allow_changes="sources")
    second.load_state_dict(first.state_dict())
    assert sorted(seen + numbers(take(second, 7))) == list(range(90))


@pytest.mark.parametrize("form", ["jsonl", "jsonl.zst", "parquet", "mds", "npy"])
def test_a_fraction_is_held_out_whatever_the_seed_and_the_order(tmp_path, form):
    records = [{"input_ids": np.arange(n, n + 4)} for n in range(1, 8001, 4)]
    if form == "mds":
        write_mds(tmp_path, records)
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=100)
    elif form == "npy":
        np.save(tmp_path / "a.npy", np.arange(1, 8001, dtype=np.uint16))
    else:
        write_jsonl(tmp_path / f"a.{form}", [{"input_ids": one["input_ids"].tolist()} for one in records])

    def tokens(**options):
        loader = graphs.pretrain(tmp_path, batch_size=500, holdout=0.1, repeat=False, **options)
        return Counter(token for batch in take(loader) for row in batch["input_ids"] for token in row if token)

    held, train = tokens(subset="validation", shuffle=False, seq_len=8), tokens(seed=3, shuffle_window=900, seq_len=4)
    assert 640 <= len(held) <= 960
    # A flat file's last held-out record is as long as the validation's rows.
    assert (held + train).keys() == set(range(1, 8001)) and len(held & train) <= 4 * (form == "npy")


def test_an_endless_validation_says_so(make):
    with pytest.warns(UserWarning, match="endless.*repeat=False"):
        make(holdout=2, subset="validation")
    with warnings.catch_warnings(action="error"):
        make(holdout=2, subset="validation", epoch_size=8)


def test_a_validation_with_the_budget_and_weights_of_the_run_says_so():
    mix = {name: {"data": [{"input_ids": [1, 2, 3]}] * 9, "weight": 1} for name in "ab"}
    with pytest.warns(UserWarning, match="up to max_tokens=1,000,000. Pass epoch_size, or drop the weights"):
        graphs.pretrain(mix, seq_len=2, batch_size=1, holdout=2, subset="validation", max_tokens=1e6)
