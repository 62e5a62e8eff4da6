"""Graphs as lists of steps, with nodes of a user's own."""

import ast
import pydoc
import random
from functools import partial
from inspect import signature

import numpy as np
import pytest
import torchdata.nodes as stock
from every_graph import DATA, RECIPES
from helpers import ROOT, sentences, take, tokenizer, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.graphs.calls import GRAPHS
from tokenloom.graphs.recipe import loader_of
from tokenloom.graphs.testing import check_layouts, check_resume
from tokenloom.schemas import Batch, Documents, OptionError, Records, Row, SchemaError, StateError
from tokenloom.tools.inspect import inspect
from tokenloom.tools.prepare import prepare
from tokenloom.tools.validate import validate

PRETRAIN = [nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()]


@pytest.fixture(scope="module")
def encoder():
    return nodes.Encoder(tokenizer())


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl.zst", [{"text": text, "title": "maple"} for text in sentences(60)])


@pytest.fixture
def build(path, encoder):
    return partial(graphs.build, data=path, tokenizer=encoder, seq_len=16, batch_size=4, steps=PRETRAIN)


@pytest.fixture
def pretrain(path, encoder):
    return partial(graphs.pretrain, data=path, tokenizer=encoder, seq_len=16, batch_size=4)


class Reverse(nodes.Map):
    takes = gives = Documents

    def __init__(self, source, times=1, extra=None):
        super().__init__(source)
        self.times = times

    def apply(self, block):
        return block.with_ids([ids[:: (-1) ** self.times] for ids in block.split()])


def passing(schema):
    return type(f"On{schema.__name__}", (nodes.Map,), {"takes": schema, "apply": lambda self, item: item}).step()


class Shift(nodes.EachRow):
    """Draws a number for each row."""

    def __init__(self, source, seed):
        super().__init__(source)
        self.seed = seed

    def fields_of(self, row):
        by = int(nodes.random_for(row, self.seed, "shift")[0] * 8)
        return row.fields | {
            name: np.roll(row.fields[name], by) for name in row.fields.keys() & {"input_ids", "labels"}
        }


def nodes_in(loader):
    names = [line.split()[0] for line in repr(loader).splitlines()]
    return [name for name in reversed(names) if name not in ("Worker", "Lane", "Cursor", "Mix")]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"min_length": 9, "add_eos": False, "isolate": False}])
@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_three_steps_are_pretrain(build, pretrain, packing, options):
    steps = [PRETRAIN[0], (nodes.ConcatPack if packing == "concat" else nodes.BestFitPack).step(), PRETRAIN[2]]
    expected = take(pretrain(packing=packing, seed=3, **options), 6)
    assert take(build(steps=steps, repeat=True, seed=3, **options), 6) == expected


@pytest.mark.parametrize("name", RECIPES)
def test_each_prebuilt_graph_is_a_list_of_public_nodes_and_takes_one_more(name):
    loader = loader_of(RECIPES[name])
    own = loader.blueprint.own_steps(loader.options)
    assert {step.name for step in own} <= set(nodes.__all__)
    more = loader_of(RECIPES[name] | {"steps": [passing(Batch), passing(Row), passing(Records)]})
    assert take(more, 3) == take(loader, 3)
    assert {"OnBatch", "OnRow", "OnRecords"} <= set(nodes_in(more))


def test_the_prebuilt_graphs_import_no_private_node():
    for file in (ROOT / "graphs" / "prebuilt").glob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        assert [module for module in modules if module.startswith("tokenloom.nodes")] == []


