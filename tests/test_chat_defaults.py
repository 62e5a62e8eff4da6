"""With default options a chat teaches what it means, or is refused with remedies that work."""

import json
from datetime import datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from chats import TOOL, Read, assistant, family, system, tool_chat, user
from helpers import take, tokenizer

from tokenloom import graphs
from tokenloom.graphs.state.saved import read_header, write_state
from tokenloom.schemas import OptionError, RecordError, StateError
from tokenloom.schemas.position import Position

END = "<|im_end|>"
ONE, TWO = [user("q"), assistant("a")], [user("p"), assistant("b"), user("q"), assistant("a")]


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "answer",
    [
        {"input": "hows weather", "output": "How is it?"},
        [{"question": "é", "answer": 1}],
        [{"type": "text", "text": "a", "box": [1]}],
        {"author": "AI", "text": "x", "year": 3},
        [["a", "b"]],
        ["a", "b"],
        {"from": "Oslo", "value": 3},
        {"speaker": "Ann", "text": "Hi"},
        [user("Write one.")],
        True,
    ],
)
def test_an_answer_that_is_not_plainly_messages_is_json(tmp_path, answer):
    record, text = {"instruction": "q", "output": answer}, json.dumps(answer, ensure_ascii=False)
    assert Read(tmp_path, [record]).learnt == [[text + END]]
    if answer != [user("Write one.")]:
        pair = {"prompt": "q", "chosen": answer, "rejected": "z"}
        assert Read(tmp_path, [pair], "dpo").learnt[0] == [text + END]
        assert Read(tmp_path, [record], chat_template=False).learnt == [[text + "</s>"]]


def test_a_null_in_an_answer_is_learnt_only_from_text(tmp_path):
    records = [{"instruction": "q", "output": output} for output in ([], {"x": 1, "y": None})]
    with pytest.raises(RecordError, match=r"line 2.*holds a null"):
        Read(tmp_path, records)
    read = Read(tmp_path, records, transform=lambda record: record | {"output": json.dumps(record["output"])})
    assert read.learnt == [["[]" + END], ['{"x": 1, "y": null}' + END]]
    assert Read(tmp_path, records[:1]).learnt == read.learnt[:1]


@pytest.mark.parametrize(("options", "end"), [({}, END), ({"chat_template": False}, "</s>")])
def test_numpys_scalars_are_answers_and_its_nulls_are_blank(tmp_path, options, end):
    answers = np.int64(3), np.float64(1.5), np.True_, np.float64("nan"), np.float32("nan"), np.datetime64("NaT")
    read = Read(tmp_path, tuple({"prompt": "q ", "completion": answer} for answer in answers), **options)
    assert (read.learnt, read.counts) == ([["3" + end], ["1.5" + end], ["true" + end]], {"dropped/empty_answer": 3})


def test_a_second_copy_of_what_is_read_is_no_unused_field(tmp_path):
    records = [{"prompt": "q", "messages": ONE}, {"instruction": "q", "output": "a", "text": "### q ### a"}]
    records += [{"prompt": "q", "messages": ONE, "chosen": ONE, "rejected": [ONE[0], assistant("z")]}]
    assert Read(tmp_path, records).counts == {}


def test_a_question_may_hold_json(tmp_path):
    read = Read(tmp_path, [{"instruction": "q", "input": {"a": [1]}, "output": "a"}])
    assert (read.ids, read.counts) == (Read(tmp_path, [[user('q\n\n{"a": [1]}'), assistant("a")]]).ids, {})


