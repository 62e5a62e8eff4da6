"""Each node on its own, among torchdata's."""

import json

import numpy as np
import pytest
import torchdata.nodes as stock
from helpers import check_resume, plain, sentences, take, tokenizer, write_jsonl

from tokenloom import graphs, nodes
from tokenloom.nodes.core.keys import permuted
from tokenloom.nodes.core.workers import InWorkers, Pool
from tokenloom.schemas import Documents, OptionError, SchemaError, StateError, Step
from tokenloom.schemas.reading import Reading


@pytest.fixture(scope="module")
def encoder():
    return nodes.Encoder(tokenizer())


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl.zst", [{"text": text} for text in sentences(30)])


def chain(path, encoder, packer, between=lambda node: node):
    steps = [
        nodes.Decompress,
        lambda node: nodes.Lines(node, Reading(block_bytes=200)),
        lambda node: nodes.Shuffle(node, 600, key=1),
        nodes.Parse,
        lambda node: nodes.Filter(node, lambda record: "42 42" not in record["text"]),
        lambda node: nodes.Transform(node, lambda record: {"text": record["text"] + "."}),
        lambda node: nodes.Tokenize(node, encoder),
        packer,
        lambda node: nodes.ShuffleRows(node, 5),
        lambda node: nodes.BatchRows(node, 3),
        lambda node: nodes.LabelPacked(node, 80, 3),
        nodes.Prefetch,
        lambda node: nodes.ToDevice(node, "cpu"),
    ]
    made = [nodes.Read(path)]
    for step in steps:
        made.append(step(between(made[-1])))
    return made


PACKERS = {
    "concat": lambda node: nodes.ConcatPack(node, 80),
    "overlap": lambda node: nodes.ConcatPack(node, 80, overlap=50),
    "best_fit": lambda node: nodes.BestFitPack(node, 80, key=2),
}


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("last", range(2, 14))
def test_each_node_resumes_at_every_step(path, encoder, packer, last):
    check_resume(lambda: chain(path, encoder, PACKERS[packer])[last], steps=14)


def test_reading_and_decompressing_resume(tmp_path):
    noise = np.random.default_rng(0).bytes(400_000).hex()
    path = write_jsonl(tmp_path / "a.jsonl.gz", [{"text": noise}] * 2)
    check_resume(lambda: nodes.Read(path))
    chunks = check_resume(lambda: nodes.Decompress(nodes.Read(path)))
    assert b"".join(chunk["data"] for chunk in chunks).decode() == (json.dumps({"text": noise}) + "\n") * 2


@pytest.mark.parametrize("packer", PACKERS)
def test_nodes_work_between_stock_nodes_and_under_the_stock_loader(path, encoder, packer):
    def loader():
        return stock.Loader(chain(path, encoder, PACKERS[packer], lambda node: stock.Mapper(node, lambda x: x))[-1])

    expected = [plain(batch) for batch in chain(path, encoder, PACKERS[packer])[-1]]
    first = loader()
    assert [plain(batch) for batch in first] == [plain(batch) for batch in first] == expected
    batches = iter(first)
    next(batches), next(batches)
    second = loader()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [plain(batch) for batch in second] == expected[2:]


def test_workers_keep_order_and_state(path, encoder):
    pool = Pool(3)
    found = check_resume(lambda: InWorkers(chain(path, encoder, PACKERS["concat"])[7], pool, 4))
    pool.shutdown()
    assert found == check_resume(lambda: chain(path, encoder, PACKERS["concat"])[7])


