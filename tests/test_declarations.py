"""The builder knows of a step only what its class declares, so a subclass is as good as its base."""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import (
    ROOT,
    change_geometry,
    check_resume,
    plain,
    sentences,
    take,
    tokenizer,
    unique_documents,
    write_jsonl,
)

from tokenloom import graphs, nodes
from tokenloom.graphs.testing import run_ranks
from tokenloom.nodes.tasks.focused import held
from tokenloom.schemas import Batch, Documents, OptionError, Records, Row, SchemaError, StateError
from tokenloom.schemas.batch import BatchInfo

PRETRAIN = [nodes.Tokenize, nodes.ConcatPack, nodes.LabelPacked]


def bare(base):
    return type("Mine", (base,), {})


def with_a_keyword(base):
    def init(self, source, *arguments, flavour="plain", **keywords):
        base.__init__(self, source, *arguments, **keywords)

    return type("Mine", (base,), {"__init__": init})


def naming_few(base):
    """Its constructor has only what it must, and a declaration of its own."""

    class Tokenizer(nodes.Tokenize):
        def __init__(self, source, encoder=None):
            super().__init__(source, encoder)

    class Slots(nodes.SlotPack):
        def __init__(self, source, seq_len, global_batch, slot_rows=1):
            super().__init__(source, seq_len, global_batch, slot_rows)

    class Packer(base):
        def __init__(self, source, seq_len):
            super().__init__(source, seq_len)

    own = {nodes.Tokenize: Tokenizer, nodes.SlotPack: Slots}.get(base, Packer)
    return type("Mine", (own,), {"declare": classmethod(lambda cls: nodes.Declaration(fingerprint={"edition": 1}))})


subclasses = pytest.mark.parametrize("subclass", [bare, with_a_keyword, naming_few])


def build(data, *kinds, **options):
    steps = [kind.step() if isinstance(kind, type) else kind for kind in kinds]
    return graphs.build(data, steps=steps, **{"seq_len": 16, "batch_size": 2, "workers": 0, "prefetch": 0} | options)


def tokens_of(batches):
    return [token for batch in batches for row in batch["input_ids"] for token in row if token]


def resumed_with_longer_rows(packer):
    make = partial(build, unique_documents(60), nodes.Tokenize, packer, nodes.LabelPacked, allow_changes="seq_len")
    short, long = make(seq_len=5), make(seq_len=16)
    batches = take(short, 3)
    long.load_state_dict(short.state_dict())
    return tokens_of(batches + take(long)), tokens_of(take(make()))


@subclasses
def test_a_subclass_of_concat_pack_goes_on_at_another_length(subclass):
    found, whole = resumed_with_longer_rows(subclass(nodes.ConcatPack))
    assert found == whole


def test_a_packer_with_its_own_cut_changes_length_only_if_its_rows_stay_in_place():
    class Noting(nodes.ConcatPack):
        def cut(self, items, skip, last):
            rows, used = super().cut(items, skip, last)
            return [row.with_fields(row.fields | {"id": 7}) for row in rows], used

    class Backwards(nodes.ConcatPack):
        def cut(self, items, skip, last):
            rows, used = super().cut(items, skip, last)
            return rows[::-1], used

    found, whole = resumed_with_longer_rows(Noting)
    assert found == whole
    with pytest.raises(StateError, match="Backwards leaves out or moves rows"):
        resumed_with_longer_rows(Backwards)


@subclasses
@pytest.mark.parametrize("packer", [nodes.ConcatPack, nodes.BestFitPack])
def test_a_subclass_of_a_packer_has_the_same_plan(tmp_path, subclass, packer):
    path = write_jsonl(tmp_path / "a.jsonl", unique_documents(90))
    plans = [build(path, nodes.Tokenize, kind, nodes.LabelPacked).plan() for kind in (packer, subclass(packer))]
    assert plans[0] == plans[1]


