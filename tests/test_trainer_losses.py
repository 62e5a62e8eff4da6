"""Whoever computes a loss, its gradient is that of one large batch. Set-ups that cannot give that are refused."""

from functools import partial
from types import SimpleNamespace

import lightning
import pytest
import torch
from accelerate import Accelerator
from helpers import VECTORS, tokenizer
from lightning.pytorch.strategies import SingleDeviceStrategy
from processes import launch
from tiny_models import gradient_of, tiny
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling, TrainerCallback, TrainingArguments

from tokenloom import graphs
from tokenloom.graphs.trainers.accelerate import AcceleratedLoader
from tokenloom.graphs.trainers.lightning import LoaderDataModule
from tokenloom.graphs.trainers.transformers import LoaderTrainer
from tokenloom.schemas import OptionError

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
OPTIONS = {"tokenizer": tokenizer(), "seq_len": 128, "batch_size": 2}
ANSWERS = [{"prompt": f"Say {n}", "completion": "stone " * (1 + n * 3 % 7)} for n in range(7)]
PAIRS = [{"prompt": one["prompt"], "chosen": one["completion"], "rejected": "No"} for one in ANSWERS]
chats, pairs = partial(graphs.sft, ANSWERS, **OPTIONS), partial(graphs.dpo, PAIRS, **OPTIONS)
packed = partial(chats, packing="best_fit", seq_len=96)
masked = partial(graphs.mlm, [{"input_ids": [*range(5, 61)]}], **OPTIONS | {"seq_len": 8}, repeat=False)


class Strict(torch.nn.Module):
    """It takes no further key, and gives only its mean loss."""

    def __init__(self):
        super().__init__()
        self.inner = tiny()

    def forward(self, input_ids, position_ids, labels):
        return {"loss": self.inner(input_ids, position_ids=position_ids, labels=labels, use_cache=False).loss}


def of_tokens(outputs, labels, num_items_in_batch=None):
    total = cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return total / num_items_in_batch if num_items_in_batch else of_a_mask(outputs, labels[:, 1:])


def of_a_mask(outputs, labels):
    """Its gradient is NaN where there is no target."""
    logps, mask = outputs.logits[:, :-1].log_softmax(-1), labels != -100
    return -(logps.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * mask).sum() / mask.sum()


def of_pairs(outputs, labels, **_):
    losses = cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
    chosen, rejected = losses.chunk(2)
    return -logsigmoid(0.01 * (rejected - chosen)).mean()


def with_loss(function):
    class Own(LoaderTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs["input_ids"], inputs["attention_mask"])
            loss = function(outputs, inputs["labels"])
            return (loss, {"logits": outputs.logits}) if return_outputs else loss

    return Own


CASES = {
    "stock": (packed, tiny, None, LoaderTrainer),
    "BERT's mean": (
        masked,
        partial(tiny, "bert", kind=AutoModelForMaskedLM, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
        None,
        LoaderTrainer,
    ),
    "a strict forward": (packed, Strict, None, LoaderTrainer),
    "a function that divides": (chats, tiny, of_tokens, partial(LoaderTrainer, compute_loss_func=of_tokens)),
    "a subclass's mean": (chats, tiny, of_tokens, with_loss(of_tokens)),
    "a function of pairs": (pairs, tiny, of_pairs, partial(LoaderTrainer, compute_loss_func=of_pairs)),
    "a subclass of pairs": (pairs, tiny, of_pairs, with_loss(of_pairs)),
}


def trainer_of(loader, folder, model=None, kind=LoaderTrainer, others=None, **settings):
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, save_strategy="no", **settings)
    return kind(model or tiny(), args=args, train_dataset=loader, **others or {})


def one_step_of_each(folder):
    """The last batches have one row, or a filler."""
    found = {}

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            self.gradient = gradient_of(model)

    for name, (make, model, _, kind) in CASES.items():
        others = {"callbacks": [watch := Watch()], "eval_dataset": make(batch_size=1)}
        settings = {"gradient_accumulation_steps": 4, "num_train_epochs": 1, "max_grad_norm": 0, "learning_rate": 0}
        trainer = trainer_of(make(batch_size=1), folder, model(), kind, others, logging_steps=1, **settings)
        trainer.train()
        found[name] = trainer.state.log_history[0]["loss"], trainer.evaluate()["eval_loss"], watch.gradient
    return found


def test_any_loss_is_the_mean_over_ranks_and_accumulated_batches(tmp_path):
    for name, (loss, eval_loss, gradient) in launch(2, one_step_of_each, tmp_path)[0].items():
        make, model, function, _ = CASES[name]
        (batch,), model = make(batch_size=8, **{"cu_seqlens": False} if model is Strict else {}), model()
        inputs = {key: value for key, value in batch.items() if key != "use_cache" or not isinstance(model, Strict)}
        true = function(model(**inputs), batch["labels"]) if function else model(**inputs)["loss"]
        true.backward()
        assert [loss, eval_loss] == pytest.approx([true.item()] * 2, 1e-5), name
        assert (gradient - gradient_of(model)).norm() < 1e-4 * gradient.norm(), name


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(make, model, normalize=True, **settings):
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **QUIET, **settings)
    trainer.fit(Module(model), LoaderDataModule(make, normalize=normalize))
    return trainer.global_step


