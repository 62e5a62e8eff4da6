"""Lightning. Needs tokenloom[lightning].

torchrun --nproc-per-node 2 examples/train_lightning.py "data/*.jsonl.zst"
"""

import os

import lightning
import tiny
from lightning.pytorch.callbacks import ModelCheckpoint

from tokenloom.graphs.trainers.lightning import LoaderDataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return tiny.make_optimizer(self)


def main():
    args = tiny.parse_arguments(__doc__)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=os.environ.get("LOCAL_WORLD_SIZE", "auto"),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        max_steps=args.steps,
        accumulate_grad_batches=args.accumulate,
        callbacks=ModelCheckpoint(
            args.output, "last", every_n_train_steps=args.save_every, enable_version_counter=False
        ),
        logger=False,
    )
    data = LoaderDataModule(lambda: tiny.make_loader(args, trainer.strategy.root_device))
    last = args.output / "last.ckpt"
    trainer.fit(LanguageModel(tiny.make_model(args)), datamodule=data, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
