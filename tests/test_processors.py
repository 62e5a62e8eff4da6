"""With a processor, a batch must be what the processor itself gives, and packed chats must stay apart."""

from copy import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from flash_kernels import use_kernels
from helpers import check_layouts, check_resume, write_jsonl
from PIL import Image
from tiny_models import tiny
from tiny_processors import FAMILIES, chats, expected, in_files, item, kind_of, model, processor, said, write_chats

from tokenloom import graphs, nodes
from tokenloom.schemas import Batch, Documents, OptionError, SchemaError, StateError
from tokenloom.schemas.plain import plain

each_family = pytest.mark.parametrize("family", FAMILIES)


def loader(family, data, graph="sft", images=(), **options):
    defaults = {"seq_len": 512, "batch_size": 6, "shuffle": False, "prefetch": 0}
    return getattr(graphs, graph)(data, processor=processor(family, **dict(images)), **defaults | options)


def assert_same(batch, theirs, *others):
    assert batch.keys() == {*theirs, *others}
    for name, value in theirs.items():
        torch.testing.assert_close(batch[name], value, atol=1e-5, rtol=0, msg=name)


def learnt(family, batch):
    return [processor(family).tokenizer.decode(labels[labels >= 0]) for labels in batch["labels"]]


@each_family
def test_the_batch_is_the_processors_own(family, tmp_path):
    all_chats = chats(kind_of(family))
    with loader(family, write_chats(tmp_path, kind_of(family), all_chats)) as made:
        (batch,) = made
        assert "items" in made.check(stock := model(family), loss=family != "qwen2_audio")
    assert_same(batch, expected(family, all_chats), "labels")
    assert [len(items) for items in batch.info.items] == [1, 0, 2, 1, 3, 1]
    for text, chat in zip(learnt(family, batch), all_chats, strict=True):
        for answer in chat[1::2]:
            _, words, text = text.lstrip().partition(answer["content"][0]["text"])
            assert words and not _ and text.startswith("<")
            text = text.partition(">")[2]
        assert not text
    assert stock(**batch).loss.isfinite()


@each_family
def test_pairs_verdicts_and_prompts(family, tmp_path):
    kind, bad = kind_of(family), [said("assistant", "No idea at all")]
    good = chats(kind, (2, 0, 3))
    asked = [chat[:-1] for chat in good]
    records = [
        {"prompt": prompt, "chosen": chat[-1:], "rejected": bad, f"{kind}s": paths}
        for number, chat in enumerate(good)
        for prompt, paths in [in_files(chat[:-1], tmp_path, number)]
    ]
    make = partial(loader, family, write_jsonl(tmp_path / "pairs.jsonl", records))
    (pairs,), (verdicts,), (prompts,) = make("dpo"), make("kto"), make("prompts")
    assert_same(pairs, expected(family, good + [prompt + bad for prompt in asked]), "labels", "loss_mask")
    in_turn = [side for chat in good for side in (chat, chat[:-1] + bad)]
    assert_same(verdicts, expected(family, in_turn), "labels", "loss_mask", "desirable")
    theirs = expected(family, asked, "left", prompt=True)
    assert_same(prompts, theirs, *([] if family.endswith("_vl") else ["position_ids"]))
    generate = partial(model(family).generate, max_new_tokens=3, do_sample=False)
    assert torch.equal(generate(**prompts), generate(**theirs))


@each_family
@pytest.mark.parametrize("batch_size", [1, 2])
@torch.no_grad()
def test_each_packed_chat_has_the_logits_that_it_has_alone(family, batch_size, tmp_path):
    all_chats, stock, seen = chats(kind_of(family), (1, 0, 2, 1, 3, 1, 0, 1)), model(family), 0
    data = write_chats(tmp_path, kind_of(family), all_chats)
    with loader(family, data, packing="best_fit", seq_len=320, batch_size=batch_size) as made:
        assert "isolation" in made.check(stock, loss=False)
        batches = list(made)
    for batch in batches:
        logits, positions = stock(**batch).logits, batch["position_ids"].view(-1, *batch["input_ids"].shape)[0]
        for row, origins in enumerate(batch.info.origins):
            edges = pairwise(
                [*(positions[row].diff(prepend=positions[row, :1]) != 1).nonzero().flatten().tolist(), 320]
            )
            for origin, (start, stop) in zip(origins, edges, strict=False):
                alone = stock(**expected(family, [all_chats[origin.position - 1]])).logits[0]
                torch.testing.assert_close(logits[row, start:stop], alone, atol=2e-4, rtol=0)
                seen += 1
    assert seen == len(all_chats) > sum(len(batch["input_ids"]) for batch in batches)