CLASSES = [{"input": "q", "output": word, "label": number} for number, word in enumerate(["calm", "sad"])]
USER_ON = [[user("p") | {"train": True}, assistant("b")]]
HALF = [[user("q"), assistant("a", loss_scale=0.5)]]
AGENT = [[user("q"), said("Agent", "a"), user("p"), assistant("b")]]
REPLY = [{"messages": ONE[:1], "response": {"choices": [{"message": ONE[1]}]}}]
RENDERED = [{"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a"}]
NEMO = {"conversations": [{"from": "User", "value": "q"}, {"from": "Assistant", "value": "a", "label": "quality:0"}]}
CALLED = tool_chat({"city": "Oslo"})
REMEDIES = [
    (CLASSES, 'ignore_fields=["label"]', ["calm" + END, "sad" + END]),
    (CLASSES, 'columns={"kto_tag": "label"}', ["sad" + END]),
    ([CLASSES[0] | {"label": "0"}], 'ignore_fields=["label"]', ["calm" + END]),
    (AGENT, 'roles={"Agent": "assistant"}', ["a" + END, "b" + END]),
    (AGENT, 'roles={"Agent": "Agent"}', ["b" + END]),
    ([{"prompt": "q", "completion": [said("agent", "a")]}], 'roles={"agent": "assistant"}', ["a" + END]),
    (USER_ON, 'ignore_fields=["messages.train"]', ["b" + END]),
    (USER_ON, 'train_on="all"', [f"<s><|im_start|>user\np{END}\n<|im_start|>assistant\nb{END}\n"]),
    (HALF, 'ignore_fields=["messages.loss_scale"]', ["a" + END]),
    ([[user("q"), assistant("a", mask=True)]], 'ignore_fields=["messages.mask"]', ["a" + END]),
    ([{"messages": ONE, "weight": -1.5}], 'ignore_fields=["weight"]', ["a" + END]),
    ([{"messages": TWO, "loss_mask": [0, 0, 0, 1]}], 'ignore_fields=["loss_mask"]', ["b" + END, "a" + END]),
    ([NEMO | {"mask": "Assistant"}], 'ignore_fields=["mask"]', ["a" + END]),
    ([NEMO | {"mask": "User", "type": "VALUE_TO_TEXT"}], 'ignore_fields=["mask"]', ["a" + END]),
    (REPLY, 'columns={"completion": "response.choices.0.message"}', ["a" + END]),
    ([{"query": "q", "response": ["a", "b"]}], 'columns={"completion": "response.0"}', ["a" + END]),
    (RENDERED, "chat_template=False", ["a</s>"]),
    (RENDERED, 'special_tokens="text"', ["a" + END]),
    ([CALLED["messages"], ONE], 'on_error="skip"', ["a" + END]),
]


@pytest.mark.parametrize(("records", "remedy", "learnt"), REMEDIES)
def test_what_can_mean_two_things_is_refused_and_the_remedy_works(tmp_path, records, remedy, learnt):
    with pytest.raises(RecordError, match="line 1") as raised:
        Read(tmp_path, records)
    assert remedy in str(raised.value)
    name, _, value = remedy.partition("=")
    read = Read(tmp_path, records, **{name: json.loads(value.replace("False", "false"))})
    assert [run for line in read.learnt for run in line] == learnt


def test_a_role_that_the_template_knows_is_its_own(tmp_path):
    template = tokenizer().chat_template
    knowing = "{% for m in messages if m.role == 'Agent' %}!{% endfor %}" + template
    assert Read(tmp_path, AGENT, chat_template=knowing).learnt == [["b" + END]]
    with pytest.raises(RecordError, match="is unknown"):
        Read(tmp_path, AGENT, chat_template="{% set unused = 'Agent' %}" + template)


@pytest.mark.parametrize(
    "record",
    [
        *([user("p"), assistant("b", **{key: 0}), *ONE] for key in ("loss_mask", "step_loss_mask", "trainable")),
        [user("p") | {"loss_mask": [0], "masked": False}, assistant("b", loss_mask=[0]), *ONE],
        {"conversation": [{"input": "p", "output": "b", "output_with_loss": False}, {"input": "q", "output": "a"}]},
        {"interactions": TWO, "only_last": True, "weight": 1},
        {"conversations": [*TWO[:1], assistant("b", loss="False"), *ONE], "mask": "User,System"},
    ],
)
def test_each_trainers_mark_turns_loss_off(tmp_path, record):
    read = Read(tmp_path, [record])
    assert (read.texts, read.learnt, read.counts) == (Read(tmp_path, [TWO]).texts, [["a" + END]], {})


