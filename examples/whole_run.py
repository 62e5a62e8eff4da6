"""A whole run: five sources, an anneal, a batch that grows, and each source's loss. Needs tokenloom[trainer].

torchrun --nproc-per-node 2 examples/whole_run.py examples/whole_run.yaml checkpoints

First put text in the five folders that the recipe names, such as examples/data/web. `tokenloom plan` says if it is
enough. Stop the run, add files to any source, and start it again on any number of processes.
"""

import sys
from pathlib import Path

import tiny
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from tokenloom import graphs
from tokenloom.graphs.trainers.transformers import LoaderTrainer


def main(recipe, output):
    every = {"logging_steps": 10, "eval_strategy": "steps", "eval_steps": 50, "save_steps": 50}
    args = TrainingArguments(output, learning_rate=tiny.LEARNING_RATE, use_cpu=not torch.cuda.is_available(), **every)
    train = graphs.load(recipe, device=args.device)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=train.encoder.vocab_size, **sizes))
    validation = train.validation(max_tokens=5000)
    trainer = LoaderTrainer(model, args=args, train_dataset=train, eval_dataset=validation, loss_by_source=True)
    trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))


if __name__ == "__main__":
    tiny.run(lambda: main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__))