def test_the_check_refuses_what_would_train_wrongly(tmp_path):
    data = write_chats(tmp_path, "image", chats("image"))
    with pytest.raises(OptionError, match="does not depend on the processor's images"):
        loader("llava", data).check(tiny(vocab_size=400))
    other = model("llava")
    other.config.vision_feature_select_strategy = "full"
    with pytest.raises(OptionError, match="features and image tokens do not match"):
        loader("llava", data).check(other)

    class Usual(nodes.Map):
        takes = gives = Batch

        def apply(self, item):
            positions = item["position_ids"]
            if positions.ndim == 3:
                return Batch.of(item | {"position_ids": positions[:1].expand(4, -1, -1)}, item.info)
            starts = torch.arange(positions.shape[1]) * (positions.diff(prepend=positions[:, :1]) != 1)
            return Batch.of(
                item | {"position_ids": torch.arange(positions.shape[1]) - starts.cummax(1).values}, item.info
            )

    for family in "qwen2_5_vl", "gemma3":
        with pytest.raises(OptionError, match="other logits than it has alone"):
            loader(family, data, packing="best_fit", steps=[Usual.step()]).check(model(family))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "smolvlm"])
@torch.no_grad()
def test_flash_attention_keeps_the_chats_of_one_row_apart_and_fails_on_several(family, tmp_path, monkeypatch):
    use_kernels(monkeypatch)
    data, plain_model, flashing = write_chats(tmp_path, "image", chats("image") * 2), model(family), model(family)
    for module in flashing.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = "flash_attention_2"
    make = partial(loader, family, data, packing="best_fit", seq_len=200)
    assert "isolation" in make(batch_size=1).check(flashing)
    for batch in make(batch_size=1):
        torch.testing.assert_close(flashing(**batch).logits, plain_model(**batch).logits, atol=2e-4, rtol=0)
    with pytest.raises((AttributeError, TypeError), match=r"'str'|multiple values"):
        flashing(**next(iter(make(batch_size=2))))
    with pytest.raises(OptionError, match="Pass batch_size=1, which kept"):
        make(batch_size=2).check(flashing)


@each_family
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"packing": "best_fit"}, {"packing": "full"}])
def test_among_ranks_a_batch_of_text_uses_every_parameter_and_keeps_its_loss(family, options, tmp_path, monkeypatch):
    data, stock = write_chats(tmp_path, kind_of(family), chats(kind_of(family), (0, 0, 0, 0))), model(family)
    if options.get("packing") == "full":
        width = max(batch["input_ids"].shape[1] for batch in loader(family, data, batch_size=1))
        options = {"packing": "best_fit", "seq_len": width, "cu_seqlens": True, "seq_idx": True, "shift_labels": True}
    make = partial(loader, family, data, batch_size=2, rank=0, world_size=2, **options)
    among, place = next(iter(make())), nodes.PlaceItems.apply
    monkeypatch.setattr(nodes.PlaceItems, "apply", lambda node, batch: place(node.without_peers(), batch))
    alone = next(iter(make()))
    assert among.info.items == [[]] * len(among["input_ids"])
    stock(**alone).loss.backward()
    before = {name: one.grad for name, one in stock.named_parameters() if one.grad is not None}
    stock.zero_grad()
    stock(**among).loss.backward()
    after = {name: one.grad for name, one in stock.named_parameters() if one.grad is not None}
    assert len(after) > len(before) + 10
    for name, gradient in after.items():
        torch.testing.assert_close(gradient, before.get(name, 0 * gradient), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "smolvlm"])
def test_no_token_of_an_item_has_loss_and_no_truncation_cuts_one(family, tmp_path):
    chat = [said("user", "a"), said("assistant", "b"), said("user", item("image", 0), item("image", 1), "c")]
    data = write_chats(tmp_path, "image", [[*chat, said("assistant", "d")]])
    (whole,) = loader(family, data, train_on="all")
    assert not any(word in learnt(family, whole)[0] for word in ("image", "vision", "img", "row_"))
    is_item = whole["labels"][0] < 0
    first, kept = whole.info.items[0][0].start, set()
    for seq_len in range(first - 3, whole["input_ids"].shape[1]):
        with loader(family, data, train_on="all", seq_len=seq_len, overlong="truncate") as made:
            (batch,) = made
            count, width = len(batch.info.items[0]), batch["input_ids"].shape[1]
            assert made.stats()["counts"].get("cut/items", 0) == 2 - count
        assert torch.equal(batch["input_ids"], whole["input_ids"][:, :width])
        assert width == seq_len or is_item[width : seq_len + 1].all()
        kept.add((count, int(is_item[:width].sum())))
    assert sorted(count for count, _ in kept) == [0, 1, 2], "An item's tokens stay or go together."


