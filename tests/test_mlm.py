from functools import partial

import numpy as np
import pytest
import torch
from helpers import check_layouts, check_resume, sentences, take, tokenizer, write_jsonl
from windows import whole_rows, write_domains, write_rows

from tokenloom import graphs
from tokenloom.schemas import OptionError, RecordError

MASK = 4


def mlm(data, **options):
    return graphs.mlm(data, **{"tokenizer": tokenizer(), "seq_len": 16, "batch_size": 4, **options})


def unmasked(batch):
    return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


@pytest.mark.parametrize(("scheme", "shares"), [("always", [1, 0, 0]), ("bert", [0.8, 0.1, 0.1])])
def test_rates(tmp_path, scheme, shares):
    tokens = np.random.RandomState(0).randint(9, 371, (200, 300))
    path = write_rows(tmp_path, [{"token_ids": row} for row in tokens], "parquet", 200)
    (batch,) = mlm(path, seq_len=256, batch_size=200, shuffle=False, mask_prob=0.3, mask_scheme=scheme)
    assert unmasked(batch).tolist() == tokens[:, :256].tolist()
    chosen = batch["labels"] != -100
    assert chosen.float().mean() == pytest.approx(0.3, abs=0.01)
    assert batch.info.num_targets == chosen.sum()
    assert len(chosen.unique(dim=0)) == 200
    written, right = batch["input_ids"][chosen], batch["labels"][chosen]
    replaced = (written != MASK) & (written != right)
    found = [fate.float().mean().item() for fate in (written == MASK, replaced, written == right)]
    assert found == pytest.approx(shares, abs=0.015)
    assert set(written[replaced].tolist()) <= set(range(9, 371))
    assert scheme == "always" or len(written[replaced].unique()) > 340


def test_padding_and_every_special_token_are_spared(tmp_path):
    assert 7 not in tokenizer().all_special_ids
    path = write_rows(tmp_path, [{"token_ids": np.array([1, 20, 7, 3, 21, 2])}])
    (batch,) = take(mlm(path, seq_len=8, mask_prob=1))
    assert batch["input_ids"] == [[1, MASK, 7, 3, MASK, 2, 3, 3]]
    assert batch["labels"] == [[-100, 20, -100, -100, 21, -100, -100, -100]]
    assert batch["attention_mask"] == [[1] * 6 + [0] * 2]


def test_raw_text_is_packed_with_the_tokenizers_own_special_tokens_and_trains(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    bert, texts = tokenizer("google-bert/bert-base-uncased"), sentences(10)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    (batch,) = mlm(path, tokenizer=bert, shuffle=False, batch_size=100)
    expected = [token for text in texts for token in bert(text)["input_ids"]]
    assert unmasked(batch)[batch["attention_mask"].bool()].tolist() == expected
    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    assert BertForMaskedLM(config)(**batch).loss.isfinite()


def test_masks_are_new_each_epoch_and_need_no_global_generator(tmp_path):
    root = write_domains(tmp_path)

    def epochs(global_seed):
        np.random.seed(global_seed), torch.manual_seed(global_seed)
        with mlm(root, shuffle=False, mask_prob=0.5, mask_scheme="bert") as loader:
            return [[batch["input_ids"].tolist() for batch in loader] for _ in range(2)]

    first, second = epochs(1)
    assert first != second
    assert epochs(2) == [first, second]


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("ready", [False, True])
def test_resume_and_world_sizes(tmp_path, ready, repeat):
    texts = [{"text": text} for text in sentences(3, seed=3, longest=100)]
    data = write_domains(tmp_path) if ready else write_jsonl(tmp_path / "a.jsonl", texts)
    make = partial(mlm, data, mask_scheme="bert", mask_prob=0.5, repeat=repeat, shuffle_window=4096, batch_size=6)
    check_resume(make, 8)
    check_layouts(make, rows_of=whole_rows)


def test_errors(tmp_path):
    path = write_rows(tmp_path, [{"token_ids": np.array([5000])}, {"token_ids": np.array([], np.int64)}])
    with pytest.raises(OptionError, match=r"no mask token.*add_special_tokens"):
        mlm(path, tokenizer=tokenizer("openai-community/gpt2"))
    with pytest.raises(OptionError, match="'always' or 'bert'"):
        mlm(path, mask_scheme="BERT")
    with pytest.raises(RecordError, match="row 0: the token id 5000"):
        take(mlm(path, shuffle=False))
    loader = mlm(path, on_error="skip")
    assert take(loader)[0]["labels"] == [[-100] * 16] * 2
    assert loader.stats()["counts"] == {"skipped/id_out_of_range": 1, "skipped/too_few_tokens": 1}
