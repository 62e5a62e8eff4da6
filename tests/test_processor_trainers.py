"""From chats with images, the trainers must compute what TRL does, and a rank without an image must not stall."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from datasets import Dataset
from helpers import sentences
from processes import launch
from test_trl import settings, tokenizer, trained
from test_trl_rewards import config
from tiny_models import gradient_of, tiny
from tiny_processors import chats, item, kind_of, model, processor, write_chats
from torch.distributed.fsdp import fully_shard
from transformers import TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from tokenloom import graphs
from tokenloom.graphs.trainers import optimizer_steps
from tokenloom.graphs.trainers import trl as ours
from tokenloom.graphs.trainers.transformers import LoaderTrainer
from tokenloom.schemas import OptionError


def turns(role, seed):
    return [[{"role": role, "content": f"{n} {words}"}] for n, words in enumerate(sentences(4, seed, 3))]


ASKED, GOOD, BAD = turns("user", 0), turns("assistant", 1), turns("assistant", 2)
IMAGES = [[item("image", 10 * n + at) for at in range(count)] for n, count in enumerate((1, 2, 1, 1))]


def table(**columns):
    return Dataset.from_dict({"prompt": ASKED, "images": IMAGES} | columns)


def without_breaks(family):
    """Nothing follows the end of a turn here. TRL would train on it, and tokenloom would not."""
    made = deepcopy(processor(family))
    made.chat_template = made.chat_template.replace("<|im_end|>\n", "<|im_end|>").replace(
        "<end_of_turn>\n", "<end_of_turn>"
    )
    return made


def loader(graph, data, family, batch_size, **options):
    return graph(data, processor=without_breaks(family), batch_size=batch_size, seq_len=160, prefetch=0, **options)


def of_the_tower(stock):
    return torch.cat(
        [one.detach().flatten() for name, one in stock.named_parameters() if "vis" in name or "audio" in name]
    )


def assert_alike(mine, theirs):
    before = of_the_tower(mine.model)
    for one, other in zip(trained(mine), trained(theirs), strict=True):
        assert (error := (one - other).norm() / other.norm()) < 1e-4, error
    assert not torch.equal(before, of_the_tower(mine.model))


def equal_to_trl(folder, family):
    stock, given, args = partial(model, family), partial(without_breaks, family), partial(config, learning_rate=0.01)
    data = table(completion=GOOD)
    for options in {}, {"packing": "best_fit"}:
        mine = ours.LoaderSFTTrainer(
            stock(), args(SFTConfig, folder, 4), None, loader(graphs.sft, data, family, 2, **options)
        )
        assert_alike(mine, SFTTrainer(stock(), args(SFTConfig, folder), None, data, None, given()))

    # The first two differ in their images alone.
    same = {"prompt": ASKED[:1] * 4, "chosen": GOOD[:1] * 4, "rejected": BAD[:1] * 4}
    data = table(**same, images=[IMAGES[0], [IMAGES[0][0].rotate(180)], *IMAGES[2:]])
    make = partial(loader, graphs.dpo, data, family, 2)
    graphs.reference_logps(stock(1), make(), folder / "logps.npz")
    for reference, pairs in (stock(1), make()), (None, make(reference_logps=folder / "logps.npz")):
        mine = ours.LoaderDPOTrainer(stock(), reference, args(DPOConfig, folder, 2), None, pairs)
        assert_alike(mine, DPOTrainer(stock(), stock(1), args(DPOConfig, folder), None, data, None, given()))
    with pytest.raises(OptionError, match="reads text alone"):
        ours.LoaderRewardTrainer._refuse_misfit(object.__new__(ours.LoaderRewardTrainer), make())

    data = table(prompt=ASKED[:1] * 4, completion=GOOD, label=[True, False] * 2)
    verdicts = loader(graphs.kto, data, family, 4, shuffle=False)
    mine = ours.LoaderKTOTrainer(stock(), stock(1), args(KTOConfig, folder, size=4), None, verdicts)
    theirs = KTOTrainer(stock(), stock(1), args(KTOConfig, folder, size=4), None, data, None, given())
    assert_alike(mine, theirs)
    assert [step["kl"] for step in mine.state.log_history[:2]] == pytest.approx(
        [step["kl"] for step in theirs.state.log_history[:2]], 1e-4
    )

    suppressed = {"suppress_tokens": list(range(371, 400))}
    sampling = {
        "num_generations": 2,
        "max_completion_length": 4,
        "shuffle_dataset": False,
        "generation_kwargs": suppressed,
    }
    make_args = partial(args, GRPOConfig, folder, 2, 4, **sampling)
    own_kind, stock_kind = (type("Trainer", (Seeded, kind), {}) for kind in (ours.LoaderGRPOTrainer, GRPOTrainer))
    mine = own_kind(stock(), by_ids, make_args(), loader(graphs.prompts, table(), family, 2, shuffle=False))
    assert_alike(mine, stock_kind(stock(), by_ids, make_args(), table(), processing_class=given()))


class Seeded:
    def _generate_single_turn(self, *arguments):
        torch.manual_seed(0)
        return super()._generate_single_turn(*arguments)


def by_ids(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_the_gradients_are_those_of_trl(family, tmp_path):
    launch(1, equal_to_trl, tmp_path, family)


def on_ranks(folder, ranks):
    """In some steps only one rank has an item, and in some none has."""
    found = {}
    for family, options in ("qwen3_vl", {"packing": "best_fit", "seq_len": 70}), ("smolvlm", {}), ("qwen2_audio", {}):
        data = folder / kind_of(family) / "chats.jsonl"
        options = {"processor": processor(family), "batch_size": 2 // ranks, "seq_len": 160, "prefetch": 0} | options
        make = partial(graphs.sft, data, shuffle=False, **options)
        for step in None, 1:
            saving = {"save_strategy": "no"} if step else {"save_steps": 1}
            args = TrainingArguments(
                **settings(folder / family / str(ranks), ddp_find_unused_parameters=False, **saving)
            )
            trainer = LoaderTrainer(model(family), args=args, train_dataset=make())
            before = of_the_tower(trainer.model)
            found[family, step] = trained(trainer, step and f"{args.output_dir}/checkpoint-{step}")
            assert not torch.equal(before, of_the_tower(trainer.model))
            trainer.accelerator.wait_for_everyone()
        assert all(map(torch.equal, found[family, 1], found[family, None][1:])), family
        if ranks > 1:
            assert any(not any(batch.info.items) for batch in make(rank=1, world_size=2))
    if ranks > 1:
        sharded = model("smolvlm")
        for module in sharded.model.vision_model, *sharded.model.text_model.layers, sharded:
            fully_shard(module)
        with graphs.sft(
            folder / "image" / "chats.jsonl", shuffle=False, **options | {"processor": processor("smolvlm")}
        ) as made:
            made.check(sharded)
            (batch,) = next(optimizer_steps(made, 1))
            sharded(**batch).loss.backward()
        assert torch.allclose(gradient_of(sharded), found["smolvlm", None][0], atol=1e-5)
        preferences_on_two_ranks(folder)
        grpo_on_other_terms(folder)
    else:
        renamed_weights_are_loaded(folder / "mixtral")
    return {family: gradients[0] for (family, step), gradients in found.items() if not step}


def preferences_on_two_ranks(folder):
    """The last step is short, too."""
    data = [
        {"prompt": ASKED[n % 4], "chosen": GOOD[n % 4], "rejected": BAD[n % 4], "images": IMAGES[0] * (n % 2 == 0)}
        for n in range(5)
    ]
    stock, make = (
        partial(model, "qwen2_5_vl"),
        partial(loader, data=data, family="qwen2_5_vl", batch_size=2, shuffle=False),
    )
    args = partial(config, folder=folder, learning_rate=0.01, num_train_epochs=1)
    single = [
        {"prompt": one["prompt"], "completion": one["chosen"], "label": True, "images": one["images"]} for one in data
    ]
    sampling = {
        "num_generations": 2,
        "max_completion_length": 3,
        "generation_kwargs": {"suppress_tokens": list(range(371, 400))},
    }
    for trainer in (
        ours.LoaderDPOTrainer(
            stock(), stock(1), args(DPOConfig, ddp_find_unused_parameters=False), None, make(graphs.dpo)
        ),
        ours.LoaderKTOTrainer(
            stock(), stock(1), args(KTOConfig, ddp_find_unused_parameters=False), None, make(graphs.kto, data=single)
        ),
        ours.LoaderGRPOTrainer(stock(), by_ids, args(GRPOConfig, size=4, **sampling), make(graphs.prompts)),
    ):
        gradients = trained(trainer)
        assert len(gradients) == 2
        assert all(one.isfinite().all() and one.any() for one in gradients)


def grpo_on_other_terms(folder):
    asked = [{"prompt": ASKED[n], "audio": item("audio", n) if n % 2 else None} for n in range(4)]
    make = partial(loader, graphs.prompts, asked, "qwen2_audio", 1, shuffle=False)
    args = partial(config, GRPOConfig, folder, size=2, num_generations=2, max_completion_length=3, num_train_epochs=1)
    trainer = ours.LoaderGRPOTrainer(model("qwen2_audio"), by_ids, args(), make())
    assert trainer.generation_config.suppress_tokens == [processor("qwen2_audio").audio_token_id]
    before = of_the_tower(trainer.model)
    trainer.train()
    assert not torch.equal(before, of_the_tower(trainer.model))
    with pytest.raises(OptionError, match="ddp_find_unused_parameters=True"):
        ours.LoaderGRPOTrainer(model("qwen2_audio"), by_ids, args(ddp_find_unused_parameters=False), make()).train()


def renamed_weights_are_loaded(folder):
    class Own(type(tiny("mixtral"))):
        def __init__(self, config, needed):
            super().__init__(config)

    make = partial(graphs.sft, [{"prompt": ASKED[0], "completion": GOOD[0]}], tokenizer=tokenizer(), seq_len=99)
    found = []
    for checkpoint in None, f"{folder}/checkpoint-1":
        torch.manual_seed(0)
        args = TrainingArguments(**settings(folder, save_steps=1))
        trainer = LoaderTrainer(Own(tiny("mixtral").config, 1), args=args, train_dataset=make(batch_size=1))
        found.append(trained(trainer, checkpoint)[-1])
    assert torch.equal(*found)


def test_a_rank_without_an_item_changes_nothing_and_the_resume_is_exact(tmp_path):
    for kind in "image", "audio":
        (tmp_path / kind).mkdir()
        write_chats(tmp_path / kind, kind, chats(kind, (1, 0, 0, 0, 0, 0, 1, 0)))
    (two, _), (one,) = launch(2, on_ranks, tmp_path, 2), launch(1, on_ranks, tmp_path, 1)
    for family, gradient in one.items():
        assert (two[family] - gradient).norm() / gradient.norm() < 1e-4, family