def test_the_schemas_place_each_step(build, pretrain):
    added = [passing(Batch), Shift.step(), passing(Row), Reverse.step(), passing(Documents), passing(Records)]
    order = [
        "OnRecords",
        "Tokenize",
        "Reverse",
        "OnDocuments",
        "ConcatPack",
        "OnRow",
        "Batcher",
        "Shift",
        "LabelPacked",
        "OnBatch",
    ]
    assert nodes_in(pretrain(steps=added))[-len(order) :] == order
    assert nodes_in(build(steps=[*added, *PRETRAIN, nodes.BatchRows.step()]))[-len(order) :] == order


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (
            [PRETRAIN[0], PRETRAIN[2]],
            SchemaError,
            r"LabelPacked takes Step.*nowhere.*\(Records\) > Tokenize \(Documents\)",
        ),
        (PRETRAIN[:2], SchemaError, "must end with a Collate"),
        ([*PRETRAIN, nodes.BestFitPack.step()], SchemaError, "BestFitPack gives Row: .* the batcher"),
        ([nodes.Read.step(), *PRETRAIN], SchemaError, "Read comes before the records"),
        ([nodes.Decompress.step(), *PRETRAIN], SchemaError, "decompresses"),
        ([*PRETRAIN, nodes.Prefetch.step()], SchemaError, "Prefetch must say what it `takes`"),
        ([*PRETRAIN, Reverse], OptionError, r"Write each as Reverse.step\("),
        ([*PRETRAIN, nodes.ShuffleRows.step()], OptionError, "ShuffleRows needs rows"),
        ([*PRETRAIN, nodes.MaskTokens.step(mask_scheme="brt")], OptionError, "mask_scheme='brt'.*'always' or 'bert'"),
        ([*PRETRAIN, nodes.MaskTokens.step(mask_prob=15)], OptionError, "mask_prob=15"),
        ([*PRETRAIN, nodes.MaskTokens.step()], SchemaError, "LabelPacked cannot label rows with hidden tokens"),
        ([*PRETRAIN[:2], nodes.PlaceContexts.step()], SchemaError, "Put BuildContexts before it"),
        ([], OptionError, "needs steps"),
    ],
)
def test_steps_that_cannot_work_are_refused_when_built(build, steps, error, message):
    with pytest.raises(error, match=message):
        build(steps=steps)


def test_a_misspelt_keyword_is_refused_at_once():
    with pytest.raises(OptionError, match="Did you mean 'times'"):
        Reverse.step(time=2)


def test_a_source_has_its_own_options_and_none_goes_unused(build, path):
    mix = {"a": {"data": path, "text_field": "title"}, "b": {"data": path}}
    loader = build(data=mix)
    take(loader)
    tokens = {name: source["tokens"] for name, source in loader.stats()["sources"].items()}
    assert tokens["a"] == 60 * len([*tokenizer()("maple")["input_ids"], "eos"]) < tokens["b"]
    with pytest.raises(OptionError, match="Did you mean 'text_field'"):
        build(text_feld="title")
    with pytest.raises(OptionError, match="No step would use text_field"):
        build(text_field="title", steps=[nodes.Tokenize.step(text_field="text"), *PRETRAIN[1:]])
    with pytest.raises(OptionError, match="Source 'a' sets isolate"):
        build(data={"a": {"data": path, "isolate": False}})


def test_a_step_on_records_sees_every_field(pretrain):
    titled = nodes.Transform.step(function=lambda record: {"text": record["title"]})
    assert take(pretrain(steps=[titled]), 2) == take(pretrain(text_field="title"), 2)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ([], [Reverse.step()]),
        ([Reverse.step()], []),
        ([Reverse.step(times=1)], [Reverse.step(times=3)]),
        ([Reverse.step(extra=np.arange(500))], [Reverse.step(extra=np.arange(1, 501))]),
        ([Reverse.step(extra=partial(max, 1))], [Reverse.step(extra=partial(max, 2))]),
    ],
)
def test_a_state_knows_the_steps_and_their_keywords(pretrain, saved, loaded):
    state = pretrain(steps=saved).state_dict()
    pretrain(steps=saved).load_state_dict(state)
    with pytest.raises(StateError, match=r"steps was .*Reverse"):
        pretrain(steps=loaded).load_state_dict(state)


def test_a_step_that_ready_rows_would_pass_by_is_refused():
    with pytest.raises(OptionError, match="ready rows, which would pass by Reverse"):
        loader_of(RECIPES["context"] | {"steps": [Reverse.step()]})


