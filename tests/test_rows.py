"""Blocks of rows: the type, steps that take it, and what stays with its own step though a run is made at once."""

import copy
import gc
import json
import pickle
import weakref
from functools import partial
from itertools import islice

import numpy as np
import pytest
from helpers import check_layouts, check_resume, plain, sentences, take, tokenizer, unique_documents, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.nodes.stream import mix
from tokenloom.schemas import Documents, RecordError, Row, Rows, SchemaError, StateError

DOCUMENTS = unique_documents(900)
pretrain = partial(graphs.pretrain, seq_len=16, batch_size=4, prefetch=0, workers=0)


def blocks_seen(data=DOCUMENTS, **options):
    seen = []

    class Look(nodes.Map):
        takes = gives = Rows

        def apply(self, rows):
            seen.append(rows.part(0, len(rows)))
            return rows

    take(pretrain(data, steps=[Look.step()], repeat=False, shuffle=False, **options))
    return seen


def test_a_block_is_columns_and_also_a_list_of_rows():
    (rows, *_) = blocks_seen()
    ids, offsets = rows.column("input_ids")
    assert len(rows) > 100
    assert ids.tolist() == list(range(1, 16 * len(rows) + 1))
    assert offsets.tolist() == list(range(0, len(ids) + 1, 16))
    assert rows.loss().all()
    assert len(rows.loss()) == len(ids)
    part, chosen = rows.part(3, 9).part(1, 3), rows.take([5, 4])
    assert part.column("input_ids").values.tolist() == ids[64:96].tolist()
    assert plain(chosen) == plain([rows[5], rows[4]]) == plain(rows.take(np.arange(len(rows)) // 2 == 2))[::-1]
    assert plain(part) == plain(rows)[4:6]
    assert [sum(row.fields["pieces"]) for row in rows] == [16] * len(rows)
    assert type(rows[0].fields["pieces"]) is list
    assert plain(rows[:1] + rows[7:8]) == plain([rows[0], rows[7]])
    assert len(rows.take([])) == 0


def test_a_row_that_is_changed_after_it_was_taken_from_a_block_stays_changed():
    (rows, *_) = blocks_seen()
    for row in rows:
        row.fields["input_ids"] = row.fields["input_ids"][:2]
    rows.pop()
    assert rows.column("input_ids").offsets.tolist() == list(range(0, 2 * len(rows) + 1, 2))


def test_a_row_that_is_changed_through_a_slice_stays_changed():
    (rows, *_) = blocks_seen()
    for row in rows[1:]:
        row.fields["loss"] = np.zeros(16, bool)
    assert rows.loss().sum() == 16


def test_slips_with_a_block_are_refused():
    rows = blocks_seen()[0].take(range(4))
    ids, offsets = rows.column("input_ids")
    for slip, words in [
        (lambda: rows.take([1, 0, 0, 1]), "0 or 1 for each row"),
        (lambda: rows.take([True, False]), "a flag for each of the 4"),
        (lambda: rows.column("ids"), "fields .'input_ids', 'pieces'"),
        (lambda: rows.with_column("input_ids", ids / 2, offsets), "whole numbers"),
        (lambda: rows.with_column("loss", np.where(ids % 2, ids, -100), offsets).loss(), "has -100 among"),
        (lambda: rows.with_column("loss", ids * 0 + 0.5, offsets).loss(), "has 0.5 among"),
        (lambda: Rows([Row({"image": np.ones((2, 3))}, [])]).column("image"), "not flat"),
    ]:
        with pytest.raises(SchemaError, match=words):
            slip()
    assert rows.with_column("loss", ids % 2, offsets).loss().tolist() == (ids % 2 == 1).tolist()


@pytest.mark.parametrize("offsets", [[0, 5], [0, 2, 4], [1, 2, 5], [0, 6, 5]])
def test_a_column_that_does_not_fit_is_refused(offsets):
    with pytest.raises(SchemaError, match="with_column needs"):
        blocks_seen()[0][:2].with_column("loss", np.ones(5, bool), offsets)


class NoLossOnOdd(nodes.Map):
    takes = gives = Rows

    def apply(self, rows):
        ids, offsets = rows.column("input_ids")
        return rows.with_column("loss", rows.loss() & (ids % 2 == 0), offsets)


class NoLossOnOddByRow(nodes.Map):
    takes = gives = Row

    def apply(self, row):
        ids = row.fields["input_ids"]
        return row.with_fields(row.fields | {"loss": row.fields.get("loss", True) & (ids % 2 == 0)})


class DropSome(nodes.Map):
    takes = gives = Rows

    def apply(self, rows):
        kept = nodes.random_for(rows, 0, "drop")[:, 0] < 0.7
        nodes.count("dropped/by_chance", np.count_nonzero(~kept))
        return rows.take(kept)


class DropLate(DropSome):
    after_mix = True


CHATS = [
    {"id": n, "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]}
    for n, text in enumerate(sentences(200, longest=4))
]


@pytest.mark.parametrize("packing", [None, "best_fit"])
@pytest.mark.parametrize("before", [[], [NoLossOnOddByRow.step()]])
def test_a_step_on_rows_gives_what_one_on_each_row_does(packing, before):
    make = partial(graphs.sft, CHATS, tokenizer=tokenizer(), seq_len=128, batch_size=4, packing=packing)
    found = take(make(steps=[*before, NoLossOnOdd.step()]))
    assert found == take(make(steps=[NoLossOnOddByRow.step()])) != take(make())


@pytest.mark.parametrize("steps", [[DropSome], [NoLossOnOddByRow, DropSome, NoLossOnOdd], [DropLate]])
@pytest.mark.parametrize("repeat", [False, True])
def test_a_step_on_rows_may_drop_and_count_and_resumes_exactly(steps, repeat):
    make = partial(pretrain, DOCUMENTS[:120], steps=[step.step() for step in steps], repeat=repeat, shuffle_window=900)
    check_resume(make, steps=14)
    check_layouts(make, [(2, 2), (3, 1)])
    if not repeat:
        take(loader := make())
        rows = sum(len(batch["input_ids"]) for batch in take(make()))
        all_rows = sum(len(batch["input_ids"]) for batch in take(make(steps=[])))
        assert 0 < loader.stats()["counts"]["dropped/by_chance"] == all_rows - rows


def test_random_numbers_for_a_block_are_those_for_its_rows():
    rows = blocks_seen()[0][:9]
    assert nodes.random_for(rows, 1, "a", 3).tolist() == [nodes.random_for(row, 1, "a", 3).tolist() for row in rows]


def test_a_step_on_rows_keeps_seq_len_from_changing():
    make = partial(pretrain, DOCUMENTS, steps=[NoLossOnOdd.step()], repeat=True, allow_changes=["seq_len"])
    take(first := make(), 2)
    with pytest.raises(StateError, match=r"seq_len can change only.* NoLossOnOdd"):
        make(seq_len=32).load_state_dict(first.state_dict())


def test_a_step_on_rows_that_gives_something_else_is_named():
    wrong = type("Wrong", (DropSome,), {"apply": lambda self, rows: Rows([1, 2])})
    with pytest.raises(SchemaError, match=r"Wrong gave a Rows .* int, which is no Row"):
        take(pretrain(DOCUMENTS, steps=[wrong.step()]), 1)


def story_of(make, steps=90):
    """Each batch with the counts and the state after it, and the error that ends them."""
    story = []
    with make() as loader:
        try:
            for batch in islice(loader, steps):
                assert batch.info.num_targets == (batch["labels"][:, 1:] != -100).sum()
                story.append([plain(batch), loader.stats() | {"wait_seconds": 0}, loader.state_dict()])
        except (RecordError, SchemaError) as error:
            story.append(str(error))
    return story


class Counted(nodes.Map):
    takes = gives = Row

    def apply(self, row):
        nodes.count("odd", row.fields["input_ids"][0] % 2)
        return row


@pytest.mark.parametrize("steps", [[], [Counted.step()]])
@pytest.mark.parametrize("errors", [{}, {"on_error": "skip", "max_errors": 100}, {"on_error": "skip", "max_errors": 2}])
@pytest.mark.parametrize(
    "layout",
    [
        {"repeat": False},
        {"repeat": False, "rank": 1, "world_size": 3, "batch_size": 1},
        {"repeat": True, "lanes": 4},
        {"weights": True, "lanes": 4, "rank": 1, "world_size": 2, "batch_size": 2},
    ],
)
def test_runs_of_many_steps_tell_the_story_of_runs_of_one(tmp_path, monkeypatch, layout, errors, steps):
    data, layout = {}, dict(layout)
    weight = layout.pop("weights", None) and 1
    for name, first in ("a", 1), ("b", 100_000):
        lines = [json.dumps(record) for record in unique_documents(500, first)]
        lines[260::40] = ["{broken"] * 6
        lines[5::50] = ['{"input_ids": []}'] * 10
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        data[name] = {"data": path, "weight": weight}
    make = partial(pretrain, data, shuffle_window=800, steps=steps, **layout, **errors)
    story = story_of(make)
    monkeypatch.setattr(mix, "_MOST_STEPS", 1)
    assert story == story_of(make)
    assert len(story) > 3
    assert isinstance(story[-1], str) == (errors.get("max_errors") != 100)


@pytest.mark.parametrize("steps", [[NoLossOnOddByRow, NoLossOnOdd], [DropLate]])
def test_a_step_on_rows_resumes_from_the_last_batch_before_an_error(tmp_path, steps):
    path = write_jsonl(tmp_path / "a.jsonl", [*DOCUMENTS[:300], {"input_ids": "bad"}, *DOCUMENTS[300:]])
    make = partial(pretrain, path, shuffle_window=900, repeat=False, batch_size=1, steps=[s.step() for s in steps])
    *story, error = story_of(make, 1000)
    assert "line 301" in error
    (loader := make(on_error="skip")).load_state_dict(story[-1][2])
    assert take(loader) == take(make(on_error="skip"))[len(story) :]


@pytest.mark.parametrize("isolate", [True, False])
def test_targets_are_counted_rightly_where_a_step_has_trimmed_all(isolate):
    class Trim(nodes.Map):
        takes = gives = Row

        def apply(self, row):
            ids, pieces = row.fields["input_ids"], row.fields["pieces"]
            if ids[0] % 3:
                return row.with_fields({"input_ids": ids, "pieces": [0, *pieces, 0]})
            return row.with_fields({"input_ids": ids[:0], "pieces": [0]})

    with pretrain(DOCUMENTS, steps=[Trim.step()], isolate=isolate) as loader:
        batches = list(islice(loader, 20))
    targets = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    assert [batch.info.num_targets for batch in batches] == targets
    assert loader.stats()["sources"]["data"]["targets"] == sum(targets)


def test_a_malformed_row_costs_no_batch_before_its_own():
    class Spoil(nodes.Map):
        takes = gives = Row

        def apply(self, row):
            return row.with_fields(row.fields | {"pieces": [3]}) if row.fields["input_ids"][0] == 16 * 90 + 1 else row

    story = story_of(partial(pretrain, DOCUMENTS, steps=[Spoil.step()], repeat=False, shuffle=False))
    assert len(story) - 1 == 90 // 4
    assert '"pieces" add up' in story[-1]


def test_sources_with_and_without_loss_flags_share_a_batch(tmp_path):
    flagged = [one | {"loss_mask": [token % 2 for token in one["input_ids"]]} for one in unique_documents(300, 50_000)]
    data = {
        "a": {"data": DOCUMENTS, "weight": 1},
        "b": {"data": write_jsonl(tmp_path / "b.jsonl", flagged), "weight": 1},
    }
    with pretrain(data, isolate=False) as loader:
        batches = list(islice(loader, 30))
    for batch in batches:
        ids = batch["input_ids"]
        assert (batch["labels"] == ids.masked_fill((ids >= 50_000) & (ids % 2 == 0), -100)).all()
        assert batch.info.num_targets == (batch["labels"][:, 1:] != -100).sum()
    by_source = [source["targets"] for source in loader.stats()["sources"].values()]
    assert sum(by_source) == sum(batch.info.num_targets for batch in batches)


@pytest.mark.parametrize("data", [DOCUMENTS, {"a": {"data": DOCUMENTS}, "b": {"data": DOCUMENTS}}])
def test_a_batch_that_is_kept_holds_no_block_of_tokens_and_can_be_copied(monkeypatch, data):
    blocks, cut = [], nodes.ConcatPack.cut

    def watched(node, items: list[Documents], skip, last):
        rows, used = cut(node, items, skip, last)
        blocks.extend(weakref.ref(view if view.base is None else view.base) for view in rows.views("input_ids"))
        return rows, used

    monkeypatch.setattr(nodes.ConcatPack, "cut", watched)
    with pretrain(data, repeat=True, lanes=1, shuffle_window=900) as loader:
        batches = list(islice(loader, 200))
        gc.collect()
        assert not any(block() is not None for block in blocks[:100])
        assert batches[-1].info.after == loader.position
    for clone in pickle.loads(pickle.dumps(batches[9])), copy.deepcopy(batches[9]):
        assert plain(clone) == plain(batches[9])
        assert clone.info.after == batches[9].info.after != batches[10].info.after
