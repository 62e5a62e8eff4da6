"""However a resume changes the size of its steps, a run ends on the same row and keeps its learning rate."""

import json
from functools import partial

import lightning
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from helpers import sentences, tokenizer, write_jsonl
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import launch
from tiny_models import tiny
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments

from tokenloom import graphs
from tokenloom.graphs.trainers.accelerate import AcceleratedLoader
from tokenloom.graphs.trainers.lightning import LoaderDataModule
from tokenloom.graphs.trainers.transformers import LoaderTrainer
from tokenloom.schemas import OptionError
from tokenloom.schemas.geometry import GEOMETRY

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
FIRST, OTHERS = (2, 2), [(2, 2), (4, 2), (1, 2), (5, 1)]
"""Batch sizes and accumulations."""
ENDS = {
    "max_tokens": ({"max_tokens": 39 * 8}, {}),
    "max_steps": ({}, {"max_steps": 10}),
    "max_steps in epochs": ({"repeat": False}, {"max_steps": 10}),
    "epochs": ({"repeat": False}, {"num_train_epochs": 2}),
    "a part of an epoch": ({"repeat": False}, {"num_train_epochs": 1.5}),
    "max_tokens in epochs": ({"repeat": False, "max_tokens": 39 * 8}, {}),
}


@pytest.fixture
def make(tmp_path):
    """An epoch has 23 rows."""
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": list(range(n, n + 4))} for n in range(5, 189, 4)])
    return partial(graphs.pretrain, data, seq_len=8, prefetch=0, workers=0)


def small():
    return tiny(hidden_size=8, intermediate_size=8, num_hidden_layers=1)


def note(steps, number, rate, info):
    rows = [(info.epoch, row) for row in info.global_rows if row >= 0]
    steps[number] = rate, steps.get(number, (0, []))[1] + rows


def assert_goes_on(resumed, whole, since):
    """Each step has the rate that its first row had in the unbroken run."""
    rate_of = {row: rate for number, (rate, rows) in whole.items() if number >= since for row in rows}
    assert [row for _, rows in resumed.values() for row in rows] == list(rate_of)
    assert [rate for rate, _ in resumed.values()] == pytest.approx([rate_of[rows[0]] for _, rows in resumed.values()])


class Noting(LoaderTrainer):
    def training_step(self, model, inputs, *others):
        note(self.steps, self.state.global_step, self.optimizer.param_groups[0]["lr"], inputs.info)
        return super().training_step(model, inputs, *others)


def trained(make, folder, layout, checkpoint=None, **settings):
    settings = {"save_strategy": "no", "warmup_steps": 2, "lr_scheduler_type": "cosine"} | settings
    args = TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, gradient_accumulation_steps=layout[1], **settings
    )
    trainer = Noting(small(), args=args, train_dataset=make(batch_size=layout[0]), check=False)
    trainer.steps = {}
    trainer.train(checkpoint and str(checkpoint))
    assert trainer.state.global_step == trainer.state.max_steps
    return trainer


SAVING = {"save_strategy": "steps", "save_steps": 1}


def the_trainer_ends_on_the_same_row(make, folder):
    for name, (options, settings) in ENDS.items():
        run, first = partial(trained, partial(make, **options), **settings), folder / name
        whole = run(first, FIRST, **SAVING)
        rates = [rate for rate, _ in whole.steps.values()]
        assert rates[2] == max(rates) > 5 * rates[-1] > whole.lr_scheduler.get_last_lr()[0] == 0, name
        for layout in OTHERS:
            resumed = run(folder, layout, first / "checkpoint-3")
            assert_goes_on(resumed.steps, whole.steps, 3)
            assert resumed.lr_scheduler.get_last_lr()[0] == 0, (name, layout)
        if name not in ("epochs", "max_steps in epochs"):
            continue
        second = run(folder / "second", (3, 1), first / "checkpoint-3", **SAVING)
        third = run(folder, FIRST, folder / "second" / "checkpoint-4")
        assert_goes_on({3: second.steps[3]} | third.steps, whole.steps, 3)
        assert not run(folder, (1, 1), folder / "second" / f"checkpoint-{second.state.global_step}").steps