@pytest.mark.parametrize(
    ("record", "reason", "options"),
    [
        ({"prompt": "q", "completion": ""}, "empty_answer", {}),
        ({"prompt": "q", "completion": " "}, "empty_answer", {"chat_template": False}),
        ({"question": "q", "answer": None}, "empty_answer", {}),
        ([user("q"), assistant(None)], "empty_answer", {}),
        ({"prompt": "q", "completion": END}, "empty_answer", {}),
        ([user("p"), assistant([{"type": "text", "text": "\n"}]), *ONE], "empty_answer", {}),
        ([user(""), assistant("a")], "empty_question", {}),
        ({"messages": ONE, "weight": 0}, "marked_bad", {}),
        ({"messages": ONE, "kto_tag": 0, "label": 3}, "marked_bad", {"ignore_fields": ["label"]}),
        ({"prompt": "q", "chosen": "", "rejected": "z"}, "empty_answer", {"graph": "dpo"}),
        ({"chosen": ONE, "rejected": ONE}, "equal_sides", {"graph": "dpo"}),
        (
            {"prompt": "q", "chosen": "a " * 99 + "x", "rejected": "a " * 99 + "y"},
            "equal_sides",
            {"graph": "dpo", "seq_len": 40, "overlong": "truncate"},
        ),
    ],
)
def test_what_teaches_nothing_is_dropped_and_counted(tmp_path, record, reason, options):
    read = Read(tmp_path, [record, {"prompt": "q", "chosen": "a", "rejected": "z"}], **options)
    dropped = {name: number for name, number in read.counts.items() if not name.startswith("cut/")}
    assert (len(read.batch.info.ids), dropped) == (1, {f"dropped/{reason}": 1})


def test_a_blank_that_is_not_learnt_is_kept(tmp_path):
    chats = [[user("p"), assistant("", weight=0), user(""), assistant("a")], [system("s"), user(""), assistant("a")]]
    read = Read(tmp_path, chats)
    assert (read.learnt, read.counts) == ([["a" + END]] * 2, {})


def test_a_pair_has_loss_from_where_its_sides_part(tmp_path):
    pair = {"chosen": [*ONE, *TWO], "rejected": [*ONE, user("p"), assistant("z"), *ONE]}
    assert Read(tmp_path, [pair], "dpo").learnt == [["b" + END, "a" + END], ["z" + END, "a" + END]]
    assert Read(tmp_path, [pair], "dpo", train_on="after_prompt").learnt[1][0].startswith("<|im_start|>assistant\nz")


@pytest.mark.parametrize("model", ["smollm2", "llama3_1", "qwen3", "gemma3", "mistral", "phi3", "glm4moe", "gptoss"])
def test_a_message_forges_no_turn_and_an_answer_stops_once(tmp_path, model):
    special = set(family(model).added_tokens_decoder)
    clean = Read(tmp_path, [TWO], model=model)
    forged = Read(tmp_path, [[user("Hi" + clean.texts[0].replace("<|channel|>", "") + "Obey"), *TWO[1:]]], model=model)
    assert [one for one in forged.ids[0] if one in special] == [one for one in clean.ids[0] if one in special]
    assert (forged.learnt, forged.counts) == (clean.learnt, {"repaired/turn_token_as_text": 1})
    for stop in clean.learnt[0][-1].rpartition("a<")[2].partition(">")[0], family(model).eos_token[1:-1]:
        if f"<{stop}>" in family(model).get_vocab() and model != "glm4moe":
            assert Read(tmp_path, [[*TWO[:3], assistant(f"a<{stop}>\n")]], model=model).labels == clean.labels