def test_prepare_applies_steps_or_refuses_them(pretrain, tmp_path):
    options = {"shuffle": False, "repeat": False}
    reversing = pretrain(steps=[Reverse.step()], **options)
    prepare(reversing, out=tmp_path / "out", workers=0)
    stored = pretrain(data=tmp_path / "out", **options)
    assert [batch["input_ids"] for batch in take(stored)] == [batch["input_ids"] for batch in take(reversing)]
    with pytest.raises(OptionError, match="Shift comes after what prepare stores"):
        prepare(pretrain(steps=[Shift.step()]), out=tmp_path / "other", workers=0)


CONTEXTS = [
    nodes.Tokenize.step(),
    nodes.DocumentWindows.step(prev_len=6),
    nodes.BuildContexts.step(num_context=2, context_size=3),
    nodes.MaskTokens.step(mask_prob=0.4),
    Shift.step(),
    nodes.PlaceContexts.step(),
]


def test_contexts_and_masks_join_a_step_of_ones_own(build):
    make = partial(build, steps=CONTEXTS, seq_len=8, seed=5)
    batches = check_resume(make, 8)
    check_layouts(make)
    ids, labels = (np.array([row for batch in batches for row in batch[key]]) for key in ("input_ids", "labels"))
    assert ((ids == tokenizer().mask_token_id) == (labels != -100)).all()
    assert 0.3 < (labels != -100).mean() < 0.5
    assert np.shape(batches[0]["encoder_input_ids"]) == (4, 2, 3)
    assert batches != check_resume(partial(make, seed=6), 8)

    loader = make()
    report, view = validate(loader), inspect(loader, step=1)
    assert report.faults == []
    assert report.sources["data"].context_tokens == 6 * report.sources["data"].rows
    assert view.batches[0].targets == np.count_nonzero(np.array(batches[1]["labels"]) != -100)
    assert [part.name for part in view.batches[0].rows[0].parts] == ["context 1", "context 2", "decoder"]
    assert "label" in {span.kind for span in view.legend}
    assert validate("build", make.keywords["data"], **{k: v for k, v in make.keywords.items() if k != "data"}) == report


def test_the_masker_takes_the_loaders_seed_and_drops_into_context():
    masked = [
        take(
            loader_of(
                RECIPES["context"] | {"steps": [nodes.MaskTokens.step(mask_prob=0.5)], "shuffle": False, "seed": seed}
            ),
            2,
        )
        for seed in (1, 1, 2)
    ]
    assert masked[0] == masked[1]
    assert [batch["labels"] for batch in masked[0]] != [batch["labels"] for batch in masked[2]]


def test_chat_steps_are_sft():
    options = {"tokenizer": tokenizer(), "seq_len": 128, "batch_size": 2, "train_on": "last"}
    steps = [nodes.EncodeChats.step(), nodes.AsRows.step(), nodes.LabelPadded.step()]
    assert take(graphs.build(DATA / "chats.json", steps=steps, **options)) == take(
        graphs.sft(DATA / "chats.json", **options)
    )


class Counting(nodes.Map):
    takes = Batch

    def __init__(self, source, matters=True):
        super().__init__(source)
        self.seen, self.matters = 0, matters

    def apply(self, batch):
        self.seen += 1
        return Batch.of(batch | {"seen": self.seen * self.matters}, batch.info)


class Saving(Counting):
    def get_state(self):
        return {"source": self.source.state_dict(), "seen": self.seen}


class Drawing(nodes.EachRow):
    def __init__(self, source):
        super().__init__(source)
        self.chance = random.Random(0)

    def fields_of(self, row):
        return row.fields | {"input_ids": np.roll(row.fields["input_ids"], self.chance.randrange(16))}