@subclasses
def test_a_subclass_of_tokenize_keeps_a_small_source_in_memory(tmp_path, subclass):
    def counted(record):
        calls[record["input_ids"][0]] += 1
        return record

    path, calls = write_jsonl(tmp_path / "a.jsonl", unique_documents(9)), Counter()
    loader = build(path, subclass(nodes.Tokenize), *PRETRAIN[1:], repeat=True, transform=counted, batch_size=64)
    assert take(loader, 2) == take(build(path, *PRETRAIN, repeat=True, batch_size=64), 2)
    assert loader.stats()["sources"]["data"]["epochs"] > 25 and max(calls.values()) <= 6


@pytest.mark.parametrize("method", ["apply", "run"])
@pytest.mark.parametrize("listed", [None, ("first",)])
def test_a_tokenizer_with_a_method_of_its_own_runs_in_every_epoch_and_gets_its_fields(tmp_path, method, listed):
    def dated(self, item):
        assert ("unread" in item.values[0]) == (listed is None)
        block = getattr(nodes.Tokenize, method)(self, item)
        return block.with_ids([ids * 0 + item.values[0]["first"] + block.epoch for ids in block.split()])

    def declare(cls):
        return nodes.Declaration(reading=listed and nodes.Reading(fields=listed))

    path = write_jsonl(tmp_path / "a.jsonl", [record | {"first": 5, "unread": 0} for record in unique_documents(3)])
    own = type("Dated", (nodes.Tokenize,), {method: dated, "declare": classmethod(declare)})
    assert {5, 6, 7, 8} <= set(tokens_of(take(build(path, own, *PRETRAIN[1:], repeat=True), 6)))


@subclasses
def test_a_subclass_of_tokenize_reads_and_checks_as_its_base(tmp_path, subclass):
    make = partial(build, tokenizer=tokenizer())
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"stone {tokenizer().eos_token}", "other": 1}] * 4)
    own = make(path, subclass(nodes.Tokenize), *PRETRAIN[1:])
    assert "other" not in own.sources["data"].reading.fields
    with pytest.raises(OptionError, match="spell a special token"):
        take(own)


@subclasses
def test_a_subclass_of_slot_pack_has_the_same_rows_and_state(tmp_path, monkeypatch, subclass):
    def make(packer, **layout):
        steps = nodes.TokenizeFields, nodes.AsRows, packer.step(slot_rows=2), nodes.ShiftTargets
        return build(mix, *steps, **{"tokenizer": tokenizer(), "repeat": True, "lanes": 2, "batch_size": 4} | layout)

    monkeypatch.setattr(held, "_MOST_WRITTEN", 10)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in sentences(30, longest=90)])
    mix = {"a": {"data": path, "weight": 3}, "b": {"data": path, "weight": 1}}
    own, base = (partial(make, kind) for kind in (subclass(nodes.SlotPack), nodes.SlotPack))
    (rows, state), (expected, _) = run_ranks(own, 2, 2, 3), run_ranks(base, 2, 2, 3)
    assert plain(rows) == plain(expected)
    assert '"slots":[[{' in state["lane_0"] and "chunks" not in state["lane_0"]
    check_resume(own, 3)
    with pytest.raises(StateError, match="the global batch size was 4 and is 8"):
        own(batch_size=8).load_state_dict(state)


def test_no_step_is_named_in_the_core():
    bases = {"Map", "Window", "Collate", "Declaration", "Reading", "Encoder"}
    names = re.compile(rf"\b({'|'.join(name for name in nodes.__all__ if name[0].isupper())})\b")
    folders = "graphs/builder", "graphs/run", "graphs/state", "graphs/plan", "nodes/core"
    files = [file for folder in folders for file in (ROOT / folder).glob("*.py")]
    imported = [line for file in files for line in file.read_text().splitlines() if "import " in line]
    assert {name for line in imported for name in names.findall(line)} - bases == {"Shuffle"}


def test_a_constructor_runs_only_for_a_node_of_the_graph():
    class Watching(nodes.Map):
        takes = Documents

        def __init__(self, source):
            super().__init__(source)
            sources.append(type(source))

        def apply(self, item):
            return item

    sources = []
    take(build(unique_documents(9), *PRETRAIN, Watching))
    assert set(sources) == {nodes.Tokenize}