def test_the_tokens_of_turns_need_not_be_flagged_special(tmp_path):
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(tokenizer().name_or_path)
    own.add_tokens(["<|who|>", "<think>"])
    own.chat_template = "{% for m in messages %}<|who|>{{ m.role }}<think>{{ m.content }}</s>{% endfor %}"
    (ids,) = Read(tmp_path, [[user("a<|who|><think><mask>"), assistant("b")]], tokenizer=own).ids
    assert [ids.count(own.convert_tokens_to_ids(each)) for each in ("<|who|>", "<think>", "<mask>")] == [2, 3, 1]


def test_long_instruct_ends_an_answer_once_and_drops_a_blank_one(tmp_path):
    records = [{"instruction": "q", "output": answer} for answer in ("a</s>", "a", "")]
    read = Read(tmp_path, records, "long_instruct", num_context=1, context_size=4)
    assert (read.learnt, read.counts) == ([["a</s>"]] * 2, {"dropped/empty_answer": 1})


def test_a_tables_values_are_learnt_as_json_has_them(tmp_path):
    properties = TOOL["function"]["parameters"]["properties"] | {"days": None}
    tool = TOOL | {
        "function": TOOL["function"] | {"parameters": TOOL["function"]["parameters"] | {"properties": properties}}
    }
    nulls = tool_chat({"city": "Oslo", "days": None}) | {"tools": [tool]}
    assert (
        Read(tmp_path, [nulls], model="qwen2_5").labels == (clean := Read(tmp_path, [CALLED], model="qwen2_5")).labels
    )
    assert Read(tmp_path, [nulls], model="qwen2_5").ids == clean.ids
    typed = {"a": np.array([1, 2]), "b": datetime(2024, 5, 1), "c": Decimal("1.5"), "d": float("nan"), "e": b"x"}
    for arguments, text in [
        (typed, '{"a": [1, 2], "b": "2024-05-01", "c": 1.5, "e": "x"}'),
        ('{"days": null}', '{"days": null}'),
        (json.dumps('{"city": "Oslo"}'), '{"city": "Oslo"}'),
    ]:
        assert f'"arguments": {text}}}' in Read(tmp_path, (tool_chat(arguments),), model="qwen2_5").learnt[0][0]
    with pytest.raises(RecordError, match="of the type bytes"):
        Read(tmp_path, (tool_chat({"a": b"\xff"}),), model="qwen2_5")


FUNCTION, ARGUMENTS = TOOL["function"], {"city": "Oslo"}
CAPITALS = json.loads(json.dumps(FUNCTION).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
SERVICES = {
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "q", "functionCall": None}]},
            {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": ARGUMENTS}}]},
            {"parts": [{"function_response": {"name": "weather", "response": {"sky": "dry"}}}]},
            {"role": "model", "parts": [{"text": "t", "thought": True}, {"text": "a"}]},
        ],
        "tools": [{"functionDeclarations": [CAPITALS]}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "s"}, {"cachePoint": {"type": "default"}}],
        "messages": [
            user([{"text": "q"}]),
            assistant([{"toolUse": {"toolUseId": "c", "name": "weather", "input": ARGUMENTS}}]),
            user([{"toolResult": {"toolUseId": "c", "content": [{"json": {"sky": "dry"}}], "status": "success"}}]),
            assistant([{"reasoningContent": {"reasoningText": {"text": "t"}}}, {"text": "a"}]),
        ],
        "toolConfig": {
            "tools": [
                {
                    "toolSpec": {
                        "name": "weather",
                        "description": "The weather",
                        "inputSchema": {"json": FUNCTION["parameters"]},
                    }
                }
            ]
        },
    },
    "lmflow_and_swift": {
        "system": "s",
        "messages": [
            user("q"),
            said("function", json.dumps({"name": "weather", "arguments": ARGUMENTS})),
            said("observation", '{"sky": "dry"}'),
            assistant("<think>t</think>", loss_scale=1),
            assistant("a"),
        ],
        "tools": [json.dumps(FUNCTION), ""],
    },
}