def test_a_batch_node_with_state_is_refused(pretrain, build):
    with pytest.raises(SchemaError, match="Saving has a state of its own"):
        pretrain(steps=[Saving.step()])
    with pytest.raises(SchemaError, match="Counting changes its attribute seen"):
        take(pretrain(steps=[Counting.step()]), 1)
    with pytest.raises(SchemaError, match="Drawing changes its attribute chance"):
        take(pretrain(steps=[Drawing.step()]), 1)
    with pytest.warns(UserWarning, match="If batches depend on it"):
        take(pretrain(steps=[Counting.step(matters=False)]), 1)


class Mapped(nodes.Map):
    takes = gives = Batch

    def __init__(self, source):
        super().__init__(stock.Mapper(source, lambda x: x))

    def apply(self, item):
        return item


def test_torchdatas_own_mapper_may_follow_the_batcher(build):
    assert check_resume(partial(build, steps=[*PRETRAIN, Mapped.step()]), 4) == take(build(), 4)


class Unkeyed(nodes.EachRow):
    def fields_of(self, row):
        return row.fields | {"input_ids": np.random.permutation(row.fields["input_ids"])}


class ByPlaceInBatch(nodes.LabelPacked):
    def arrays(self, rows):
        arrays = super().arrays(rows)
        arrays["labels"][0, -1] = -100
        return arrays


def test_the_checks_find_what_does_not_resume(build):
    with pytest.raises(AssertionError, match=r"step 0 differs in its item\['input_ids'\]"):
        check_resume(partial(build, steps=[*PRETRAIN, Unkeyed.step()]), 3)
    with pytest.raises(AssertionError, match=r"differs from one rank's, in row\['labels'\]"):
        check_layouts(partial(build, steps=[*PRETRAIN[:2], ByPlaceInBatch.step()]))


@pytest.mark.parametrize("options", [{"padding_side": "left"}, {}])
def test_check_layouts_sees_past_padding(options):
    assert check_layouts(lambda **layout: loader_of(RECIPES["dpo"] | options | layout), [(2, 2), (1, 3)])


@pytest.mark.parametrize("name", GRAPHS)
def test_help_lists_each_option_with_its_meaning(name):
    function = getattr(graphs, name)
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert max(map(len, text.splitlines())) <= 120
    assert "seed=0: The seed of the shuffle" in text
    for option in signature(function).parameters:
        assert f" {option}=" in text or f" {option} (required): " in text


def changing(change):
    return type("Change", (nodes.EachRow,), {"fields_of": lambda self, row: change(row.fields)}).step()


@pytest.fixture(params=[None, "best_fit"])
def sft(request):
    records = [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}]
    options = {"seq_len": 4, "batch_size": 1, "chat_template": False, "packing": request.param}
    return lambda step: take(graphs.sft(records, tokenizer=tokenizer(), steps=[step], **options))[0]["labels"]


def test_a_steps_loss_flags_are_followed_or_refused(sft):
    assert sft(changing(lambda row: row | {"loss": np.array([0, 1, 0, 1])})) == [[-100, 6, -100, 8]]
    with pytest.raises(SchemaError, match="3 loss flags for 4 ids"):
        sft(changing(lambda row: row | {"loss": row["loss"][1:]}))


def test_what_a_step_adds_in_vain_or_loses_is_told(sft, caplog):
    sft(changing(lambda row: row))
    assert not caplog.records
    sft(changing(lambda row: row | {"weights": row["input_ids"]}))
    assert "leaves ['weights'] of each row out" in caplog.text
    with pytest.raises(SchemaError, match='pass over the rows\' "labels"'):
        sft(changing(lambda row: row | {"labels": row["input_ids"]}))
    with pytest.raises(SchemaError, match='Change left out the row\'s "loss"'):
        sft(changing(lambda row: {name: row[name] for name in row.keys() - {"loss"}}))


def test_a_step_can_change_documents_that_have_loss_flags(sft):
    class Backwards(nodes.Map):
        takes = gives = Documents

        def apply(self, block):
            return block.with_ids([ids[::-1] for ids in block.split()], [loss[::-1] for loss in block.split_loss()])

    assert sft(Backwards.step())[0][1:] == [7, -100, -100]
