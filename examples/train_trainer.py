"""The transformers Trainer. Needs tokenloom[trainer].

torchrun --nproc-per-node 2 examples/train_trainer.py "data/*.jsonl.zst"
"""

import tiny
import torch
from transformers import TrainingArguments

from tokenloom.graphs.trainers.transformers import LoaderTrainer


def main():
    args = tiny.parse_arguments(__doc__)
    settings = TrainingArguments(
        output_dir=str(args.output),
        max_steps=args.steps,
        gradient_accumulation_steps=args.accumulate,
        save_steps=args.save_every,
        logging_steps=args.save_every,
        learning_rate=tiny.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=not torch.cuda.is_available(),
    )
    loader = tiny.make_loader(args, settings.device)
    trainer = LoaderTrainer(tiny.make_model(args), args=settings, train_dataset=loader)
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))


if __name__ == "__main__":
    tiny.run(main)
