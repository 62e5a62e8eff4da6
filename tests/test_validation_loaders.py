"""loader.validation(), and each source's loss."""

import json
import math
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import change_geometry, run_ranks, sentences, take, tokenizer, write_jsonl
from tiny_models import tiny
from torch.nn.functional import cross_entropy

from tokenloom import graphs
from tokenloom.graphs.trainers import SourceLosses
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError

pretrain = partial(graphs.pretrain, seq_len=4, batch_size=10)


def rows(first, count, **fields):
    return [{"input_ids": [n] * 4, **fields} for n in range(first, first + count)]


def numbers(loader, steps=None):
    return [n for batch in islice(loader, steps) for n in batch["input_ids"][:, 0].tolist()]


@pytest.mark.parametrize("holdout", [0.1, 7])
def test_no_record_is_shared_through_resumes_and_changes(tmp_path, holdout):
    for number, name in enumerate("abc"):
        write_jsonl(tmp_path / name / "0.jsonl", rows(1000 * number, 200))

    def mix(**weights):
        return {name: {"data": tmp_path / name, "weight": weight} for name, weight in weights.items()}

    trained, held, state = set(), {}, None
    for phase, weights in enumerate([{"a": [[0, 1], [400, 3]], "b": 1}, {"c": 2, "a": 1}, {"a": 2, "b": 1, "c": 1}]):
        make = partial(pretrain, mix(**weights), holdout=holdout, allow_changes=["sources", "weights", "files"])
        more, after = run_ranks(make, phase + 1, 100, 3, state)
        trained |= {ids[0] for ids, _ in more.values()}
        loader = make(batch_size=[[0, 2], [100, 4]])
        loaders = loader.validation()
        if state:
            loader.load_state_dict(state)
        assert list(loaders) == list(weights)
        for name, own in loaders.items():
            found = numbers(own)
            assert held.get(name, set()) <= set(found) and numbers(own) == found
            assert next(iter(own)).info.sources == [name] * 4
            held[name] = set(found)
        write_jsonl(tmp_path / "a" / f"more{phase}" / "1.jsonl", rows(5000 + 100 * phase, 50))
        state = after
    everything = {*range(200), *range(1000, 1200), *range(2000, 2200), *range(5000, 5050), *range(5100, 5150)}
    assert set().union(*held.values()) == everything - trained


def test_it_follows_a_state_that_is_loaded_later(tmp_path, monkeypatch):
    for folder, first in ("a", 0), ("b", 200):
        write_jsonl(tmp_path / folder / "0.jsonl", rows(first, 200))
    make = partial(pretrain, tmp_path, holdout=0.1, repeat=False)
    with monkeypatch.context() as earlier:
        change_geometry(earlier, holdout_by_path=True)
        trained, state = set(numbers(old := make())), old.state_dict()
    loader = make()
    (held,) = loader.validation().values()
    assert trained & set(numbers(held))
    loader.load_state_dict(state)
    assert set(numbers(held)) == set(range(400)) - trained


def test_flat_tokens_keep_their_holdout_at_another_length(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1, 200_001, dtype=np.int32))
    first = pretrain(tmp_path, holdout=0.01, seq_len=100, repeat=False)
    trained = {n for batch in first for n in batch["input_ids"].flatten().tolist()}
    longer = pretrain(tmp_path, holdout=0.01, seq_len=1000, repeat=False, allow_changes="seq_len")
    longer.load_state_dict(first.state_dict())
    held = {n for batch in longer.validation()["data"] for n in batch["input_ids"].flatten().tolist()}
    assert held - {0} == set(range(1, 200_001)) - trained != set()


