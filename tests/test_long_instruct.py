import json
import random
from collections import Counter

import pytest
import torch
from helpers import (
    check_layouts,
    check_resume,
    check_vector,
    sentences,
    take,
    tokenizer,
    vector_cases,
    write_jsonl,
)
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

from tokenloom import graphs
from tokenloom.nodes import Encoder
from tokenloom.nodes.tasks.instruct.tokenize import encode_joined
from tokenloom.schemas import OptionError, RecordError

ENCODER = Encoder(tokenizer(), "parse")
EOS = 2
SPLITS = ["encoder_first", "decoder_first", "head"]


def long_instruct(data, **options):
    sizes = {"seq_len": 16, "num_context": 3, "context_size": 4, "batch_size": 3}
    return graphs.long_instruct(data, **{"tokenizer": ENCODER, **sizes, **options})


def examples(count):
    pairs = zip(sentences(count, 1, 18), sentences(count, 2, 8), strict=True)
    return [{"instruction": question + "\n", "output": answer, "id": n} for n, (question, answer) in enumerate(pairs)]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl.zst", examples(20))


@pytest.mark.parametrize("case", vector_cases("long_instruct_"))
def test_the_originals_batches(case):
    check_vector(case)


def by_the_rules(split, partial, total, question, k, c, d):
    """The positions in each context, and those in the decoder."""
    tokens = list(range(total))
    if split == "decoder_first":
        first = tokens[:-d]
        contexts = [first[at : at + c] for at in range(0, len(first), c)][:k] or [[]]
        if partial == "drop" and len(contexts) > 1 and len(contexts[-1]) < c:
            contexts.pop()
        return contexts, tokens[-d:]
    if split == "head":
        tokens = tokens[-d:]
        used, least = max(0, min(len(tokens) // c - 1, k)), 1
        decoder = tokens[used * c :]
    elif total > k * c + d:
        used, least, decoder = k, k, tokens[-d:]
    else:
        used, least = 0 if question < 2 * c else min(question // c - 1, k), k
        decoder = tokens[used * c :]
    return [tokens[n * c : n * c + c] for n in range(used)] + [[]] * (least - used), decoder


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("seed", range(12))
def test_batches_follow_the_rules_at_random_sizes(tmp_path, split, seed):
    chance, records = random.Random(seed), examples(45)
    k, c, d = chance.randint(1, 5), chance.randint(1, 7), chance.randint(1, 30)
    partial, train_on, add_eos = ["pad", "drop"][seed % 2], ["answer", "all"][seed % 3 == 0], seed % 5 > 0
    partial = partial if split == "decoder_first" else "pad"
    options = {"split": split, "partial_context": partial, "train_on": train_on, "add_eos": add_eos}
    path = write_jsonl(tmp_path / "a.jsonl", records)
    loader, counts = long_instruct(path, num_context=k, context_size=c, seq_len=d, **options), Counter()
    for batch in loader:
        expected = []
        for record in (records[number] for number in batch.info.ids):
            ids = tokenizer()(record["instruction"] + record["output"])["input_ids"] + [EOS] * add_eos
            question = len(tokenizer()(record["instruction"])["input_ids"])
            expected.append((ids, question, *by_the_rules(split, partial, len(ids), question, k, c, d)))
        most, longest = (max(len(row[side]) for row in expected) for side in (2, 3))
        assert {value.dtype for value in batch.values()} == {torch.int64}
        for number, (ids, question, contexts, decoder) in enumerate(expected):
            room, contexts = longest - len(decoder), contexts + [[]] * (most - len(contexts))
            assert {key: value[number].tolist() for key, value in batch.items()} == {
                "input_ids": [ids[at] for at in decoder] + [EOS] * room,
                "attention_mask": [1] * len(decoder) + [0] * room,
                "labels": [ids[at] if at >= question or train_on == "all" else -100 for at in decoder] + [-100] * room,
                "encoder_input_ids": [[ids[at] for at in context] + [EOS] * (c - len(context)) for context in contexts],
                "encoder_attention_mask": [[int(at < max(1, len(context))) for at in range(c)] for context in contexts],
                "query_length": len(decoder),
            }
            encoded = [at for context in contexts for at in context]
            counts.update(examples=1, lost=len(ids) - len(decoder) - len(encoded))
            counts.update(moved=sum(at >= question for at in encoded))
    found = Counter(loader.stats()["counts"])
    assert counts["examples"] == len(records)
    assert counts["lost"] == found["cut/overlong_tokens"] + found["cut/partial_context_tokens"]
    assert counts["moved"] == found["cut/answer_tokens_in_encoder"]


PIECES = [
    *["the", "river", "un", "believ", "able", "ing", "s", "'s", "A", "42", "1999", ".", "...", "?", "東", "京", "😀"],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\t", "\u00a0", "e", "\u0301", "ﬁ", "\u200b", "\U0010ffff", "▁"],
    *["<s>", "</s>", "<mask>", "<|im_end|>", "<|endoftext|>", "[SEP]", "a" * 45, "=" * 37, " " * 41, "7" * 34],
]


def llama_like():
    """BPE over the whole text, with no split into words, as Llama 2 has."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=specials, show_progress=False)
    backend.train_from_iterator([*sentences(100), *PIECES[-4:]], trainer)
    config = json.loads(backend.to_str())
    config["added_tokens"] = config["added_tokens"][:3]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(config)), eos_token="</s>")


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "llama-like",
    ],
)
def test_the_answer_starts_where_hugging_faces_offsets_say(name):
    reference, chance = llama_like() if name == "llama-like" else tokenizer(name), random.Random(0)
    texts = ["".join(chance.choices(PIECES, k=chance.randint(0, 30))) for _ in range(1500)]
    pairs = [(text[:at], text[at:]) for text in texts for at in [chance.randint(0, len(text))]]
    expected = reference(texts, add_special_tokens=False, return_offsets_mapping=True)
    found = encode_joined(Encoder(reference, "parse"), pairs)
    assert [ids.tolist() for ids, _ in found] == expected["input_ids"]
    for (question, answer), (ids, before), spans in zip(pairs, found, expected["offset_mapping"], strict=True):
        in_answer = [number for number, (_, end) in enumerate(spans) if end > len(question)]
        assert before == min(in_answer, default=len(ids)), (question, answer)


@pytest.mark.parametrize(
    ("name", "instruction", "output", "trained"),
    [
        ("openai-community/gpt2", "It is unbeliev", "able, yes", " unbelievable, yes<|endoftext|>"),
        ("openai-community/gpt2", "Answer: ", "yes", " yes<|endoftext|>"),
        ("openai-community/gpt2", "Answer:\n\n", "yes", "yes<|endoftext|>"),
        ("FacebookAI/roberta-base", "Answer:", " yes", " yes</s></s>"),
    ],
)
def test_a_straddling_token_and_all_after_it_have_loss(tmp_path, name, instruction, output, trained):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": instruction, "output": output}])
    (batch,) = long_instruct(path, tokenizer=tokenizer(name), engine="reference")
    assert tokenizer(name).decode(batch["labels"][batch["labels"] != -100]) == trained


def test_special_tokens_are_parsed_unless_told(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "a<|im_end|>", "output": "the"}])
    options = {"tokenizer": tokenizer(), "context_size": 32}
    assert 8 in take(long_instruct(path, **options))[0]["input_ids"][0]
    assert 8 not in take(long_instruct(path, special_tokens="text", **options))[0]["input_ids"][0]


def test_min_length_counts_the_tokens_before_any_cut(data):
    lengths = [len(tokenizer()(record["instruction"] + record["output"])["input_ids"]) + 1 for record in examples(20)]
    least = sorted(lengths)[10]
    loader = long_instruct(data, split="head", seq_len=4, min_length=least)
    kept = sorted(number for batch in loader for number in batch.info.ids)
    assert kept == [number for number, length in enumerate(lengths) if length >= least]
    assert loader.stats()["counts"]["dropped/too_short"] == 20 - len(kept) > 0


def test_a_filler_has_no_loss(data):
    *_, last = long_instruct(data, batch_size=6, rank=2, world_size=3)
    assert (last.info.filler, last.info.num_targets, last["num_items_in_batch"]) == ([True], 0, 1)


def rows_of(batch):
    """Each row without what pads it to the others."""
    rows = []
    for number, length in enumerate(batch["query_length"]):
        contexts = [context for context in batch["encoder_input_ids"][number].tolist() if set(context) != {EOS}]
        rows.append([contexts, *(batch[key][number, :length] for key in ("input_ids", "labels"))])
    return rows


@pytest.mark.parametrize(("split", "repeat"), [("encoder_first", False), ("decoder_first", True), ("head", False)])
def test_resume_and_layouts(data, split, repeat):
    options = {"split": split, "repeat": repeat, "lanes": 1 + repeat, "shuffle_window": 1000, "min_length": 12}
    check_resume(lambda: long_instruct(data, **options), steps=9)
    check_layouts(lambda **place: long_instruct(data, **options, **place), rows_of=rows_of)


def test_bad_records_and_options(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*examples(1), {"instruction": "a", "answer": "b"}])
    with pytest.raises(RecordError, match='line 2: no field "output" \\(found: instruction, answer\\)'):
        take(long_instruct(path))
    assert [batch.info.ids for batch in long_instruct(path, on_error="skip")] == [[0]]
    with pytest.raises(OptionError, match="'encoder_first', 'decoder_first' or 'head'"):
        long_instruct(path, split="encoder")
    with pytest.raises(OptionError, match="no eos token"):
        long_instruct(path, tokenizer=tokenizer("google-bert/bert-base-uncased"))


def test_the_sharedllm_instruct_preset(data):
    with graphs.preset("sharedllm_instruct", data, tokenizer=ENCODER, batch_size=2) as loader:
        batch = next(iter(loader))
    assert batch["encoder_input_ids"].shape == (2, 16, 256)
    assert batch["query_length"] == batch["attention_mask"].sum(1).tolist()
    assert loader.options.seq_len == 4096


def test_the_sharedllm_preset(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(sentences(700))}])
    with graphs.preset("sharedllm", path, tokenizer=tokenizer(), batch_size=1) as loader:
        batch = next(iter(loader))
    assert (batch["input_ids"].shape, batch["encoder_input_ids"].shape) == ((1, 4096), (1, 4, 1024))
