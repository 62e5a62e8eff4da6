"""The TRL trainers must compute what TRL computes from the same examples, and resume exactly."""

import json
import runpy
import warnings
from functools import cache, partial

import pytest
import torch
from datasets import Dataset
from helpers import ROOT, VECTORS, sentences, write_jsonl
from peft import LoraConfig
from processes import launch
from tiny_models import gradient_of, tiny
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tokenloom import graphs
from tokenloom.graphs.trainers.trl import LoaderDPOTrainer, LoaderSFTTrainer
from tokenloom.schemas import OptionError

QUESTIONS, GOOD, BAD = (sentences(11, seed, 3) for seed in range(3))
CHATS = [
    {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
    for question, answer in zip(QUESTIONS, GOOD, strict=True)
]
PAIRS = [
    {"prompt": chat["prompt"], "chosen": chat["completion"], "rejected": [{"role": "assistant", "content": bad}]}
    for chat, bad in zip(CHATS, BAD, strict=True)
]
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False, "max_grad_norm": 0}
LORA = partial(LoraConfig, r=2, init_lora_weights=False, task_type="CAUSAL_LM")


@cache
def tokenizer():
    """Nothing follows the end of a turn here. TRL would train on it, and tokenloom would not."""
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    return AutoTokenizer.from_pretrained(VECTORS / "tokenizer", chat_template=template)


class Watch(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(gradient_of(model))


def trained(trainer, checkpoint=None):
    trainer.add_callback(watch := Watch())
    trainer.train(checkpoint)
    return watch.gradients


def assert_alike(ours, theirs):
    """Two steps, each over all the examples, so that their order does not matter."""
    for mine, other in zip(trained(ours), trained(theirs), strict=True):
        assert (error := (mine - other).norm() / other.norm()) < 1e-4, error
    assert ours.state.log_history[-1]["train_loss"] == pytest.approx(theirs.state.log_history[-1]["train_loss"], 1e-5)
    scores, true = ours.evaluate(), theirs.evaluate()
    assert scores["eval_loss"] == pytest.approx(true["eval_loss"], 1e-5)
    if ours.loader is not None:
        real = sum(batch.info.num_tokens for batch in ours.loader.twin())
        assert scores["eval_num_tokens"] == 2 * real
        assert 2 * real == true["eval_num_tokens"] or getattr(theirs.args, "packing", False), "TRL counts that padding"


def settings(folder, **others):
    return QUIET | {"output_dir": str(folder), "num_train_epochs": 2, "learning_rate": 0.1, "optim": "sgd"} | others


def as_one_batch(folder, **others):
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 11)
    return settings(folder, save_strategy="no", **sizes, **others)


def sft_equals_trl(folder):
    data = Dataset.from_list(CHATS)
    for packed, lora in [(False, None), (True, None), (True, LORA)]:
        make = partial(graphs.sft, data, tokenizer=tokenizer(), batch_size=2, seq_len=160)
        make = partial(make, packing="best_fit") if packed else make
        args = SFTConfig(**settings(folder, gradient_accumulation_steps=6, save_strategy="no"))
        ours = LoaderSFTTrainer(tiny(), args, None, make(), make(), peft_config=lora and lora())
        args = SFTConfig(**as_one_batch(folder, packing=packed, max_length=160))
        assert_alike(ours, SFTTrainer(tiny(), args, None, data, data, tokenizer(), peft_config=lora and lora()))
    assert ours.evaluate({"held": make()})["eval_held_loss"] == ours.evaluate()["eval_loss"]
    args = SFTConfig(**as_one_batch(folder))
    mixed = LoaderSFTTrainer(tiny(), args, train_dataset=data, eval_dataset=make())
    assert_alike(mixed, SFTTrainer(tiny(), args, None, data, data, tokenizer()))


def dpo_equals_trl(folder):
    data, reference = Dataset.from_list(PAIRS), partial(tiny, initializer_range=0.05)
    make = partial(graphs.dpo, data, tokenizer=tokenizer(), batch_size=4, seq_len=160)
    graphs.reference_logps(reference(), make(), folder / "logps.npz")
    for stored, lora in [(None, None), (folder / "logps.npz", None), (None, LORA)]:
        args = DPOConfig(**settings(folder, gradient_accumulation_steps=3, save_strategy="no"))
        loaders = make(reference_logps=stored, padding_side="left"), make(reference_logps=stored)
        given = None if stored or lora else reference()
        ours = LoaderDPOTrainer(tiny(), given, args, None, *loaders, peft_config=lora and lora())
        assert ours.ref_model is given
        args, given = DPOConfig(**as_one_batch(folder)), None if lora else reference()
        assert_alike(ours, DPOTrainer(tiny(), given, args, None, data, data, tokenizer(), peft_config=lora and lora()))
        scores = ours.evaluate({"held": loaders[1]}) | ours.evaluate(loaders[1])
        assert scores["eval_held_loss"] == scores["eval_loss"] == ours.evaluate()["eval_loss"]


