"""Schedules of the batch size and of accumulation."""

import json
import random
from functools import partial
from itertools import chain, islice, repeat

import pytest
from command_line import run
from helpers import check_resume, run_ranks, take, tokenizer, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.graphs.trainers import optimizer_steps
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.tools.inspect import inspect
from tokenloom.tools.plan import plan
from tokenloom.tools.plan.page import run_figures

pytestmark = pytest.mark.filterwarnings("error:Pydantic")
RECORDS = [{"input_ids": [n + 5] * 4} for n in range(50)]
RAMP = [[0, 2], [22, 5], [100, 3]]
make = partial(graphs.pretrain, RECORDS, seq_len=4, batch_size=RAMP)


def rows_of(batches):
    return [batch["input_ids"][:, 0].tolist() for batch in batches]


def test_a_step_has_the_size_that_holds_at_its_start_and_the_rows_stay():
    loader = make(max_tokens=150)
    assert len(loader) == 11
    batches = rows_of(loader)
    assert list(map(len, batches)) == [2, 2, 2, 5, 5, 5, 5, 3, 3, 3, 3] and len(loader) == len(batches)
    assert [*chain(*batches)] == [*chain(*rows_of(make(batch_size=7, max_tokens=150)))]


@pytest.mark.parametrize("options", [{}, {"repeat": False}, {"repeat": False, "drop_last": True}, {"epoch_size": 9}])
def test_it_resumes_at_every_step_and_on_other_ranks(options):
    check_resume(partial(make, **options), 18)
    state, rows = None, {}
    for world_size in 2, 3, 1, 4:
        more, state = run_ranks(partial(make, **options), world_size, RAMP, 2, state)
        rows |= more
    if not options:
        assert rows == run_ranks(make, 1, len(rows), 1)[0]


def test_a_worker_follows_it():
    assert take(make(max_tokens=400, prefetch=2)) == take(make(max_tokens=400))


@pytest.mark.parametrize("seed", range(40))
def test_the_arithmetic_equals_the_run(seed):
    chance = random.Random(seed)

    def schedule(most):
        return [[at, chance.randint(1, most)] for at in (0, *sorted(chance.sample(range(2, 500), 3)))]

    accumulate, skipped = schedule(3), sorted(chance.sample(range(40), chance.choice([0, 4])))
    options = {"batch_size": schedule(6), "max_tokens": chance.randint(50, 700), "drop_last": chance.random() < 0.5}
    options |= chance.choice([{}, {"repeat": False}, {"epoch_size": 23}])
    loader, steps = make(skip_steps=skipped, **options), []
    while not loader.is_spent():
        count, first = loader.count(), loader.position.step
        steps += [[batch.info.step for batch in step] for step in optimizer_steps(loader, accumulate)]
        assert loader.is_spent() or skipped or loader.position.step - first == count
    planned = loader.plan(accumulate)
    assert (planned["steps"], planned["optimizer_steps"]) == (loader.position.step, len(steps))
    if seed % 4 == 0:
        step = chance.randrange(len(steps))
        view = inspect(loader, optimizer_step=step + 1, accumulate=accumulate)
        assert [batch.step for batch in view.batches] == steps[step]
        with pytest.raises(OptionError, match=f"ends after {len(steps)} optimizer steps"):
            inspect(loader, optimizer_step=len(steps) + 1, accumulate=accumulate)


def test_accumulate_follows_its_schedule_through_a_resume():
    schedule, loader = [[0, 1], [16, 3]], make(batch_size=2, max_tokens=80)
    steps = list(islice(optimizer_steps(loader, schedule), 3))
    resumed = make(batch_size=2, max_tokens=80)
    resumed.load_state_dict(loader.state_dict())
    steps += optimizer_steps(resumed, schedule)
    assert [(len(step), step.accumulate) for step in steps] == [(1, 1), (1, 1), (3, 3), (3, 3), (2, 3)]
    for step in steps:
        assert sum(one.info.num_targets / one["num_items_in_batch"] / step.accumulate for one in step) == 1
    with pytest.raises(OptionError, match="Pass the loader itself"):
        next(optimizer_steps(iter(make()), schedule))


def test_skipped_steps_keep_their_rows():
    whole, first = rows_of(islice(make(), 8)), make()
    take(first, 2)
    skipping = make(skip_steps=[4, 5], batch_size=[*RAMP[:2], [400, 1]])
    skipping.load_state_dict(first.state_dict())
    assert rows_of(islice(skipping, 3)) == [whole[2], whole[3], whole[6]]
    with pytest.raises(StateError, match="had 5 rows from 22 tokens on and now have 2"):
        make(skip_steps=[4, 5], batch_size=2).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([], "at least one point"),
        ([2, 8], r"point 1, 2, should be \[tokens, size\]"),
        ([[5, 2]], r"point 1, \[5, 2\], should stand at 0"),
        ([[0, 2], [0.5, 4]], r"point 2, \[0.5, 4\], should stand at a number of tokens"),
        ([[0, 2], [90, 4], [80, 8]], r"point 3, \[80, 8\], should stand after the point before it, which is at 90"),
        ([[0, 2], [90, 0]], r"point 2, \[90, 0\], should have a whole size"),
        ([[0, 2], [90, 2.5]], r"point 2, \[90, 2.5\], should have a whole size"),
        ([[0, 2], ["soon", 4]], "point 2"),
    ],
)
def test_a_bad_schedule_names_its_point(schedule, message):
    with pytest.raises(OptionError, match=f"batch_size=.*{message}"):
        make(batch_size=schedule)
    with pytest.raises(OptionError, match=f"accumulate=.*{message}"):
        next(optimizer_steps(make(), schedule))


def test_graphs_that_cannot_follow_one_refuse():
    steps = [nodes.Tokenize.step(), nodes.AsRows.step(), nodes.LabelPadded.step()]
    with pytest.raises(OptionError, match="schedule of batch sizes counts rows times seq_len"):
        graphs.build(RECORDS, steps=steps, batch_size=RAMP)
    with pytest.raises(OptionError, match="rows depend on its batch size"):
        graphs.focused([{"text": "a"}], tokenizer=tokenizer(), seq_len=4, batch_size=RAMP, packing="doc_aware")


def test_a_recipe_is_planned_and_inspected(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (recipe := tmp_path / "run.yaml").write_text(
        "{graph: pretrain, data: a.jsonl, seq_len: 4, max_tokens: 4e2, batch_size: [[0, 2], [1e2, 5]]}"
    )
    figures = dict(run_figures(plan(recipe, world_size=2, accumulate=[[0, 1], [200, 2]])))
    assert (figures["steps"], figures["optimizer steps"], figures["rows in a step"]) == ("15", "13", "4")
    assert figures["rows in a step from 200 tokens"] == "2 x 10"
    flags = "--batch-size", "[[0, 2], [1e2, 5]]", "--world-size", 2, "--accumulate", "[[0, 1], [2e2, 2]]"
    assert "2 x 10" in run("plan", recipe, *flags).out
    assert "Step 3," in run("inspect", recipe, "--batch-size", 3, "--optimizer-step", 2, "--accumulate", 3).out
    loader = graphs.load(recipe)
    take(loader, 14)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    (batch,) = islice(chain.from_iterable(repeat(loader)), 2, 3)
    view = inspect(recipe, state=tmp_path / "state.json", step=16)
    assert not view.warnings and len(view.batches[0].rows) == 5
    assert [row.places for row in view.batches[0].rows] == [
        [file.describe(position) for file, position in row] for row in batch.info.places
    ]