def test_a_bound_gives_the_same_rows_on_any_ranks(tmp_path):
    for part in range(4):
        write_jsonl(tmp_path / f"{part}.jsonl", rows(1000 * part, 300))

    def bounded(batch_size, **place):
        return pretrain(tmp_path, holdout=100, max_tokens=8, shuffle=False, seed=batch_size, **place).validation(
            99, batch_size
        )["data"]

    alone = run_ranks(bounded, 1, 4, 99)[0]
    assert len(alone) == 25 and alone == run_ranks(bounded, 3, 2, 99)[0] and bounded(4).count() == 7
    assert len({ids[0] // 1000 for ids, _ in alone.values()}) > 2


def test_a_source_without_a_holdout_gives_its_validation_split(tmp_path):
    for split, first in ("train", 0), ("val", 100), ("test", 200):
        write_jsonl(tmp_path / "folder" / f"{split}.jsonl", rows(first, 20))
    marked = [*rows(300, 20, split="train"), *rows(400, 20, split="dev"), *rows(500, 20, split="test")]
    write_jsonl(tmp_path / "field.jsonl", marked)
    (tmp_path / "keys.json").write_text(json.dumps({"train": rows(600, 20), "validation": rows(700, 20)}))
    write_jsonl(tmp_path / "plain.jsonl", rows(800, 20))
    write_jsonl(tmp_path / "tested.jsonl", [*rows(900, 20, split="train"), *rows(950, 20, split="test")])
    loader = pretrain({path.stem: {"data": path, "weight": 1} for path in tmp_path.iterdir()})
    found = {name: sorted(numbers(own)) for name, own in loader.validation().items()}
    assert found == {name: list(range(n, n + 20)) for name, n in [("folder", 100), ("field", 400), ("keys", 700)]}
    assert loader.plan()["validation"]["field"] == {"holdout": 0, "split": "validation", "tokens": 80, "exact": True}
    (own,) = pretrain({"train": rows(0, 20), "validation": rows(100, 20)}).validation().values()
    assert sorted(numbers(own)) == list(range(100, 120))
    (own,) = pretrain([tmp_path / "folder", tmp_path / "plain.jsonl"]).validation().values()
    assert sorted(numbers(own)) == found["folder"]
    for options in {"dataset_split": "all"}, {"filter": lambda record: record["split"] == "dev"}:
        with pytest.raises(OptionError, match="No source holds anything out"):
            pretrain(tmp_path / "field.jsonl", **options).validation()


def test_a_source_that_holds_out_nothing_is_left_out_and_a_leak_is_refused(tmp_path, caplog):
    large, small = (write_jsonl(tmp_path / f"{n}.jsonl", rows(0, n)) for n in (2000, 2))
    loader = pretrain({"large": large, "small": small}, holdout=0.01)
    assert list(loader.validation()) == ["large"] and "'small' is too small" in caplog.text
    with pytest.raises(OptionError, match="'data' is too small"):
        pretrain(small, holdout=0.01).validation()
    twice = pretrain({"web": {"data": large, "holdout": 0.01}, "again": large})
    with pytest.raises(OptionError, match="'again' trains on records that 'web' keeps"):
        twice.validation()
    assert "'again' trains on" in twice.plan()["warnings"][-1]
    (tmp_path / "link.jsonl").symlink_to(large)
    with pytest.raises(OptionError, match="'again' trains on"):
        pretrain({"web": {"data": large, "holdout": 5}, "again": tmp_path / "link.jsonl"}).validation()


@pytest.mark.parametrize(("file", "holdout"), [("train.jsonl", 5), ("val.jsonl", 0)])
def test_what_a_source_that_has_left_trained_on_is_refused(tmp_path, file, holdout):
    for name, first in ("train", 0), ("train-2", 100), ("val", 200):
        write_jsonl(tmp_path / f"{name}.jsonl", rows(first, 20))
    take(first := pretrain({"old": tmp_path / file}), 1)
    renamed = pretrain({"new": {"data": tmp_path, "holdout": holdout}}, allow_changes="sources")
    loaders = renamed.validation()
    with pytest.raises(OptionError, match="'old' trains on"):
        renamed.load_state_dict(first.state_dict())
    assert list(loaders) == ["new"]


def test_each_sources_loss_is_the_mean_over_its_targets():
    texts = {name: sentences(40, seed) for seed, name in enumerate("ab")}
    mix = {name: [{"text": text} for text in own] for name, own in texts.items()}
    loader = graphs.pretrain(
        mix, tokenizer=tokenizer(), seq_len=256, batch_size=3, repeat=False, packing="best_fit", add_bos=True
    )
    model, ways, sums = tiny(), [SourceLosses(loader) for _ in range(2)], dict.fromkeys("ab", np.zeros(2))
    for batch in loader:
        logits, labels = model(**batch).logits.detach(), batch["labels"][:, 1:]
        losses = cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none")
        ways[0].add(batch, losses)
        ways[1].add_logits(batch, logits)
        for name, row, own, origins in zip(batch.info.sources, losses, labels, batch.info.origins, strict=True):
            assert {origin.source for origin in origins} == {name}
            sums[name] = sums[name] + [row.sum(), (own != -100).sum()]
    for way in ways:
        means = way.means()
        for name, (loss, targets) in sums.items():
            size = len("".join(texts[name]).encode())
            assert means[name] == pytest.approx({"loss": loss / targets, "bits_per_byte": loss / size / math.log(2)})
        assert way.means() == {}
    with pytest.raises(OptionError, match='reduction="none"'):
        ways[0].add(batch, torch.tensor(1.0))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_tokens_add_up_to_their_texts_bytes(name):
    encoder = Encoder(tokenizer(name), engine="reference")
    text = " the harbor was unbelievably quiet" + {"o": " in 東京 🙂", "g": " at the café" * ("t5" in name)}[name[0]]
    assert encoder.token_bytes[encoder.encode([text])[0]].sum() == len(text.encode())
    assert not encoder.token_bytes[list(encoder.special)].any()