class Titles(nodes.Map):
    takes = gives = Records

    def __init__(self, source, field="title"):
        super().__init__(source)
        self.field = field

    @classmethod
    def declare(cls, field):
        return nodes.Declaration(reading=nodes.Reading(fields=(field,)), fingerprint={"edition": EDITION[0]})

    def apply(self, item):
        assert all("unread" not in record for record in item.values)
        return replace(item, values=[{"text": record[self.field]} for record in item.values])


EDITION = [1]


def test_a_step_declares_its_fields_and_its_fingerprint(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"name": text, "unread": 1} for text in sentences(9)])
    make = partial(build, path, tokenizer=tokenizer())
    loader = make(Titles, *PRETRAIN, field="name")
    assert take(loader) == take(make(*PRETRAIN, text_field="name"))
    monkeypatch.setitem(globals(), "EDITION", [2])
    with pytest.raises(StateError, match="edition was 1 and is 2"):
        make(Titles, *PRETRAIN, field="name").load_state_dict(loader.state_dict())


def test_a_kept_value_is_worked_out_once_for_a_run():
    class Scaled(nodes.Map):
        takes = gives = Batch

        def __init__(self, source, kept):
            super().__init__(source)
            self.kept = kept

        @classmethod
        def declare(cls):
            return nodes.Declaration(keeps={"records": count_records})

        def apply(self, item):
            return Batch.of(item | {"records": self.kept.get("records")}, item.info)

    def count_records(sources, records_of):
        calls.append(None)
        return sum(len(block.values) for source in sources.values() for block in records_of(source))

    calls, (first, second) = [], (build(unique_documents(30), *PRETRAIN, Scaled) for _ in "ab")
    assert [batch["records"] for batch in take(first, 2)] == [30, 30]
    second.load_state_dict(first.state_dict())
    assert (take(second, 1)[0]["records"], len(calls)) == (30, 1)


def test_what_the_builder_cannot_see_is_refused():
    class OfTitles(nodes.Tokenize):
        def __init__(self, source, encoder):
            super().__init__(source, encoder, text_field="title")

    class Unframed(nodes.Tokenize):
        def __init__(self, source, encoder):
            super().__init__(source, encoder, add_eos=False)

    make = partial(build, [{"text": "stone", "title": "maple"}], tokenizer=tokenizer())
    with pytest.raises(OptionError, match=r"passes text_field='title' to its base.*OfTitles.step\(text_field="):
        make(OfTitles, *PRETRAIN[1:])
    assert take(make(Unframed, *PRETRAIN[1:])) == take(make(*PRETRAIN, add_eos=False))
    with pytest.raises(OptionError, match=r"sets rows_together.*nodes.Declaration"):
        make(nodes.Tokenize, type("Pairs", (nodes.ConcatPack,), {"rows_together": 2}), nodes.LabelPacked)
    with pytest.raises(OptionError, match="SlotPack has slot_rows='two'"):
        make(nodes.TokenizeFields, nodes.AsRows, nodes.SlotPack.step(slot_rows="two"), nodes.ShiftTargets)


def test_a_renamed_class_loads_its_states():
    old = type("Old", (nodes.ConcatPack,), {})
    state = build(unique_documents(9), nodes.Tokenize, old, nodes.LabelPacked).state_dict()
    make = partial(build, unique_documents(9), nodes.Tokenize)
    make(type("New", (nodes.ConcatPack,), {"saved_as": "Old"}), nodes.LabelPacked).load_state_dict(state)
    with pytest.raises(StateError, match="steps was"):
        make(type("New", (old,), {}), nodes.LabelPacked).load_state_dict(state)


def test_a_state_is_flat_however_many_nodes_a_chain_has():
    steps = nodes.Tokenize, nodes.ConcatPack, nodes.ShuffleRows.step(rows=3), nodes.LabelPacked
    take(loader := build(unique_documents(60), *steps), 2)
    marks = json.loads(loader.state_dict()["lane_0"])["cursors"]["data"]["marks"]
    assert len(marks) >= 3 and not any("source" in mark for mark in marks)


