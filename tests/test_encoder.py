import copy
import json
import random
from functools import partial

import numpy as np
import pytest
from helpers import sentences, take, tokenizer, write_jsonl
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.normalizers import NFC
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenloom import graphs
from tokenloom.nodes import Encoder
from tokenloom.nodes.steps.tokens import fast_engine
from tokenloom.nodes.steps.tokens.fast_engine import NewCharacters
from tokenloom.schemas import OptionError
from tokenloom.schemas.items import unjoin


def awkward_texts(specials):
    chance = random.Random(0)
    ranges = [(0, 127)] * 4 + [(128, 0x24F), (0x300, 0x6FF), (0x2000, 0x206F), (0x3000, 0xD7FF), (0x1F300, 0x1FAFF)]
    parts = [*specials, " ", "  ", "\n", "'s", "123456", "-" * 7, "." * 5, "=" * 9, *sentences(9, longest=2)]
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
    # A deep copy goes through JSON, which would change a Unigram model's scores.
    reference = AutoTokenizer.from_pretrained(name)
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


def test_an_engine_is_replaced_for_its_new_words_and_not_for_its_age(monkeypatch):
    encoder, made = Encoder(tokenizer()), []
    new = fast_engine.FastEngine._new
    monkeypatch.setattr(fast_engine.FastEngine, "_new", lambda self: made.append(1) or new(self))
    monkeypatch.setattr(fast_engine, "_NEW_WORDS_BUDGET", 10_000)
    monkeypatch.setattr(fast_engine, "_LEAST_PER_ENGINE", 10_000)
    results = {tuple(encoder.encode(["stone " * 1000])[0]) for _ in range(20)}
    assert (len(results), len(made)) == (1, 0)
    for block in range(10):
        encoder.encode([" ".join(f"w{block}{number:03}" for number in range(1000))])
    assert len(made) in (3, 4)


def test_a_tokenizer_that_cannot_be_loaded(tmp_path):
    with pytest.raises(OptionError, match="Cannot load the tokenizer"):
        Encoder(tmp_path)
    with pytest.raises(OptionError, match="tokenizer is a int"):
        Encoder(3)


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "t5", "bert"])
def test_a_models_folder_without_its_vocabulary_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(OptionError, match="holds no vocabulary"):
        Encoder(tmp_path)


def test_a_bare_sentencepiece_model_gets_the_way_to_convert_it(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    for path in (tmp_path, tmp_path / "tokenizer.model"):
        with pytest.raises(OptionError, match=r"SentencePiece.*save_pretrained"):
            Encoder(path)


def test_unigram_ties_fall_as_in_hugging_face(tmp_path, caplog):
    t5, text = tokenizer("google-t5/t5-small"), "Title -------"
    path, encoder = write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), Encoder(t5)
    expected = t5(text)["input_ids"]
    make = partial(graphs.pretrain, path, tokenizer=encoder, seq_len=len(expected), batch_size=1, repeat=False)
    assert take(make())[0]["input_ids"] == [expected]
    assert not caplog.text


@pytest.mark.parametrize("normalizer", [None, NFC()])
def test_new_characters_get_hugging_faces_ids(normalizer):
    """Each byte outside ASCII merges with the letter after it, unless a word ends between them."""
    alphabet = sorted(ByteLevel.alphabet())
    merges = [(byte, "a") for byte in alphabet if not byte.isascii()]
    backend = Tokenizer(BPE({token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}, merges))
    backend.pre_tokenizer, backend.normalizer = ByteLevel(add_prefix_space=False), normalizer
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend)
    fast, reference = Encoder(wrapped), Encoder(wrapped, engine="reference")
    points = [*range(0x700, 0x2000), *range(0xA700, 0xA900), *range(0x10000, 0x34000, 29), 0x323B0]
    texts = ["plain", *(f"{chr(point)}a b{chr(point)}\u0334" for point in points), "\u07fd", "\u05d0"]
    assert fast.engine == "gigatoken"
    assert all(map(np.array_equal, fast.encode(texts), reference.encode(texts)))


def test_ordinary_scripts_and_emoji_stay_on_the_fast_engine():
    texts = ["naïve “€5”", "東京、한국어！", "हिन्दी తెలుగు ไทย", "Việt ߊ", "😀🫠🫶𝐀𠮷", "the \U000323b0's mark"]
    assert NewCharacters(normalizes=True, splits_at_symbols=True).among([text.encode() for text in texts]) == [5]