def a_strict_forward_is_served(folder):
    for make in (packed, partial(packed, cu_seqlens=False)):
        assert fit(make, Strict(), normalize=False) == 1
        batch = next(iter(AcceleratedLoader(make(), Accelerator(cpu=True), model=Strict(), normalize=False)))
        assert Strict()(**batch)["loss"] > 0
    (accelerator := Accelerator(cpu=True)).prepare(Strict())
    assert Strict()(**next(iter(AcceleratedLoader(packed(), accelerator, normalize=False))))["loss"] > 0
    with pytest.raises(OptionError, match="normalize=False"):
        fit(packed, Strict())
    with pytest.raises(OptionError, match=r"does not take cu_seq_lens_k.*cu_seqlens=False"):
        trainer_of(packed(cu_seqlens=True), folder, Strict()).train()


def a_call_of_the_users_own_is_served(folder):
    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(384, 4)

        def forward(self, idx):
            return self.embedding(idx).mean()

    class Own(LoaderTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"] if isinstance(inputs, dict) else inputs[0])

    with pytest.warns(UserWarning, match="not fully checked"):
        assert trainer_of(packed(), folder, Positional(), Own, max_steps=1).train().global_step == 1
    in_tuples = graphs.preset("seminat", VECTORS / "data" / "sliced_chats.jsonl", **OPTIONS)
    assert trainer_of(in_tuples, folder, Positional(), Own, max_steps=1).train().global_step == 1
    with pytest.raises(OptionError, match=r"(?s)does not take .*input_ids.*check=False"):
        trainer_of(packed(), folder, Positional(), max_steps=1).train()


def metrics_and_counts_are_right(folder):
    seen = []

    def metrics(prediction, compute_result):
        seen.append(int((prediction.label_ids != -100).sum()))
        return {"targets": sum(seen)} if compute_result else None

    others = {"eval_dataset": chats(), "compute_metrics": metrics}
    settings = {"batch_eval_metrics": True, "include_num_input_tokens_seen": "non_padding", "num_train_epochs": 1}
    trainer, (everything,) = trainer_of(packed(), folder, others=others, **settings), chats(batch_size=7)
    trainer.train()
    assert trainer.evaluate()["eval_targets"] == everything.info.num_targets
    assert trainer.state.num_input_tokens_seen == everything["attention_mask"].sum()


def set_ups_that_cannot_work_are_refused(folder):
    trainer = trainer_of(packed(), folder)
    trainer.args._n_gpu = 8
    for start in (trainer.train, partial(trainer.evaluate, packed())):
        with pytest.raises(OptionError, match=r"DataParallel.*torchrun"):
            start()
    for size, make, message in [
        ("sp_size", chats, "sequence parallelism"),
        ("cp_size", packed, r"would see each other\. Pass isolate=False"),
        ("cp_size", partial(chats, padding_side="left"), "Pad on the right"),
    ]:
        config = SimpleNamespace(**{"sp_size": 1, "cp_size": 1, "tp_size": 1, size: 2})
        trainer = trainer_of(make(), folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Accelerator, "parallelism_config", config)
            for start in (trainer.train, partial(AcceleratedLoader, make(), trainer.accelerator)):
                with pytest.raises(OptionError, match=message):
                    start()

    class Logging(LoaderTrainer):
        def compute_loss(self, *arguments, **others):
            return super().compute_loss(*arguments, **others)

    vision = {"name": "vision", "token": "<image>", "data_key": "images", "token_width": 3, "token_id": 380}
    with_images = [{"prompt": "<image> What?", "completion": "Stone", "images": ["a"]}]
    for kind in (LoaderTrainer, Logging):
        with pytest.raises(OptionError, match="does not depend on 'vision'"):
            trainer_of(graphs.multimodal(with_images, modalities=[vision], **OPTIONS), folder, kind=kind).train()
    for collator in (DataCollatorForLanguageModeling(tokenizer()), lambda records: records):
        with pytest.raises(OptionError, match="data_collator would not reach"):
            trainer_of(chats(), folder, others={"data_collator": collator})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenloom.graphs.trainers.lightning.DeepSpeedStrategy", SingleDeviceStrategy)
        endless = partial(chats, repeat=True)
        for make in (chats, partial(endless, max_tokens=3 * 256), partial(endless, epoch_size=6)):
            with pytest.raises(OptionError, match="DeepSpeed steps only after each 2 batches"):
                fit(make, tiny(), accumulate_grad_batches=2)
        assert fit(chats, tiny()) == fit(partial(endless, epoch_size=8), tiny(), accumulate_grad_batches=2) == 1


@pytest.mark.parametrize(
    "case",
    [
        a_strict_forward_is_served,
        a_call_of_the_users_own_is_served,
        metrics_and_counts_are_right,
        set_ups_that_cannot_work_are_refused,
    ],
)
def test_on_one_process(case, tmp_path):
    launch(1, case, tmp_path)
