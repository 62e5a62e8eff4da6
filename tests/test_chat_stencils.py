"""Chats that are rendered together get what each gets alone, whatever the template does with their words."""

import random
from functools import partial

import pytest
from chats import assistant, family, user
from helpers import write_jsonl

from tokenloom import graphs, nodes
from tokenloom.nodes.steps.chat.encoder import ChatEncoder
from tokenloom.nodes.steps.chat.stencil import as_plain
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import Chat

USUAL = ["one", "Good day.", "naïve 東京", "two\n\nlines"]
AWKWARD = [" padded ", "\nnew line\n", "secret", "a secret word", "</think>a", "a<|im_end|>", "<b>&", "it's", "x" * 50]
AWKWARD += ["Qz7xM0000", "<tool_response>a</tool_response>", "<|user|>", "/nothink"]


def chats_of(words, amount):
    chance = random.Random(0)
    return [
        Chat(
            [say(chance.choice(words)) for say in (user, assistant) * chance.choice([1, 2])],
            since=chance.choice([0, 1]),
        )
        for _ in range(amount)
    ]


def fitted(encoder, chats):
    """How many a stencil fits, each of which must be right."""
    pairs = [pair for pair in zip(chats, encoder.render_plain(list(map(as_plain, chats))), strict=True) if pair[1]]
    for chat, (text, spans) in pairs:
        assert (text, list(spans)) == encoder.render(chat)
    return len(pairs)


@pytest.mark.parametrize("name", ["llama3_2", "qwen3", "qwen3_5_think", "gemma4", "glm4moe", "gptoss", "idefics3"])
def test_stock_templates_have_stencils(name):
    tokens = Encoder(family(name), "parse", "reference")
    for train_on in ("assistant", "last", "after_prompt", "all"):
        encoder = ChatEncoder(tokens, train_on=train_on)
        assert fitted(encoder, chats_of(USUAL, 40)) == 40 or train_on == "after_prompt"
        fitted(encoder, chats_of(USUAL * 4 + AWKWARD, 150))


@pytest.fixture(scope="module")
def tokens():
    return Encoder(family("qwen2_5"), "parse", "reference")


def looking(body):
    return "{% for m in messages %}{% set c = m.content %}<|im_start|>" + body + "{{ c }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    "condition",
    [
        "'secret' in c",
        "c == 'secret'",
        "c in 'top secret'",
        "c in {'secret': 1}",
        "c is eq 'secret'",
        "c | length > 40",
        "(m.role ~ c).endswith('secret')",
        "c.split('secret') | length > 1",
        "c == messages[0].content and not loop.first",
        "m == {'role': 'user', 'content': 'secret'}",
        "messages | selectattr('content', 'eq', 'secret') | list",
    ],
)
def test_words_that_give_another_answer_are_rendered_alone(tokens, condition):
    encoder = ChatEncoder(tokens, chat_template=looking(f"{{% if {condition} %}}!{{% endif %}}"), train_on="all")
    assert 0 < fitted(encoder, chats_of(USUAL + AWKWARD, 200)) < 200


@pytest.mark.parametrize(
    "body",
    [
        "{% if c[0] == 's' %}!{% endif %}",
        "{% if c | trim != c %}!{% endif %}",
        "{% if c[:2] == 'se' %}!{% endif %}",
        "{% if 's' < c < 't' %}!{% endif %}",
        "{% for letter in c if letter == 's' %}!{% endfor %}",
        "{{ {'secret': '!'}[c] }}",
        "{{ {'secret': '!'}.get(c, '') }}",
        "{{ {c: '!'}.secret }}",
        "{{ namespace([(c, '!')]).secret }}",
        "{{ [c] }}",
        "{{ '' ~ m }}",
        "{{ '%r' % c }}",
        "{{ '{!r}'.format(c) }}",
        "{{ c | tojson }}",
        "{{ '' | safe + c }}",
        "{% autoescape true %}{{ c }}{% endautoescape %}",
        "{% filter replace('secret', '!') %}{{ c }}{% endfilter %}",
        "{% set d | replace('secret', '!') %}{{ c }}{% endset %}{{ d }}",
        "{% set find = c.count %}{{ find('secret') }}",
        "{% macro own() %}{{ c }}{% endmacro %}{{ own().replace('secret', '!') }}",
        "{% if loop.changed(c) %}!{% endif %}",
        "{% if 'secret' in c %}{{ raise_exception('no') }}{% endif %}",
    ],
)
def test_no_look_at_the_words_goes_unnoticed(tokens, body):
    fitted(ChatEncoder(tokens, chat_template=looking(body), train_on="all"), chats_of(USUAL + AWKWARD, 200))


def test_faults_among_plain_chats_come_in_order_and_cost_only_their_records(tmp_path):
    records = [{"messages": [user("a"), assistant(f"b {number}")]} for number in range(20)]
    records[5], records[9] = {"messages": [user("secret"), assistant("b")]}, {"messages": 3}
    template = looking("{% if 'secret' in c %}{{ raise_exception('no') }}{% endif %}")
    options = {"tokenizer": family("qwen2_5"), "chat_template": template, "seq_len": 64, "batch_size": 32}
    data, faults = write_jsonl(tmp_path / "chats.jsonl", records), []
    with pytest.raises(RecordError, match="refuses the chat"):
        list(graphs.sft(data, shuffle=False, **options))
    loader = graphs.sft(data, shuffle=False, on_error=faults.append, **options)
    list(loader)
    assert [fault.kind for fault in faults] == ["template_error", "mistyped_field"]
    assert loader.stats()["sources"]["data"]["rows"] == 18


def test_a_subclass_that_renders_chats_itself_renders_them_all():
    class Shout(nodes.EncodeChats):
        def render(self, record, reading):
            return super().render({"messages": [user("a"), assistant("LOUD")]}, None)

    make = partial(graphs.build, tokenizer=family("llama3_2"), seq_len=512, batch_size=20, shuffle=False)
    quiet, loud = ([{"messages": [user("a"), assistant(word)]}] * 20 for word in ("quiet", "LOUD"))
    found, wanted = (
        next(iter(make(data, steps=[kind.step(), nodes.AsRows.step(), nodes.LabelPadded.step()])))["labels"].tolist()
        for data, kind in ((quiet, Shout), (loud, nodes.EncodeChats))
    )
    assert found == wanted