def the_trainers_end_may_change(make, folder):
    whole = trained(make, folder, FIRST, max_steps=10, **SAVING)
    for the_same in (5, 7):  # Worked out anew from the tokens, or from the steps that were left.
        resumed = trained(make, folder, (4, 2), folder / "checkpoint-4", max_steps=the_same)
        assert_goes_on(resumed.steps, whole.steps, 4)
    for run, settings in [(make, {"max_steps": 14}), (partial(make, max_tokens=14 * 32), {})]:
        longer = trained(run, folder, (4, 2), folder / "checkpoint-4", **settings)
        assert (longer.loader.stats()["run_tokens"], longer.lr_scheduler.get_last_lr()[0]) == (14 * 32, 0)

    args = TrainingArguments(str(folder), use_cpu=True)
    for steps in (3, 5):
        LoaderTrainer(small(), args=args, train_dataset=make(batch_size=1, max_tokens=8 * steps))
        assert args.max_steps == steps, "the arguments serve another loader too"


def a_checkpoint_without_a_course_goes_on(make, folder):
    for name in ("max_tokens", "epochs"):
        run = partial(trained, partial(make, **ENDS[name][0]), **ENDS[name][1])
        whole, file = run(folder, FIRST, **SAVING), folder / "checkpoint-7" / "trainer_state.json"
        saved = json.loads(file.read_text())
        del saved["stateful_callbacks"]["tokenloom"]["course"]
        file.write_text(json.dumps(saved))
        assert_goes_on(run(folder, FIRST, file.parent).steps, whole.steps, 7)
        other = run(folder, (1, 2), file.parent)
        assert [*other.steps.values()][-1][1][-1] == [*whole.steps.values()][-1][1][-1]
        assert (other.steps[7][0], other.lr_scheduler.get_last_lr()[0]) == (whole.steps[7][0], 0)


