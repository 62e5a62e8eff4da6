"""Batch schedules, validation by source and each source's loss, under the trainers."""

import math
from functools import partial

import lightning
import pytest
import torch
from helpers import sentences, tokenizer, write_jsonl
from lightning.pytorch.loggers import CSVLogger
from processes import launch
from test_course import QUIET, SAVING, note, small, trained
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments

from tokenloom import graphs
from tokenloom.graphs.trainers import SourceLosses
from tokenloom.graphs.trainers.lightning import LoaderDataModule
from tokenloom.graphs.trainers.transformers import LoaderTrainer
from tokenloom.tools.inspect import inspect

RAMP = [[0, 1], [64, 2], [192, 4]]
plain = partial(graphs.pretrain, [{"input_ids": [n] * 8} for n in range(5, 55)], seq_len=8)


def rates_by_row(steps):
    return {rows[0]: rate for rate, rows in steps.values()}


def the_trainer_follows_a_ramp(folder):
    make = partial(plain, max_tokens=48 * 8)
    constant = rates_by_row(trained(make, folder, (1, 2)).steps)
    whole = trained(make, folder, (RAMP, 2), **SAVING)
    assert [len(rows) for _, rows in whole.steps.values()] == [2] * 4 + [4] * 4 + [8] * 3
    assert whole.args.max_steps == 11 and whole.lr_scheduler.get_last_lr()[0] == 0
    resumes = [trained(make, folder / "again", one, folder / "checkpoint-5") for one in ((RAMP, 2), (RAMP, 1), (2, 3))]
    for rates in (rates_by_row(run.steps) for run in (whole, *resumes)):
        assert rates == pytest.approx({row: constant[row] for row in rates}) and len(rates) >= 6

    # A checkpoint knows its own step and accumulation.
    view = inspect(make(batch_size=RAMP), state=folder / "checkpoint-5", optimizer_step=9)
    assert [batch.step for batch in view.batches] == [16, 17]

    counted = trained(plain, folder, (RAMP, 2), max_steps=10, **SAVING)
    assert len(counted.steps) == 10 and counted.lr_scheduler.get_last_lr()[0] == 0
    resumed = trained(plain, folder / "again", (RAMP, 2), folder / "checkpoint-6", max_steps=10)
    assert resumed.steps == {number: step for number, step in counted.steps.items() if number >= 6}
    epochs = trained(partial(plain, repeat=False), folder, (RAMP, 2), num_train_epochs=2)
    assert (epochs.loader.stats()["run_tokens"], epochs.lr_scheduler.get_last_lr()[0]) == (800, 0)
    assert epochs.args.max_steps == len(epochs.steps) == 19
    for options in {"skip_steps": range(17, 20), "max_tokens": 400}, {"repeat": False, "drop_last": True}:
        assert trained(partial(plain, **options), folder, (RAMP, 1)).lr_scheduler.get_last_lr()[0] == 0


def added_files_lengthen_the_schedule(folder):
    make = partial(graphs.pretrain, folder / "data", seq_len=8, repeat=False, allow_changes="files")
    settings = {"num_train_epochs": 1, "lr_scheduler_type": "linear", "warmup_steps": 0, "learning_rate": 1.0}
    write_jsonl(folder / "data" / "0.jsonl", [{"input_ids": [5] * 8}] * 8)
    trained(make, folder, (2, 1), **settings, **SAVING)
    write_jsonl(folder / "data" / "1.jsonl", [{"input_ids": [6] * 8}] * 12)
    rates = [rate for rate, _ in trained(make, folder, (2, 1), folder / "checkpoint-2", **settings).steps.values()]
    assert rates[1:] == pytest.approx([0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


def test_added_files_lengthen_the_trainers_schedule(tmp_path):
    launch(1, added_files_lengthen_the_schedule, tmp_path)


def test_the_trainers_rate_goes_by_tokens_unless_steps_are_given(tmp_path):
    launch(1, the_trainer_follows_a_ramp, tmp_path)


def mixed(**options):
    texts = {name: [{"text": text} for text in sentences(30, seed)] for seed, name in enumerate(("web", "books"))}
    mix = {name: {"data": own, "weight": 1} for name, own in texts.items()}
    options = {"batch_size": [[0, 1], [64, 2]], "max_tokens": 16 * 12} | options
    return graphs.pretrain(mix, tokenizer=tokenizer(), seq_len=16, holdout=3, **options)


def expected(loaders):
    losses, model = SourceLosses(loaders[0]), small()
    for batch in (batch for loader in loaders for batch in loader):
        losses.add_logits(batch, model(**batch).logits)
    return losses.means()


def trainer_logs(folder):
    loader, model, calls = mixed(), small(), []
    model.register_forward_hook(lambda module, *_: calls.append(module.training))
    settings = {"learning_rate": 0, "logging_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, save_strategy="no", **settings)
    data = {"train_dataset": loader, "eval_dataset": loader.validation(max_tokens=80)}
    trainer = LoaderTrainer(model, args=args, check=False, loss_by_source=True, **data)
    trainer.train()
    assert calls.count(True) == 4
    return {name: value for entry in trainer.state.log_history for name, value in entry.items()}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.steps = small(), {}

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch | {"is_marked": True}

    def training_step(self, batch):
        assert batch.pop("is_marked")
        note(self.steps, self.global_step, self.lr_schedulers().last_epoch, self.trainer.datamodule.info)
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        assert set(self.trainer.datamodule.info.sources) == {("web", "books")[dataloader_idx]}
        assert batch.pop("is_marked")
        self.model(**batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0)
        scheduler = {"scheduler": LambdaLR(optimizer, lambda step: 1), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def lightning_logs(folder):
    data = LoaderDataModule(mixed, lambda: data.loader.validation(max_tokens=80), loss_by_source=True)
    settings = QUIET | {"logger": CSVLogger(folder), "enable_checkpointing": False, "log_every_n_steps": 4}
    trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=1, **settings)
    trainer.fit(module := Module(), data)
    assert [(ticks, len(rows)) for ticks, rows in module.steps.values()] == [(0, 1), (1, 1), (2, 2), (3, 2)]
    return {name: float(value) for name, value in trainer.logged_metrics.items()}


@pytest.mark.parametrize(
    ("run", "key"), [(trainer_logs, "eval_{name}_{figure}"), (lightning_logs, "val_{figure}/{name}")]
)
def test_each_sources_loss_is_logged_over_all_ranks(tmp_path, run, key):
    figures = {f"loss/{name}": own["loss"] for name, own in expected([mixed()]).items()}
    for name, own in expected(list(mixed().validation(max_tokens=80).values())).items():
        figures |= {key.format(name=name, figure=figure): value for figure, value in own.items()}
    assert len(figures) == 6 and all(map(math.isfinite, figures.values()))
    for logged in launch(2, run, tmp_path):
        assert {name: logged[name] for name in figures} == pytest.approx(figures, rel=1e-5)