def test_crops_that_the_processors_own_count_misses(tmp_path):
    images = [Image.new("RGB", size, "red") for size in [(1000, 280), (280, 600), (50, 50)]]
    all_chats = [[said("user", image, "a"), said("assistant", "b")] for image in images]
    (batch,) = loader("gemma3", write_chats(tmp_path, "image", all_chats), images={"do_pan_and_scan": True})
    assert_same(batch, expected("gemma3", all_chats, do_pan_and_scan=True), "labels")
    assert [items[0].tokens for items in batch.info.items] == [16, 12, 4]


def test_a_processor_that_does_more_than_is_known_is_refused():
    class Crossing(type(processor("llava"))):
        def __call__(self, *arguments, **keywords):
            output = super().__call__(*arguments, **keywords)
            return output | {"cross_attention_mask": torch.ones_like(output["input_ids"])}

    given = copy(processor("llava"))
    given.__class__ = Crossing
    with pytest.raises(OptionError, match="Crossing is not served: its cross_attention_mask depends on more"):
        graphs.sft([{}], processor=given, seq_len=9, batch_size=1)


@pytest.mark.parametrize("options", [{"packing": "best_fit", "seq_len": 200}, {}])
def test_the_resume_is_exact_and_the_worker_gives_the_same(options, tmp_path):
    data = write_chats(tmp_path, "image", chats("image", (1, 0, 2) * 6))
    make = partial(loader, "qwen3_vl", data, **{"batch_size": 2, "shuffle": True, "repeat": True} | options)
    check_resume(make, 3)
    check_layouts(make, rows_of=lambda batch: [[one.digest for one in row] for row in batch.info.items])
    with make(prefetch=None) as apart, make() as inline:
        for _, one, other in zip(range(3), apart, inline, strict=False):
            assert plain(one) == plain(other)
            assert one.info.items == other.info.items
        assert repr(apart).startswith("Worker")
        with pytest.raises(StateError, match="processor was"):
            make(images={"patch_size": 2}).load_state_dict(apart.state_dict())


def test_a_folder_and_the_options_that_do_not_fit(tmp_path):
    all_chats, given = chats("image", (1,)), processor("qwen2_5_vl")
    make = partial(graphs.sft, write_chats(tmp_path, "image", all_chats), seq_len=99, batch_size=1, prefetch=0)
    given.save_pretrained(tmp_path / "processor")
    (batch,) = make(processor=tmp_path / "processor")
    assert_same(batch, expected("qwen2_5_vl", all_chats), "labels")
    for options, message in [
        ({"tokenizer": given}, "Pass it as processor"),
        ({"processor": given.tokenizer}, "for text alone, pass tokenizer"),
        ({"processor": given, "tokenizer": tmp_path}, "brings its own tokenizer"),
        ({"processor": given, "chat_template": False}, "need its chat template"),
        ({"processor": given, "chat_template": "{{ messages[0].role }}"}, "prints no placeholder"),
        ({"processor": tmp_path}, "Cannot load the processor"),
        ({"tokenizer": given.tokenizer, "media_root": tmp_path}, "Pass processor"),
    ]:
        with pytest.raises(OptionError, match=message):
            make(**options)


def test_steps_of_your_own(tmp_path):
    all_chats = chats("image", (1, 2))
    make = partial(loader, "llava", write_chats(tmp_path, "image", all_chats))
    steps = [nodes.EncodeChats, nodes.AsRows, nodes.LoadItems, nodes.LabelPadded, nodes.PlaceItems]
    (batch,) = make("build", steps=[one.step() for one in steps])
    assert_same(batch, expected("llava", all_chats), "labels")
    with pytest.raises(OptionError, match="PlaceItems after it"):
        make("build", steps=[one.step() for one in steps[:-1]])

    class Behead(nodes.Map):
        takes = gives = Documents

        def apply(self, item):
            return item.with_ids([ids[9:] for ids in item.split()], [loss[9:] for loss in item.split_loss()])

    with pytest.raises(SchemaError, match="leave an item's tokens as they are"):
        list(make(steps=[Behead.step()]))
