import copy
import random

import pytest
from helpers import sentences, tokenizer

from tokenloom.nodes import Encoder
from tokenloom.nodes.tokens import fast_engine
from tokenloom.nodes.tokens.documents import unjoin
from tokenloom.schemas import OptionError


def awkward_texts(specials):
    chance = random.Random(0)
    ranges = [(0, 127)] * 4 + [(128, 0x24F), (0x300, 0x6FF), (0x2000, 0x206F), (0x3000, 0xD7FF), (0x1F300, 0x1FAFF)]
    parts = [*specials, " ", "  ", "\n", "'s", "123456", *sentences(9, longest=2)]
    return [
        "".join(
            chance.choice([chance.choice(parts), chr(chance.randint(*chance.choice(ranges)))]) for _ in range(n % 40)
        )
        for n in range(600)
    ]


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("openai-community/gpt2", "gigatoken"),
        ("FacebookAI/roberta-base", "gigatoken"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "gigatoken"),
        ("google-bert/bert-base-uncased", "reference"),
        ("google-t5/t5-small", "reference"),
    ],
)
def test_the_ids_are_hugging_faces(name, engine, special_tokens):
    encoder = Encoder(tokenizer(name), special_tokens)
    assert encoder.engine == engine, encoder.engine_reason
    texts = awkward_texts(list(encoder.special.values())[:6])
    reference = copy.deepcopy(tokenizer(name))
    expected = reference(texts, add_special_tokens=False, split_special_tokens=special_tokens == "text")["input_ids"]
    assert [ids.tolist() for ids in unjoin(*encoder.encode(texts))] == expected
    assert [*encoder.prefix, *encoder.encode(["a b"])[0], *encoder.suffix] == reference("a b")["input_ids"]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_the_users_tokenizer_is_not_modified_and_its_truncation_does_not_stick(engine):
    own = copy.deepcopy(tokenizer())
    own("stone", truncation=True, max_length=4, padding="max_length")
    before = own.backend_tokenizer.to_str()
    encoder, text = Encoder(own, engine=engine), "stone maple pencil " * 9
    assert encoder.encode([text])[0].tolist() == tokenizer()(text, add_special_tokens=False)["input_ids"]
    assert own.backend_tokenizer.to_str() == before
    assert encoder.fingerprint == Encoder(tokenizer()).fingerprint


def test_an_engine_that_disagrees_is_not_used(monkeypatch):
    encode = fast_engine.FastEngine.encode
    monkeypatch.setattr(fast_engine.FastEngine, "encode", lambda self, texts: encode(self, [t.lower() for t in texts]))
    encoder = Encoder(tokenizer())
    assert (encoder.engine, "differ" in encoder.engine_reason) == ("reference", True)


def test_an_engine_is_replaced_before_its_cache_outgrows_the_budget(monkeypatch):
    encoder, made = Encoder(tokenizer()), []
    new = fast_engine.FastEngine._new
    monkeypatch.setattr(fast_engine.FastEngine, "_new", lambda self: made.append(1) or new(self))
    monkeypatch.setattr(fast_engine, "_TEXT_BUDGET", 10_000)
    monkeypatch.setattr(fast_engine, "_LEAST_PER_ENGINE", 10_000)
    results = {tuple(encoder.encode(["stone " * 1000])[0]) for _ in range(9)}
    assert (len(results), len(made)) == (1, 4)


def test_a_tokenizer_that_cannot_be_loaded(tmp_path):
    with pytest.raises(OptionError, match="Cannot load the tokenizer"):
        Encoder(tmp_path)
    with pytest.raises(OptionError, match="tokenizer is a int"):
        Encoder(3)
