from functools import partial

import pytest
from helpers import sentences, take, tokenizer, write_jsonl

from tokenloom import graphs
from tokenloom.schemas import OptionError
from tokenloom.tools.prepare import prepare
from tokenloom.tools.validate import validate

TALES = [{"text": f"{text}</s>"} for text in sentences(20)]
BOTH = r'a\.jsonl, line \d+: 20 of the first 20 .* </s>\. Pass special_tokens="parse" .* special_tokens="text"'


def pretrain(data, graph=graphs.pretrain, **options):
    return graph(data, tokenizer=tokenizer(), **{"seq_len": 16, "batch_size": 1, "repeat": False} | options)


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (graphs.pretrain, {}),
        (graphs.mlm, {}),
        (graphs.focused, {}),
        (graphs.context, {"num_context": 1, "context_size": 2}),
        (graphs.sliced, {"variant": "pretrain"}),
    ],
)
def test_tokens_spelt_in_most_texts_are_refused_and_both_remedies_work(tmp_path, graph, options):
    make = partial(pretrain, write_jsonl(tmp_path / "a.jsonl", TALES), graph, **options)
    with pytest.raises(OptionError, match=BOTH):
        take(make(), 1)
    for mode, counted in ("text", 20), ("parse", None):
        assert take(loader := make(special_tokens=mode))
        assert loader.stats()["counts"].get("unparsed/special_token") == counted


def test_the_tools_refuse_them_too(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TALES)
    options = {"tokenizer": tokenizer(), "seq_len": 16}
    for run in (
        pretrain(path).plan,
        partial(validate, "pretrain", path, **options),
        partial(prepare, "pretrain", path, out=tmp_path / "out", workers=0, **options),
    ):
        with pytest.raises(OptionError, match=BOTH):
            run()


def test_a_line_between_tales_is_no_stray(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{text}\nand so on\nthe end\n</s>\n" for text in sentences(5)))
    with pytest.raises(OptionError, match="5 of the first 20"):
        take(pretrain(tmp_path / "a.txt"), 1)


def test_strays_stay_text_and_what_counts_is_the_text_that_is_tokenized():
    crawl = [{"text": "the <s> tag"}, {"text": "a <pad> b </s>"}, *({"text": f"a < b | {n}"} for n in range(9))]
    (batch,) = take(loader := pretrain(crawl, seq_len=400))
    assert "the <s> tag" in tokenizer().decode(batch["input_ids"][0], skip_special_tokens=True)
    assert loader.stats()["counts"] == {"unparsed/special_token": 2}
    assert take(pretrain(TALES, transform=lambda record: {"text": record["text"].removesuffix("</s>")}))
    with pytest.raises(OptionError, match="source 'tales'"):
        take(pretrain({"crawl": crawl, "tales": TALES}), 1)


def test_a_state_from_before_the_refusal_goes_on_with_text(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tokenloom.graphs.run.loader.check_first_records", lambda *given: None)
        take(old := pretrain(TALES), 2)
    new = pretrain(TALES, special_tokens="text")
    new.load_state_dict(old.state_dict())
    assert take(new) == take(pretrain(TALES, special_tokens="text"))[2:]


def test_focused_adds_no_second_bos_or_eos():
    plain, spelt = ([{"text": form.format("the river")}] for form in ("{}", "<s>{}</s>"))
    found, expected = (take(pretrain(data, graphs.focused, special_tokens="parse"))[0] for data in (spelt, plain))
    assert all(found[key] == expected[key] for key in ("input_tokens", "target_tokens", "loss_masks"))