def packed_epochs_hold_each_chat_once(make, folder):
    chats = [{"id": n, "prompt": "Say", "completion": text} for n, text in enumerate(sentences(40, 1, 12))]
    packed = partial(graphs.sft, chats, tokenizer=tokenizer(), seq_len=128, packing="best_fit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(GEOMETRY), "best_fit_rows", 2)
        patch.setitem(vars(GEOMETRY), "block_bytes", 300)
        loader = packed(batch_size=1)
        epochs = [[(batch.info.epoch, *batch.info.global_rows) for batch in loader] for _ in range(4)]
        assert len({len(epoch) for epoch in epochs}) > 1
        trainer = trained(packed, folder, (1, 1), num_train_epochs=4, logging_steps=1, warmup_steps=0)
    assert [row for _, rows in trainer.steps.values() for row in rows] == [row for epoch in epochs for row in epoch]
    assert all(rate > 0 for rate, _ in trainer.steps.values())
    logged = [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == sorted(logged)
    assert logged[: len(epochs[0])] == pytest.approx([(n + 1) / len(epochs[0]) for n in range(len(epochs[0]))])
    assert logged[-1] == 4


class Module(lightning.LightningModule):
    def __init__(self, total=None):
        super().__init__()
        self.model, self.steps, self.total = small(), {}, total

    def training_step(self, batch):
        note(self.steps, self.global_step, self.optimizers().param_groups[0]["lr"], self.trainer.datamodule.info)
        return self.model(**batch).loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        self.scheduler = LambdaLR(optimizer, lambda step: 1 - step / (self.total or self.trainer.max_steps))
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


def fit(make, layout, checkpoint=None, saver=None, total=None, **settings):
    settings |= {"callbacks": saver, "enable_checkpointing": bool(saver), "accumulate_grad_batches": layout[1]}
    module, data = Module(total), LoaderDataModule(partial(make, batch_size=layout[0]), check=False)
    lightning.Trainer(accelerator="cpu", **QUIET, **settings).fit(module, data, ckpt_path=checkpoint)
    assert module.trainer.max_steps == settings.get("max_steps", -1)
    return module


def lightning_ends_on_the_same_row(make, folder):
    saver = partial(ModelCheckpoint, filename="{step}", every_n_train_steps=1, save_top_k=-1)
    for number, (options, settings) in enumerate(
        [
            ({}, {"max_steps": 10}),
            ({"repeat": False}, {"max_steps": 10}),
            ({"max_tokens": 39 * 8}, {"max_steps": 10}),
            ({"repeat": False}, {"max_epochs": 2, "total": 12}),
        ]
    ):
        run, first = partial(fit, partial(make, **options), **settings), folder / str(number)
        whole = run(FIRST, saver=saver(first))
        for layout in OTHERS:
            resumed = run(layout, first / "step=3.ckpt")
            assert_goes_on(resumed.steps, whole.steps, 3)
            assert resumed.scheduler.get_last_lr() == [0]
        second = run((1, 1), first / "step=3.ckpt", saver(first / "second"))
        third = run(FIRST, first / "second" / "step=12.ckpt")
        assert_goes_on({n: second.steps[n] for n in range(3, 12)} | third.steps, whole.steps, 3)
    with pytest.raises(OptionError, match=r"schedule differs.*steps of 32 tokens"):
        fit(make, (4, 2), folder / "0" / "step=3.ckpt", max_steps=5)


def accelerated(make, folder, layout, checkpoint=None, total=20):
    accelerator, model, steps = Accelerator(cpu=True, gradient_accumulation_steps=layout[1]), small(), {}
    optimizer = torch.optim.SGD(model.parameters())
    batches = AcceleratedLoader(make(batch_size=layout[0], max_tokens=40 * 8), accelerator, check=False)
    scheduler = LambdaLR(optimizer, lambda step: min(step / 8, 1 - step / total))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if checkpoint:
        accelerator.load_state(checkpoint)
    number = 3 if checkpoint else 0
    for batch in batches:
        with accelerator.accumulate(model):
            note(steps, number, optimizer.param_groups[0]["lr"], batch.info)
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            scheduler.step()
        number += accelerator.sync_gradients
        if number == 3 and accelerator.sync_gradients and not checkpoint:
            accelerator.save_state(folder)
    assert (batches.steps, scheduler.get_last_lr()) == (10, [0])
    with pytest.raises(AttributeError, match="needs no skip_first_batches"):
        skip_first_batches(batches, 3)
    return steps


def joined(ranks):
    return {n: (rate, sorted(row for steps in ranks for row in steps[n][1])) for n, (rate, _) in ranks[0].items()}


def on_two_ranks(make, folder):
    steps = trained(partial(make, max_tokens=39 * 8), folder / "trainer", (1, 2), **SAVING).steps
    return steps, accelerated(make, folder / "accelerate", (1, 2))


def on_one_rank(make, folder, trainer_steps, accelerate_steps):
    resumed = trained(partial(make, max_tokens=39 * 8), folder, (1, 2), folder / "trainer" / "checkpoint-3")
    assert_goes_on(resumed.steps, trainer_steps, 3)
    for layout in OTHERS:
        assert_goes_on(accelerated(make, folder, layout, folder / "accelerate"), accelerate_steps, 3)
    with pytest.raises(OptionError, match=r"schedule differs.*on 2 processes"):
        accelerated(make, folder, FIRST, folder / "accelerate", total=10)


def test_a_resume_on_other_ranks(make, tmp_path):
    whole = zip(*launch(2, on_two_ranks, make, tmp_path), strict=True)
    launch(1, on_one_rank, make, tmp_path, *map(joined, whole))


@pytest.mark.parametrize(
    "case",
    [
        the_trainer_ends_on_the_same_row,
        the_trainers_end_may_change,
        a_checkpoint_without_a_course_goes_on,
        packed_epochs_hold_each_chat_once,
        lightning_ends_on_the_same_row,
    ],
)
def test_on_one_process(case, make, tmp_path):
    launch(1, case, make, tmp_path)
