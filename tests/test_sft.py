import json
import random
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import TOOL, assistant, family, some_chats, tool_chat, user, with_loss
from helpers import check_layouts, check_resume, check_vector, take, tokenizer, vector_cases, write_jsonl

from tokenloom import graphs
from tokenloom.graphs.state.saved import read_header, read_position, write_state
from tokenloom.schemas import DataError, OptionError, RecordError, StateError

GOOD = {"messages": [user("the river"), assistant("a stone")]}


@pytest.fixture
def sft(tmp_path):
    """Makes loaders over those records."""

    def over(records, **options):
        path = write_jsonl(tmp_path / "chats.jsonl", records)
        shared = {"tokenizer": tokenizer(), "seq_len": 128, "batch_size": 2, "shuffle": False, "engine": "reference"}
        return partial(graphs.sft, path, **shared | options)

    return over


def answers(batch, tok=None):
    rows = zip(batch["input_ids"], batch["labels"], strict=True)
    return [with_loss(tok or tokenizer(), ids, [label != -100 for label in labels]) for ids, labels in rows]


@pytest.mark.parametrize("name", vector_cases("sft"))
def test_vectors(name):
    check_vector(name)


LAYOUTS = [{}, {"packing": "best_fit"}, {"group_by_length": True}, {"split_turns": True, "repeat": True}]


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_resumes_at_every_step_and_on_any_layout(sft, options):
    check_resume(sft(some_chats(13), shuffle=True, batch_size=3, **options), steps=7)
    check_layouts(sft(some_chats(70), shuffle=True, **options))


def test_every_form_of_record_gives_the_same_chat(sft):
    question, answer = "add\n\n1 2", "3"
    messages = [{"role": "system", "content": "s"}, user(question), assistant(answer)]
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    records = [
        {"messages": messages, "id": "first"},
        {"messages": [each | {"tool_calls": None, "name": None} for each in messages], "tools": None, "uuid": "second"},
        {"conversations": turns, "system": "s"},
        {"conversations": [{"from": "system", "value": "s"}, *turns]},
        {"prompt": question, "completion": answer, "system": "s"},
        {"prompt": messages[:2], "completion": messages[2:], "messages": None},
        {"instruction": "add", "input": "1 2", "output": answer, "system": "s"},
        {"instruction": question, "input": "", "output": answer, "system": "s"},
        {"prompt": messages[:2], "chosen": answer, "rejected": "4"},
        {"prompt": question, "selected": messages, "rejected": [*messages[:2], assistant("4")]},
        messages,
    ]
    (batch,) = sft(records, batch_size=20)()
    assert batch["input_ids"].tolist() == [tokenizer().apply_chat_template(messages)["input_ids"]] * len(records)
    assert answers(batch) == [["3<|im_end|>"]] * len(records)
    assert batch.info.ids[:3] == ["first", "second", None]


def test_sharegpt_function_calls_and_tools_as_text(sft):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = [("human", "Oslo?"), ("function_call", call), ("observation", 'a "dry" day'), ("gpt", "Dry.")]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([TOOL])}
    (batch,) = take(sft([record, tool_chat({"city": "Oslo"})], tokenizer=family("qwen2_5"), seq_len=2048)())
    assert batch["labels"][0] == batch["labels"][1]
    assert batch["input_ids"][0] == batch["input_ids"][1]