def test_a_window_of_ones_own_notices_other_data_without_being_told_how():
    class Halves(nodes.Window):
        takes, gives = Documents, Row

        def cut(self, blocks, skip, last):
            pairs = [pair for block in blocks for pair in zip(block.split(), block.origins, strict=True)]
            return [Row({"input_ids": ids[:4]}, [origin], 4) for ids, origin in pairs], len(blocks)

    def make(shift):
        def moved(record):
            return {"input_ids": [token + shift for token in record["input_ids"]]}

        return build(unique_documents(30), nodes.Tokenize, Halves.step(wanted=1), nodes.LabelPadded, transform=moved)

    take(first := make(0), 2)
    (other := make(1)).load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="not what it was"):
        take(other, 1)


def test_a_batch_that_has_lost_its_position_is_refused():
    class Anew(nodes.Map):
        takes = gives = Batch

        def apply(self, item):
            return Batch.of(item, BatchInfo(0, 0, 1, [False], [0], [None]))

    with pytest.raises(SchemaError, match="lacks the position"):
        take(build(unique_documents(9), *PRETRAIN, Anew))


class Cut(nodes.Window):
    """Rows of four tokens, with a slip of the kind that it is given."""

    takes, gives = Documents, Row

    def __init__(self, source, slip=None):
        super().__init__(source, 4)
        self.slip = slip

    def size(self, block):
        return len(block.ids)

    def cut(self, blocks, skip, last):
        block = Documents.join([blocks.pop(0) for _ in range(len(blocks))])
        ids, loss = block.ids[skip:], np.concatenate(block.split_loss())[skip:]
        used = len(ids) if last and self.slip != "last" else len(ids) // 4 * 4
        fields = [{"input_ids": ids[at : at + 4], "loss": loss[at : at + 4]} for at in range(0, used, 4)]
        fields = [{"input_ids": one["input_ids"]} for one in fields] if self.slip == "loss" else fields
        rows = [Row(one, block.origins[:1], len(one["input_ids"])) for one in fields]
        return rows, used + skip * (self.slip == "skip")


def test_the_slips_of_a_packer_are_refused_or_counted(tmp_path, monkeypatch):
    def run(slip):
        loader = build(path, nodes.Tokenize, Cut.step(slip=slip), nodes.LabelPadded, shuffle=False)
        return len(tokens_of(take(loader))), loader.stats()["counts"]

    change_geometry(monkeypatch, block_bytes=64)
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1] * 7, "loss_mask": [0, *[1] * 6]}] * 9)
    assert run(None) == (63, {})
    assert run("last") == (60, {"cut/left_in_window": 3})
    with pytest.raises(SchemaError, match="Count them from `skip`"):
        run("skip")
    with pytest.raises(SchemaError, match="left the documents' loss flags out"):
        run("loss")


def test_a_numpy_key_keeps_all_its_digits():
    key, make = 2**60 + 12345, partial(build, unique_documents(60), *PRETRAIN)
    assert take(make(nodes.ShuffleRows.step(rows=8, key=np.int64(key)))) == take(
        make(nodes.ShuffleRows.step(rows=8, key=key))
    )


def test_targets_are_unknown_where_a_mixin_lays_out_the_batch():
    class Fewer:
        def arrays(self, rows):
            arrays = super().arrays(rows)
            arrays["labels"][:, :5] = -100
            return arrays

    take(loader := build(unique_documents(9), *PRETRAIN[:2], type("Mine", (Fewer, nodes.LabelPacked), {})))
    assert loader.stats()["sources"]["data"]["targets"] is None


def test_a_load_does_not_make_the_batch_nodes_again():
    class Costly(nodes.Map):
        takes = gives = Batch

        def __init__(self, source, epoch_size: int | None):
            super().__init__(source)
            made.append(epoch_size)

        def apply(self, item):
            return item

    made = []
    batches = take(loader := build(unique_documents(30), *PRETRAIN, Costly), 1)
    loader.load_state_dict(loader.state_dict())
    loader.rewind()
    assert (take(loader, 1), made) == (batches, [None])
