"""The adapters' other ways to save, count epochs and validate, on two real processes."""

import importlib
import json
import sys
from functools import partial
from itertools import islice

import lightning
import pytest
import torch
from accelerate import Accelerator
from helpers import unique_documents, write_jsonl
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import launch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from tokenloom import graphs
from tokenloom.graphs.trainers import optimizer_steps
from tokenloom.graphs.trainers.accelerate import AcceleratedLoader
from tokenloom.graphs.trainers.lightning import LoaderDataModule
from tokenloom.graphs.trainers.transformers import LoaderTrainer
from tokenloom.schemas.errors import OptionError, StateError

BATCHES = 5  # In an epoch of 17 rows on two ranks. The last has one row, and a filler.


@pytest.fixture
def make(tmp_path):
    ids = [token for record in unique_documents(40) for token in record["input_ids"]][: 16 * 8 + 3]
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids[at : at + 5]} for at in range(0, len(ids), 5)])
    return partial(graphs.pretrain, data, seq_len=8, batch_size=2, repeat=False)


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=140, initializer_range=1.0, **sizes))


def rows_in(batch):
    return batch["input_ids"].tolist()


def steps_of(loader, epochs):
    """The rows of each batch of each optimizer step, with two batches to a step."""
    batches = [[rows_in(batch) for batch in loader] for _ in range(epochs)]
    assert len(batches[0]) == BATCHES
    return [epoch[at : at + 2] for epoch in batches for at in range(0, BATCHES, 2)]


class Noting(LoaderTrainer):
    def train(self, *args):
        self.steps = {}
        super().train(*args)
        return list(self.steps.values())

    def compute_loss(self, model, inputs, **others):
        assert len(inputs.info.global_rows) == len(inputs["input_ids"])
        if model.training:
            self.steps.setdefault(self.state.global_step, []).append(rows_in(inputs))
        return super().compute_loss(model, inputs, **others)


def trainer_of(loader, folder, eval_dataset=None, compute_metrics=None, **settings):
    args = TrainingArguments(str(folder), use_cpu=True, gradient_accumulation_steps=2, disable_tqdm=True, **settings)
    return Noting(
        tiny_model(), args=args, train_dataset=loader, eval_dataset=eval_dataset, compute_metrics=compute_metrics
    )


def trainer_epochs(make, folder):
    for name, options in [("unknown length", {}), ("known length", {"repeat": True, "epoch_size": 17})]:
        expected = steps_of(make(**options), 2)
        settings = {"num_train_epochs": 2, "save_strategy": "epoch", "eval_strategy": "epoch"}
        trainer = trainer_of(make(**options), folder / name, make(), **settings)
        assert rows_in(next(iter(trainer.get_train_dataloader()))) == expected[0][0]
        assert trainer.train() == expected, "a look at the batches costs the run none"
        assert [entry["epoch"] for entry in trainer.state.log_history if "eval_loss" in entry] == [1, 2]
        trainer.accelerator.wait_for_everyone()
        again = trainer_of(make(**options), folder / "again", make(), **settings)
        assert again.train(str(folder / name / "checkpoint-3")) == expected[3:]
    with pytest.raises(OptionError, match="made for 1 data-parallel ranks, but the trainer has 2"):
        trainer_of(make(world_size=1), folder).train()


def test_trainer_counts_epochs_and_resumes_between_them(make, tmp_path):
    launch(2, trainer_epochs, make, tmp_path)


def trainer_scores(make, folder):
    def metrics(prediction):
        return {"targets": int((prediction.label_ids != -100).sum())}

    held = make()
    next(iter(held))  # A look at the data must not cost the evaluation a batch.
    return trainer_of(make(), folder, {"held": held}, metrics).evaluate()


def test_trainer_evaluates_each_target_once(make, tmp_path):
    (everything,) = make(batch_size=17)
    for scores in launch(2, trainer_scores, make, tmp_path):
        assert scores["eval_held_loss"] == pytest.approx(tiny_model()(**everything).loss.item(), rel=1e-5)
        assert scores["eval_held_targets"] == everything.info.num_targets


def trainer_faults(make, folder):
    with pytest.raises(OptionError, match="endless"):
        trainer_of(make(repeat=True), folder)
    with pytest.raises(OptionError, match="must end"):
        trainer_of(make(), folder, make(repeat=True)).evaluate()
    no_targets = trainer_of(make(seq_len=1), folder, max_steps=1, logging_nan_inf_filter=False)
    no_targets.train()
    assert no_targets.state.log_history[-1]["train_loss"] == 0
    no_targets.accelerator.wait_for_everyone()
    file = folder / "checkpoint-1" / "trainer_state.json"
    with pytest.raises(StateError, match="seq_len"):
        trainer_of(make(), folder).train(True)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stateful_callbacks": {}}))
    with pytest.raises(StateError, match="no loader state"):
        trainer_of(make(seq_len=1), folder).train(True)


def test_trainer_refuses_what_would_go_wrong_silently(make, tmp_path):
    launch(1, trainer_faults, make, tmp_path)