def test_parquet_gives_what_jsonl_gives(sft, tmp_path):
    clock = {"type": "function", "function": {"name": "clock", "description": "The time"}}
    records = [tool_chat({"city": "Oslo"}), tool_chat({"zone": "UTC"}) | {"tools": [clock]}, GOOD | {"tools": None}]
    make = sft(records, tokenizer=family("qwen2_5"), seq_len=2048, batch_size=3)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chats.parquet")
    (ours,), (theirs,) = make(), graphs.sft(tmp_path / "chats.parquet", **make.keywords)
    assert ours["input_ids"].equal(theirs["input_ids"])
    assert ours["labels"].equal(theirs["labels"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_told_from_eos_by_position(sft, side):
    tok, records = family("qwen2_5"), some_chats(2)
    make = sft(records, tokenizer=tok, seq_len=512, padding_side=side, pad_to_multiple_of=64)
    (batch,) = make()
    assert tok.pad_token == "<|im_end|>"
    assert batch["input_ids"].shape[1] % 64 == 0
    for record, ids, mask, texts in zip(
        records, batch["input_ids"], batch["attention_mask"], answers(batch, tok), strict=True
    ):
        assert ids[mask.bool()].tolist() == tok.apply_chat_template(record["messages"])["input_ids"]
        assert mask[0 if side == "left" else -1] == 0
        assert texts == [each["content"] + "<|im_end|>" for each in record["messages"][1::2]]
    (other,) = make(ignore_index=0)
    assert other["labels"].equal(batch["labels"].masked_fill(batch["labels"] == -100, 0))
    assert other.info.num_targets == batch.info.num_targets == (batch["labels"] != -100).sum()


def test_padding_never_predicts_the_first_token(sft):
    (batch,) = sft(some_chats(2), train_on="all", padding_side="left")()
    assert ((batch["labels"] != -100).sum(1) == batch["attention_mask"].sum(1) - 1).all()


def test_limits_are_counted(sft):
    long = "stone " * 60
    records = [
        GOOD,
        [user("a"), assistant(long)],
        [user(long), assistant("a")],
        [user("only a question here")],
        [user("a")],
    ]
    make = sft(records, seq_len=40, min_length=10, batch_size=8)
    both = {"dropped/too_short": 1}
    dropping, cutting = make(), make(overlong="truncate")
    assert len(take(dropping)[0]["input_ids"]) == 1
    assert dropping.stats()["counts"] == both | {"dropped/too_long": 2, "dropped/no_target": 1}
    whole = tokenizer().apply_chat_template(records[1])["input_ids"]
    assert take(cutting)[0]["input_ids"][1:] == [whole[:40]]
    cuts = {"cut/too_long": 1, "cut/too_long_tokens": len(whole) - 40}
    assert cutting.stats()["counts"] == both | cuts | {"dropped/no_target": 2}
    with pytest.raises(RecordError, match=r"line 2: \d+ tokens are more than seq_len=40"):
        take(make(overlong="error"))
    with pytest.raises(DataError, match=r"gives no rows \(dropped/too_long: 5"):
        take(make(seq_len=3, min_length=0))


BAD = [
    ({"messages": [{"content": "a"}]}, 'no field "messages.0.role"'),
    ({"messages": [user("a"), {"role": "assistant", "words": "b"}]}, "message 1 has no content"),
    ({"messages": [user(7)]}, "neither a string nor a list"),
    ({"messages": []}, "at least 1 item"),
    ({"text": "a"}, r'no field "messages".*\(found: text\)'),
    ({"prompt": "a"}, 'no field "completion"'),
    ({"chosen": "a", "rejected": "b"}, "no prompt"),
    ({"messages": [user("a")], "tools": "{"}, 'the field "tools"'),
    ({"messages": [user("a"), user("b")]}, "template refuses the chat .*must alternate"),
    ("text", "should be an object"),
]


@pytest.mark.parametrize(("record", "message"), BAD)
def test_a_bad_record_is_named(sft, record, message):
    with pytest.raises(RecordError, match=f"chats.jsonl, line 2: .*{message}"):
        take(sft([GOOD, record], tokenizer=family("gemma3"))())


def test_skipped_records_are_counted_and_ranks_stay_in_step(sft):
    make = sft([*(record for record, _ in BAD), *[GOOD] * 3], tokenizer=family("gemma3"), on_error="skip", batch_size=1)
    for rank in range(2):
        loader = make(rank=rank, world_size=2)
        batches = list(loader)
        assert [batch.info.filler for batch in batches] == [[False], [rank == 1]]
        assert (batches[1].info.num_targets == 0) == (rank == 1)
        assert sum(loader.stats()["counts"].values()) == len(BAD)


def test_split_turns_keeps_each_turns_reasoning(sft):
    messages = [user("1"), assistant("a", reasoning_content="x"), user("2"), assistant("b", reasoning_content="y")]
    loader = sft([messages], tokenizer=family("qwen3"), split_turns=True)()
    (batch,) = loader
    expected = [[f"<think>\n{thought}\n</think>\n\n{answer}<|im_end|>"] for thought, answer in ("xa", "yb")]
    assert answers(batch, family("qwen3")) == expected
    assert not loader.stats()["counts"]


def chat_like(count):
    chance = random.Random(0)
    return [[user("a"), assistant(" river" * int(chance.lognormvariate(5.5, 0.8)))] for _ in range(count)]


def test_packed_rows_are_full_and_hold_each_chat_whole(sft):
    make = sft(chat_like(2500), seq_len=2048, batch_size=16, engine="auto")
    loader = make(packing="best_fit", cu_seqlens=True)
    packed = list(loader)
    totals = loader.stats()["sources"]["data"]
    assert totals["tokens"] / (totals["rows"] * 2048) >= 0.99
    assert sum(batch.info.num_targets for batch in packed) == sum(batch.info.num_targets for batch in make())
    first = packed[0]
    starts = first["input_ids"] == tokenizer().bos_token_id
    assert starts.sum() == sum(map(len, first.info.origins))
    assert (first["position_ids"][starts] == 0).all()
    assert "attention_mask" not in first


def test_grouping_saves_padding_whatever_the_batch_size(sft):
    make = sft(chat_like(600), seq_len=4096, shuffle=True, engine="auto")
    plain, small, large = (list(make(batch_size=b, group_by_length=g)) for b, g in ((8, False), (8, True), (24, True)))
    waste = [sum((batch["attention_mask"] == 0).sum() for batch in run) for run in (plain, small)]
    assert waste[1] < waste[0] / 10
    orders = [[row[0].position for batch in run for row in batch.info.origins] for run in (plain, small, large)]
    assert orders[1] == orders[2]
    assert sorted(orders[0]) == sorted(orders[1])
    widths = [batch["input_ids"].shape[1] for batch in small]
    assert widths != sorted(widths, reverse=True)


def test_grouping_spans_the_epochs_of_a_mix(sft, tmp_path):
    small, large = write_jsonl(tmp_path / "small.jsonl", [GOOD]), write_jsonl(tmp_path / "large.jsonl", chat_like(200))
    mix = {"small": {"data": small, "weight": 1}, "large": {"data": large, "weight": 1}}
    loader = graphs.sft(mix, tokenizer=tokenizer(), seq_len=4096, batch_size=8, epoch_size=128, group_by_length=True)
    masks = [np.array(batch["attention_mask"]) for batch in take(loader)]
    assert np.median([mask.mean() for mask in masks]) > 0.95


def test_the_state_keeps_the_date_and_checks_the_template(sft):
    make = sft(some_chats(4), tokenizer=family("llama3_2"), seq_len=512)
    state = make().state_dict()
    header = read_header(state)
    earlier = write_state(
        read_position(state, [0]), 1, header.fingerprint, {"chat_date": "2001-02-03"}, header.geometry
    )
    loader = make()
    take(loader, 1)
    loader.load_state_dict(earlier)
    assert take(loader) == take(make(chat_date="2001-02-03")) != take(make())
    with pytest.raises(StateError, match="chat_template was"):
        make(chat_template=family("llama3").chat_template).load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"packing": "best_fit", "group_by_length": True},
        {"packing": "best_fit", "padding_side": "left"},
        {"cu_seqlens": True},
        {"group_by_length": True, "repeat": True, "lanes": 2},
    ],
)
def test_options_that_contradict_each_other(sft, options):
    with pytest.raises(OptionError, match=r"does not apply|needs lanes=1"):
        sft([GOOD], **options)()


def test_the_cream_preset(sft):
    records = some_chats(2)
    (batch,) = graphs.preset("cream_sft", sft(records).args[0], tokenizer=tokenizer(), batch_size=2, shuffle=False)
    assert batch.keys() == {"tensor_inputs", "uuid", "content"}
    assert (batch["uuid"], batch["content"]) == ([0, 1], records)
    tensors = batch["tensor_inputs"].to("cpu")
    assert tensors.keys() == {"input_ids", "attention_mask", "labels"}
    assert tensors["attention_mask"][:, -1].all()
    assert answers(tensors) == [[f"<|im_start|>assistant\n{r['messages'][-1]['content']}<|im_end|>\n"] for r in records]