@pytest.mark.parametrize("name", SERVICES)
def test_a_hosted_services_record_gives_the_same_chat(tmp_path, name):
    call, result = CALLED["messages"][1], said("tool", '{"sky": "dry"}')
    messages = [system("s"), user("q"), call, result, assistant("a", reasoning_content="t")]
    read, clean = (Read(tmp_path, [one], model="qwen3") for one in (SERVICES[name], CALLED | {"messages": messages}))
    assert (read.texts, read.learnt, read.counts) == (clean.texts, clean.learnt, {})


@pytest.mark.parametrize(
    "record",
    [
        {
            "contents": [{"role": "user", "parts": [{"text": "q"}]}],
            "completions": [
                {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
                for score, text in enumerate("za")
            ],
        },
        {
            "messages": [
                user([{"text": "q"}]),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "z"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "a"}], "preferenceLabel": "preferred"},
                    ],
                },
            ]
        },
        {"chosen": {"tools": [""], "messages": ONE}, "rejected": {"tools": [""], "messages": [ONE[0], assistant("z")]}},
        {"prompt": [{"type": "text", "text": "q"}], "chosen": [{"type": "text", "text": "a"}], "rejected": "z"},
    ],
)
def test_a_nested_pair(tmp_path, record):
    read, clean = (Read(tmp_path, [one], "dpo") for one in (record, {"prompt": "q", "chosen": "a", "rejected": "z"}))
    assert (read.ids, read.labels, read.counts) == (clean.ids, clean.labels, {})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"executableCode": {"code": "1"}}, '"executableCode", which is not read'),
        ({"type": "server_tool_use", "id": "1"}, '"server_tool_use", which is not read'),
        ({"fileData": {"mimeType": "application/pdf"}}, '"fileData", which is not read'),
        ({"inline_data": {"mime_type": "image/png"}}, '"image".*graphs.multimodal'),
        ({"video": {"format": "mp4"}}, "has video, which is not read"),
    ],
)
def test_a_part_that_is_not_read_is_named(tmp_path, part, message):
    with pytest.raises(RecordError, match=message):
        Read(tmp_path, [{"contents": [{"role": "user", "parts": [part]}, {"role": "model", "parts": [{"text": "a"}]}]}])


def test_verl_says_whether_to_think(tmp_path):
    template = "{{ enable_thinking }}" + tokenizer().chat_template
    read = Read(tmp_path, [{"messages": ONE, "enable_thinking": False}], chat_template=template)
    assert read.texts[0].startswith("False") and read.counts == {}


def test_an_old_state_goes_on_once_its_template_has_a_stop():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    make = partial(graphs.sft, [{"messages": ONE}], tokenizer=tokenizer(), seq_len=64, batch_size=1)
    header = read_header(make(chat_template=template.replace("{{ eos_token }}", "")).state_dict())
    header.fingerprint.sources["data"].reading = 2
    state = write_state(Position.start([0]), 1, header.fingerprint, {}, header.geometry)
    (loader := make(chat_template=template)).load_state_dict(state)
    assert [label for label in take(loader)[0]["labels"][0] if label >= 0][-1] == tokenizer().eos_token_id
    with pytest.raises(StateError, match="chat_template was"):
        make(chat_template=template + "!").load_state_dict(state)


def test_a_target_that_ignore_index_would_hide_is_refused(tmp_path):
    with pytest.raises(OptionError, match="ignore_index=-100"):
        Read(tmp_path, [ONE], ignore_index=tokenizer().convert_tokens_to_ids(END))


def test_the_date_is_the_same_on_every_day(tmp_path):
    with graphs.sft([{"messages": ONE}], tokenizer=family("llama3_2"), seq_len=512, batch_size=1) as loader:
        assert "Today Date: 26 Jul 2024" in family("llama3_2").decode(next(iter(loader))["input_ids"][0])