def accelerate_breaks(make, folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    stream = [rows_in(batch) for batch in islice(make(repeat=True), 8)]
    batches = AcceleratedLoader(make(repeat=True), accelerator)

    def train(count, batches=batches):
        done = []
        for batch in islice(batches, count):
            with accelerator.accumulate():
                done.append((rows_in(batch), accelerator.sync_gradients))
            assert batch.info.global_rows
        return done

    expected = list(zip(stream, [False, True] * 4, strict=True))
    assert train(3) == expected[:3]
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    assert train(4) == expected[3:7], "a break within a step loses no batch"
    accelerator.load_state(folder)
    assert train(4) == expected[2:6], "a step that was under way starts again"

    finite = AcceleratedLoader(make(), accelerator)
    assert [accelerator.gradient_state.end_of_dataloader for _ in finite] == [False] * 4 + [True]
    assert [steps for _, steps in train(None, finite)] == [False, True, False, True, True]
    with pytest.raises(OptionError, match="made for 1 data-parallel ranks"):
        AcceleratedLoader(make(world_size=1), accelerator)


def test_accelerate_saves_and_breaks_within_a_step(make, tmp_path):
    launch(2, accelerate_breaks, make, tmp_path)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.steps, self.epochs, self.validated = tiny_model(), {}, {}, []

    def training_step(self, batch):
        assert self.trainer.datamodule.info.num_targets == (batch["labels"] != -100).sum()
        self.steps.setdefault(self.global_step, []).append(rows_in(batch))
        self.epochs[self.global_step] = self.current_epoch, self.trainer.datamodule.info.epoch
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.validated.append(rows_in(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SaveEverywhere(ModelCheckpoint):
    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.saved.append((f"{self.dirpath}/{len(self.saved)}.ckpt", trainer.global_step))
            trainer.save_checkpoint(self.saved[-1][0])

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = save


def fit(data, checkpoint=None, callbacks=None, kind=Module, **settings):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    settings |= {"callbacks": callbacks, "enable_checkpointing": bool(callbacks), "accumulate_grad_batches": 2}
    module = kind()
    lightning.Trainer(strategy="ddp", devices=2, **quiet, **settings).fit(module, data, ckpt_path=checkpoint)
    return module


def lightning_resumes(make, folder, validate, settings):
    expected, validation = steps_of(make(), 2), make if validate else None
    saver = SaveEverywhere(folder)
    saver.saved = []
    module = fit(LoaderDataModule(make, validation), callbacks=saver, **settings)
    assert list(module.steps.values()) == expected
    if validate:
        assert module.validated[-2 * BATCHES :] == 2 * [rows_in(batch) for batch in make()]
    for checkpoint, step in saver.saved:
        module = fit(LoaderDataModule(make, validation), checkpoint, **settings)
        assert module.steps == dict(list(enumerate(expected))[step:]), checkpoint
        assert all(theirs == ours for theirs, ours in module.epochs.values()), checkpoint


@pytest.mark.parametrize(
    ("validate", "settings"),
    [
        (False, {"max_epochs": 2}),
        (True, {"max_steps": 6}),
        (True, {"max_epochs": 2, "val_check_interval": 2}),
    ],
)
def test_lightning_resumes_from_a_checkpoint_of_any_hook(make, tmp_path, validate, settings):
    launch(2, lightning_resumes, make, tmp_path, validate, settings)


def lightning_passes(make, folder):
    endless = partial(make, repeat=True)
    stream = [rows_in(batch) for batch in islice(endless(), 12)]
    data, saver = LoaderDataModule(endless), ModelCheckpoint(folder)
    first = fit(data, callbacks=saver, max_epochs=2, limit_train_batches=3)
    second = fit(LoaderDataModule(endless), saver.best_model_path, max_epochs=4, limit_train_batches=3)
    assert [batch for step in (first.steps | second.steps).values() for batch in step] == stream

    data = LoaderDataModule(endless)
    fit(data, max_steps=2)
    assert rows_in(next(iter(data.loader))) == stream[4], "the batches read ahead are given back"

    class Other(LoaderDataModule):
        pass

    class Scheduled(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1 / self.trainer.estimated_stepping_batches)

    with pytest.raises(OptionError, match="estimated_stepping_batches"):
        fit(LoaderDataModule(make), kind=Scheduled, max_epochs=1)
    with pytest.raises(StateError, match="no loader state"):
        fit(Other(endless), saver.best_model_path, max_epochs=4)
    with pytest.raises(OptionError, match="made for 1 data-parallel ranks"):
        fit(LoaderDataModule(partial(make, world_size=1)), max_steps=1)


def test_lightning_loses_no_batch_when_it_leaves_a_pass(make, tmp_path):
    launch(2, lightning_passes, make, tmp_path)


def test_a_step_without_a_target_has_loss_zero(make):
    step = next(optimizer_steps(make(seq_len=1), 2))
    assert [tiny_model()(**batch).loss.item() for batch in step] == [0, 0]


def test_normalizing_can_be_turned_off(make):
    assert not any("num_items_in_batch" in batch for batch in next(optimizer_steps(make(), 2, normalize=False)))


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("transformers", "accelerate", "trainer"),
        ("accelerate", "accelerate", "accelerate"),
        ("lightning", "lightning.pytorch", "lightning"),
        ("trl", "trl", "trl"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, module, package, extra):
    monkeypatch.delitem(sys.modules, f"tokenloom.graphs.trainers.{module}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "tokenloom\[{extra}\]"'):
        importlib.import_module(f"tokenloom.graphs.trainers.{module}")