def refusals(folder):
    options = {"tokenizer": tokenizer(), "seq_len": 160, "batch_size": 2}
    chats, pairs = graphs.sft(CHATS, **options), graphs.dpo(PAIRS, **options)

    def sft(loader, model=None, check=True, **others):
        return LoaderSFTTrainer(model or tiny(), SFTConfig(**settings(folder, **others)), None, loader, check=check)

    def dpo(loader, **others):
        return LoaderDPOTrainer(tiny(), tiny(), DPOConfig(**settings(folder, **others)), train_dataset=loader)

    for wrong, message in [
        (lambda: sft(pairs), "LoaderDPOTrainer"),
        (lambda: dpo(chats), "no preference pairs"),
        (lambda: dpo(pairs, precompute_ref_log_probs=True), r"graphs\.reference_logps"),
        (lambda: dpo(graphs.preset("cream_dpo", PAIRS, **options)), "own structure"),
        (lambda: sft(graphs.sft(CHATS, ignore_index=3, **options)), "ignore_index=3"),
        (lambda: sft(graphs.sft(CHATS, train_on="all", **options), completion_only_loss=True), "would not reach"),
        (lambda: dpo(graphs.dpo(PAIRS, consistency="mean", **options)), "does not use consistency"),
        (lambda: sft(chats, chat_template_path="other.jinja"), "Give the loader chat_template"),
    ]:
        with pytest.raises(OptionError, match=message):
            wrong()
    of_both = {"max_length": 64, "pad_to_multiple_of": 8, "dataset_num_proc": 2}
    of_both |= {"data_seed": 0, "train_sampling_strategy": "sequential"}
    of_sft = {"eos_token": "<|im_end|>", "packing_strategy": "wrapped"}
    for make, unused in [(partial(sft, chats), of_both | of_sft), (partial(dpo, pairs), of_both)]:
        for given in (unused, {}):
            with warnings.catch_warnings(record=True, action="always") as caught:
                make(**given)
            assert {str(one.message).split()[0] for one in caught if "on a loader" in str(one.message)} == given.keys()
    for loader, option in [
        (chats, "pad_to_multiple_of"),
        (graphs.sft(CHATS, packing="best_fit", **options), "seq_len"),
        (graphs.sft(CHATS, packing="best_fit", **options | {"seq_len": 256}), None),
        (graphs.sft(CHATS, pad_to_multiple_of=128, **options | {"seq_len": 256}), None),
    ]:
        args = SFTConfig(**settings(folder))
        args.pad_to_multiple_of = "auto"  # As the config leaves it on an H100.
        with warnings.catch_warnings(record=True, action="always") as caught:
            LoaderSFTTrainer(tiny(), args, None, loader)
        advice = [str(one.message).partition("the loader's ")[2] for one in caught if "on a loader" in str(one.message)]
        assert advice == ([f"{option} a multiple of 128."] if option else [])
    args, held = SFTConfig(**settings(folder, max_length=64)), Dataset.from_dict({"text": GOOD})
    with pytest.warns(UserWarning, match="formatting_func has no effect"):
        LoaderSFTTrainer(tiny(), args, None, chats, held, formatting_func=lambda record: record["text"])
    with pytest.warns(UserWarning, match="max_length has no effect on a loader, which has seq_len"):
        LoaderSFTTrainer(tiny(), args, None, chats, held)
    with pytest.raises(OptionError, match="see each other"):
        sft(graphs.sft(CHATS, packing="best_fit", **options), tiny("bloom"), max_steps=1).train()


def on_one_process(folder):
    for check in (sft_equals_trl, dpo_equals_trl, refusals):
        check(folder)


def test_losses_and_gradients_are_those_of_trl_and_misfits_are_refused(tmp_path):
    launch(1, on_one_process, tmp_path)


def runs(folder, world_size, checkpoints):
    """Each trainer's gradients and last score, from the start or from each checkpoint. An epoch has three steps."""
    options = {"tokenizer": tokenizer(), "batch_size": 2 // world_size, "seq_len": 160}
    found = {}
    for name, kind, config in [("sft", LoaderSFTTrainer, SFTConfig), ("dpo", LoaderDPOTrainer, DPOConfig)]:
        make = partial(getattr(graphs, name), folder / f"{name}.jsonl", **options)
        for step in checkpoints:
            saving = {"save_strategy": "no"} if step else {"save_steps": 1}
            args = config(**settings(folder / name, gradient_accumulation_steps=2, optim="adamw_torch", **saving))
            args.learning_rate = 1e-3
            trainer = kind(tiny(), args=args, train_dataset=make(), eval_dataset=make(), peft_config=LORA())
            gradients = trained(trainer, step and str(folder / name / f"checkpoint-{step}"))
            found[name, step] = torch.stack(gradients), trainer.evaluate()
            trainer.accelerator.wait_for_everyone()
    return found


def test_a_resume_is_exact_on_two_processes_and_goes_on_on_one(tmp_path):
    write_jsonl(tmp_path / "sft.jsonl", CHATS), write_jsonl(tmp_path / "dpo.jsonl", PAIRS)
    (two, _), (one,) = launch(2, runs, tmp_path, 2, [None, 2, 3]), launch(1, runs, tmp_path, 1, [2])
    for name in ("sft", "dpo"):
        unbroken, scores = two[name, None]
        assert len(unbroken) == 6
        assert all(torch.equal(two[name, step][0], unbroken[step:]) for step in (2, 3))
        assert (one[name, 2][0] - unbroken[2:]).norm() / unbroken[2:].norm() < 1e-4, "only the sums' order differs"
        assert one[name, 2][1]["eval_loss"] == pytest.approx(scores["eval_loss"], 1e-4)


def example(folder):
    script = runpy.run_path(str(ROOT / "examples" / "finetune_trl.py"))
    tiny().save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    script["main"](str(folder / "model"), str(folder / "out"))


def test_the_example_on_a_small_model(tmp_path):
    launch(1, example, tmp_path)
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["peft_type"] == "LORA"
