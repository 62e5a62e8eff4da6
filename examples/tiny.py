"""What the train_*.py scripts share: their arguments, a loader, and a model small enough for a CPU.

All four train the same model on the same rows. Start one again after a crash, on any number of processes, and it goes
on from its last checkpoint.
"""

import argparse
import gc
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tokenloom import graphs

LEARNING_RATE = 1e-3


def parse_arguments(description, arguments=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help='files of records with a "text" field')
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"), help="the folder for checkpoints")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4, help="rows per process")
    parser.add_argument("--accumulate", type=int, default=2, help="batches per optimizer step")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps in all")
    parser.add_argument("--save-every", type=int, default=20, help="optimizer steps between checkpoints")
    parser.add_argument("--finite", action="store_true", help="read in epochs, not as an endless stream")
    return parser.parse_args(arguments)


def make_loader(args, device=None):
    return graphs.pretrain(
        args.data,
        tokenizer=args.tokenizer,
        seq_len=args.seq_len,
        batch_size=args.batch_size,
        repeat=not args.finite,
        device=device,
    )


def make_model(args):
    torch.manual_seed(0)
    vocabulary = len(AutoTokenizer.from_pretrained(args.tokenizer))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, max_position_embeddings=args.seq_len, **sizes))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)


def newest(folders):
    """Of folders named step-N, the one with the highest N, or None."""
    return max(folders, key=lambda folder: int(folder.name.removeprefix("step-")), default=None)


def run(main):
    """Frees the model before the process group: gloo can deadlock if a DDP model is the last to hold that."""
    main()
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