def test_nodes_that_do_not_fit_fail_when_built(path, encoder):
    with pytest.raises(SchemaError, match="Tokenize takes Records, but Decompress gives Chunk"):
        nodes.Tokenize(nodes.Decompress(nodes.Read(path)), encoder)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        (np.zeros(3, np.float32), [0, 3], "ids .*flat int32 array, not float32"),
        (np.zeros((3, 1), np.int32), [0, 3], "not int32\\[3, 1\\]"),
        (np.zeros(3, np.int32), [0, 4], "offsets must run from 0"),
    ],
)
def test_items_are_checked_while_running(ids, offsets, message):
    source = stock.IterableWrapper([Documents(ids, np.array(offsets), [(None, 1)])])
    with pytest.raises(SchemaError, match=f"IterableWrapper gave .*{message}"):
        next(nodes.ConcatPack(source, 2))


def test_a_graph_of_ones_own(path, encoder):
    class Reverse(nodes.EachRow):
        def fields_of(self, row):
            return {"input_ids": row.fields["input_ids"][::-1], "pieces": row.fields["pieces"][::-1]}

    def make():
        return own_graph(path, encoder, after=[Reverse.step(), nodes.LabelPacked.step()], batch_size=8)

    forward = take(graphs.pretrain(path, tokenizer=encoder, batch_size=8, seq_len=32, repeat=False), 1)[0]
    assert check_resume(make, 8)[0]["input_ids"] == [row[::-1] for row in forward["input_ids"]]
    assert [line.split()[0] for line in repr(make()).splitlines()][:3] == [
        "LabelPacked",
        "Reverse",
        "Batcher",
    ]


def own_graph(path, encoder, length=32, after=None, batch_size=2, **options):
    steps = [nodes.Tokenize.step(), nodes.ConcatPack.step(), *(after or [nodes.LabelPacked.step()])]
    return graphs.build(path, tokenizer=encoder, seq_len=length, batch_size=batch_size, steps=steps, **options)


@pytest.mark.parametrize(
    ("length", "special_tokens", "cause"), [(16, "text", "seq_len was 32"), (32, "parse", "special_tokens")]
)
def test_a_state_of_a_graph_of_ones_own_is_refused_by_another(path, encoder, length, special_tokens, cause):
    with (
        own_graph(path, encoder) as first,
        own_graph(path, nodes.Encoder(tokenizer(), special_tokens), length) as other,
    ):
        next(iter(first))
        with pytest.raises(StateError, match=cause):
            other.load_state_dict(first.state_dict())
            next(iter(other))


class Shorten(nodes.EachRow):
    def fields_of(self, row):
        return row.fields | {"input_ids": row.fields["input_ids"][1:]}


class Buffering(nodes.Window):
    takes = gives = Step


class Unlabelled(nodes.Collate):
    def arrays(self, rows):
        return {}


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ([Buffering.step(wanted=4), nodes.LabelPacked.step()], "Buffering buffers"),
        ([nodes.LabelPacked.step(seq_len=16)], "32 tokens.*seq_len=16"),
        ([Shorten.step(), nodes.LabelPacked.step()], '"pieces" add up'),
        ([Unlabelled.step()], 'Unlabelled gives no "labels"'),
    ],
)
def test_mistakes_in_batch_nodes_are_named(path, encoder, after, message):
    with pytest.raises(SchemaError, match=message):
        next(iter(own_graph(path, encoder, after=after)))


@pytest.mark.parametrize("option", [{"special_tokens": "parse"}, {"engine": "reference"}])
def test_an_encoder_never_overrides_an_option(path, encoder, option):
    (name,) = option
    with pytest.raises(OptionError, match=f"{name}=.*its Encoder"):
        graphs.pretrain(path, tokenizer=encoder, seq_len=8, batch_size=1, **option)
    with pytest.raises(OptionError, match=f"{name}=.*its Encoder"):
        own_graph(path, encoder, **option)
    with pytest.raises(OptionError, match=f"{name}='ref'"):
        nodes.Encoder(tokenizer(), **{name: "ref"})


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 70_001])
def test_a_permutation_too_large_to_hold_is_still_one(size):
    order = permuted(7, size, np.arange(size), 4096)
    assert sorted(order.tolist()) == list(range(size))
    assert size < 100 or abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.05
