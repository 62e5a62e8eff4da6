"""States that were saved under another reading, or by calls that today's loader spells in another way."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from itertools import islice

import pytest
import torch
from helpers import VECTORS, change_geometry, take, tokenizer, write_jsonl
from released.cases import CASES, DIRTY, IDLE
from released.data import PINS, TRAINING, marked, pinned
from released.runs import GLOBAL_BATCH, Trained, after_resuming, digest_of, on_ranks

from tokenloom import graphs, nodes
from tokenloom.graphs.state import resume, saved
from tokenloom.graphs.state.equivalents import take_steps_from
from tokenloom.graphs.state.fingerprint import defaults_of, differences
from tokenloom.nodes.tasks.focused import held
from tokenloom.schemas import OptionError, StateError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.position import Position
from tokenloom.schemas.state import READING
from tokenloom.tools import state as states
from tokenloom.tools.inspect import inspect
from tokenloom.tools.prepare import prepare

pytestmark = pytest.mark.filterwarnings("ignore:With lanes=")


def dirty_pins(name):
    return json.loads((PINS / "dirty" / f"{name}.json").read_bytes())


def rest_of_epoch(loader):
    with loader:
        for batch in loader:
            yield batch
            if not loader.finite and loader.stats()["sources"]["data"]["epochs"] >= 1:
                return


def files_in(batches):
    """Below the folder that was named."""
    return {at.file.partition("splits/")[2] for batch in batches for row in batch.info.origins for at in row}


def rows_by_record(batches):
    """The targets of each chat."""
    return {
        row[0].position: labels[labels >= 0].tolist()
        for batch in batches
        for row, labels in zip(batch.info.origins, batch["labels"], strict=True)
    }


# A row may lie in two blocks of 320 records. Lines make larger blocks, and some packers hold many rows.
MOST_REPEATED = {name: 640 for name in DIRTY if not re.search("cr_|packed|best_fit|grouped", name)}
BACK_TO = dict.fromkeys(DIRTY, "block") | {"cr_lines_in_a_window": "shuffle window", "cr_lines_in_splits": "epoch"}


@pytest.mark.parametrize("name", DIRTY)
def test_a_run_that_read_wrongly_goes_on_rightly_and_loses_nothing(maker, caplog, name):
    wanted = {number for number in TRAINING if number % 5 or "chats" not in name}
    for pin in dirty_pins(name):
        loader = maker(name)(batch_size=GLOBAL_BATCH)
        loader.load_state_dict(pin["state"])
        trained = Trained(DIRTY[name].graph == "focused", pin["ends"])
        for batch in rest_of_epoch(loader):
            trained.add(batch)
            assert not any("test" in name for name in files_in([batch]))
        before = {number for number in TRAINING if int(pin["seen"], 16) >> number & 1}
        assert wanted - before <= set(trained.numbers)
        # One mark may have begun before the state.
        assert len(set(trained.numbers) - wanted) <= len(list(filter(None, pin["ends"].values())))
        assert len(before & set(trained.numbers)) <= MOST_REPEATED.get(name, len(before))
        assert ("dropped/other_split" in loader.stats()["counts"]) == name.startswith("splits")
    assert "goes on with today's reading" in caplog.text
    assert re.search(rf"goes back to the start of its {BACK_TO[name]}\. .*\d.* repeat", caplog.text)


def test_the_log_says_how_many_rows_repeat(maker, caplog):
    """The chats that are now dropped were among them."""
    pin = dirty_pins("marked_chats")[1]
    (loader := maker("marked_chats")(batch_size=GLOBAL_BATCH)).load_state_dict(pin["state"])
    repeated = sum(int(pin["seen"], 16) >> number & 1 for number in trained_by(loader).numbers)
    assert repeated == pytest.approx(0.8 * int(re.search(r"About (\d+) rows", caplog.text)[1]), rel=0.1)


def test_the_chats_of_an_old_run_have_todays_targets(maker):
    make = maker("marked_chats", batch_size=GLOBAL_BATCH)
    (loader := make()).load_state_dict(dirty_pins("marked_chats")[0]["state"])
    found = rows_by_record(rest_of_epoch(loader))
    assert len(found) > 1000 and found.items() <= rows_by_record(rest_of_epoch(make())).items()


@pytest.mark.parametrize(("name", "wrong"), [("spaced_csv", " #"), ("cr_lines", "\r"), ("empty_documents", "<s></s>")])
def test_the_texts_of_an_old_run_are_read_as_today(maker, name, wrong):
    (loader := maker(name)(batch_size=GLOBAL_BATCH)).load_state_dict(dirty_pins(name)[0]["state"])
    text = tokenizer().decode(torch.cat([batch["input_ids"].flatten() for batch in rest_of_epoch(loader)]))
    assert text.count("#") > 1000 and wrong not in text


@pytest.mark.parametrize("name", ["splits", "splits_endless", "splits_indexed", "splits_doc_aware", "marked_chats"])
def test_a_migrated_state_resumes_exactly_and_stays_off_the_other_splits(maker, caplog, name):
    ranks = on_ranks(maker(name), 2)
    for loader in ranks:
        loader.load_state_dict(dirty_pins(name)[1]["state"])
    state = graphs.merge_states(loader.state_dict() for loader in ranks)
    caplog.clear()
    assert after_resuming(maker(name), state) == [digest_of(loader, 2) for loader in ranks]
    (loader := maker(name)(batch_size=GLOBAL_BATCH)).load_state_dict(state)
    assert "today's reading" not in caplog.text and "goes back" not in caplog.text
    assert not any("test" in name for _ in range(2) for name in files_in(rest_of_epoch(loader)))


def test_a_pattern_keeps_every_split_of_an_old_run(maker):
    loader = maker(DIRTY["splits"]._replace(data="dirty/splits/**"))(batch_size=GLOBAL_BATCH)
    loader.load_state_dict(dirty_pins("splits")[0]["state"])
    assert files_in(rest_of_epoch(loader)) == {"train.jsonl", "test.jsonl"}


def test_an_old_run_may_name_the_split_that_today_needs_naming(maker):
    loader = maker("splits", dataset_split="test")(batch_size=GLOBAL_BATCH)
    loader.load_state_dict(dirty_pins("splits")[0]["state"])
    assert files_in(rest_of_epoch(loader)) == {"test.jsonl"}


def test_an_old_run_of_mlm_keeps_its_rows_and_gets_a_target_in_each(maker):
    state = pinned(1, "mlm")["resumes"][0]["state"]
    (loader := maker("mlm")(batch_size=GLOBAL_BATCH)).load_state_dict(state)
    assert all((batch["labels"] >= 0).any(1).all() for batch in islice(loader, 60))
    loader.close()
    (later := maker("mlm")(batch_size=GLOBAL_BATCH)).load_state_dict(pinned(1, "mlm")["resumes"][1]["state"])
    assert take(loader, 2) == take(later, 2)


@pytest.mark.parametrize("name", IDLE)
def test_an_option_that_is_now_refused_is_left_out_and_the_state_loads(maker, name):
    (case, idle), pin = IDLE[name], json.loads((PINS / "idle_options.json").read_bytes())[name]
    with pytest.raises(OptionError, match="Leave it out"):
        maker(case._replace(options=case.options | idle))(batch_size=1)
    assert after_resuming(maker(case), pin["state"]) == pin["batches"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("text_paragraphs", {"text_unit": "line"}, "text_unit was 'paragraph'"),
        ("holdout", {"holdout": 0}, "holdout was 100"),
        ("gz", {"seed": 0}, "seed was 11"),
        ("hooks", {"seq_len": 64}, "seq_len was 32"),
        ("hooks", {"steps": CASES["hooks_plain"].options["steps"]}, "other nodes"),
        ("hooks_plain", {"seed": 1}, "seed was 11"),
    ],
)
def test_an_old_state_still_refuses_another_stream(maker, name, change, cause):
    loader = maker(name, **change)(batch_size=GLOBAL_BATCH)
    before = loader.state_dict()
    with pytest.raises(StateError, match=cause):
        loader.load_state_dict(pinned(1, name)["resumes"][0]["state"])
    assert loader.state_dict() == before


@pytest.mark.parametrize("release", [1, 2])
def test_a_step_that_is_not_told_the_key_of_its_hook_starts_its_window_again(maker, caplog, release):
    def records_after(steps, batches):
        (loader := maker("hooks", steps=steps)(batch_size=GLOBAL_BATCH)).load_state_dict(state)
        with loader:
            rows = [row for batch in islice(loader, batches) for row in batch.info.origins]
        return {(at.file, at.position) for row in rows for at in row}

    state, steps = pinned(release, "hooks")["resumes"][0]["state"], CASES["hooks"].options["steps"]()
    wanted = records_after(steps, 16)
    assert "goes back to" not in caplog.text
    assert wanted <= records_after([steps[0], nodes.BestFitPack.step(), *steps[2:]], 50)
    assert "goes back to the start of its block" in caplog.text


def test_hooks_may_have_had_their_own_options_and_encoder(maker):
    pin = pinned(2, "hooks_plain")["resumes"][0]
    header = saved.read_header(pin["state"])
    header.fingerprint.graph, header.fingerprint.tokenizer = "Mine", None
    assembly = maker("hooks_plain")(batch_size=1).assembly
    take_steps_from(assembly, header)
    assert not list(
        differences(header.fingerprint, assembly.fingerprint, (), defaults_of(assembly.chains.options), 0, {})
    )


def test_an_old_run_is_validated_on_the_holdout_that_it_keeps(tmp_path, caplog):
    """The first release listed a folder as the pattern does."""
    for split in "train", "test":
        write_marked(tmp_path / split)
    make = partial(graphs.pretrain, tokenizer=tokenizer(), seq_len=32, batch_size=8, holdout=0.2, repeat=False)
    header = saved.read_header(make(tmp_path / "**").state_dict())
    header.fingerprint.sources["data"].whole_folders = True
    (loader := make(tmp_path)).load_state_dict(
        saved.write_state(Position.start([0]), 1, header.fingerprint, {}, Geometry())
    )
    assert "this loader's validation()" in caplog.text
    trained, held_out = (
        {(at.file, at.position) for batch in one for row in batch.info.origins for at in row if "/train/" in at.file}
        for one in (loader, loader.validation()["data"])
    )
    assert len(trained | held_out) == len(trained) + len(held_out) == len(TRAINING) and held_out


def test_a_state_of_steps_takes_no_further_step_for_a_hook(maker):
    steps = [*CASES["own_steps"].options["steps"](), *CASES["added_step"].options["steps"]()]
    with pytest.raises(StateError, match="steps was"):
        maker("own_steps", steps=steps)(batch_size=1).load_state_dict(pinned(2, "own_steps")["resumes"][0]["state"])


@pytest.mark.parametrize("release", [1, 2])
def test_the_commands_take_an_old_state(maker, release):
    state, make = pinned(release, "mix")["resumes"][0]["state"], maker("mix", batch_size=GLOBAL_BATCH)
    assert states.check(state, make()) is None
    (loader := make()).load_state_dict(state)
    assert inspect(make(), state=state, step=41).batches == inspect(loader, step=41).batches
    assert (inspect(make(), step=41).batches == inspect(loader, step=41).batches) == (release == 2)


@pytest.fixture
def raise_the_reading(monkeypatch):
    def call():
        for module in resume, saved:
            monkeypatch.setattr(module, "READING", READING + 1)

    return call


def write_marked(folder):
    return write_jsonl(folder / "a.jsonl", [{"text": text, "n": n} for n, text in enumerate(marked(TRAINING))])


def trained_by(loader, steps=None, ends=None):
    trained = Trained(False, ends)
    for batch in islice(rest_of_epoch(loader), steps):
        trained.add(batch)
    loader.close()
    return trained


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"packing": "best_fit"}, {"repeats": 2}])
def test_a_correction_needs_only_a_higher_number(tmp_path, monkeypatch, caplog, raise_the_reading, options):
    """A filter stands for the correction, since a state does not know of it either."""
    change_geometry(monkeypatch, block_bytes=2000, shuffled_block_bytes=2000, best_fit_rows=8)
    make = partial(graphs.pretrain, write_marked(tmp_path), tokenizer=tokenizer(), seq_len=32, batch_size=8, **options)
    before = trained_by(old := make(repeat=False), 40)
    corrected = partial(make, repeat=False, filter=lambda record: record["n"] % 3)
    with pytest.raises(StateError, match="not what it was"):
        (loader := corrected()).load_state_dict(old.state_dict())
        loader.verify()
    raise_the_reading()
    (loader := corrected()).load_state_dict(old.state_dict())
    after = trained_by(loader, ends=before.ends).numbers
    times = Counter(number for number in before.numbers + after if number % 3)
    passes = options.get("repeats", 1)
    assert len(times) == 1333 and min(times.values()) == passes and times.total() < 1333 * passes + 50
    assert "start of its block" in caplog.text


@pytest.mark.parametrize("repeat", [False, True])
def test_a_correction_that_finds_other_records_goes_back_to_the_window(tmp_path, caplog, raise_the_reading, repeat):
    """The file keeps its size, and each tenth line of it, which was blank, becomes a record."""
    lines = [json.dumps({"text": text, "meta": "x" * 1500}) for text in marked(TRAINING)]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(line if number % 10 else " " * len(line) for number, line in enumerate(lines)))
    options = {"seq_len": 32, "batch_size": 8, "shuffle_window": 1 << 20, "repeat": repeat, "lanes": 1}
    make = partial(graphs.pretrain, path, tokenizer=tokenizer(), **options)
    before = trained_by(old := make(), 60)
    path.write_text("\n".join(lines))
    raise_the_reading()
    (loader := make()).load_state_dict(old.state_dict())
    after = trained_by(loader, ends=before.ends).numbers
    assert {number for number in TRAINING if number % 10} <= {*before.numbers, *after}
    assert len(set(before.numbers) & set(after)) < 650 < len(before.numbers)
    assert "start of its shuffle window" in caplog.text


def test_a_long_document_in_a_slot_starts_again(tmp_path, monkeypatch, caplog, raise_the_reading):
    monkeypatch.setattr(held, "_MOST_WRITTEN", 10)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "stone maple " * 50}] * 2)
    make = partial(graphs.focused, path, tokenizer=tokenizer(), seq_len=8, batch_size=2, packing="doc_aware")
    take(old := make(), 3)
    raise_the_reading()
    corrected = partial(make, transform=lambda record: {"text": "river " + record["text"]})
    (loader := corrected()).load_state_dict(old.state_dict())
    assert take(loader, 1)[0]["input_tokens"] == take(corrected(), 1)[0]["input_tokens"]
    assert "Its first 24 tokens repeat" in caplog.text


def test_a_state_of_a_later_reading_is_refused(monkeypatch):
    loader = graphs.pretrain([{"input_ids": [1, 2]}], seq_len=2, batch_size=1)
    monkeypatch.setattr(saved, "READING", READING - 1)
    with pytest.raises(StateError, match="later tokenloom"):
        loader.load_state_dict(loader.state_dict())


def test_prepare_goes_on_only_under_the_same_reading(tmp_path):
    call = partial(prepare, "pretrain", write_marked(tmp_path), tokenizer=VECTORS / "tokenizer", workers=0)
    counts = call(out=tmp_path / "out")
    assert call(out=tmp_path / "out") == counts
    with pytest.raises(OptionError, match=r"another release.*still opens"):
        call(out=shutil.copytree(PINS / "prepared" / "pretrain", tmp_path / "old"))
