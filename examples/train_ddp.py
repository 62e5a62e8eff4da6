"""Plain PyTorch, with DistributedDataParallel and torch.distributed.checkpoint.

torchrun --nproc-per-node 2 examples/train_ddp.py "data/*.jsonl.zst"
"""

import os
from contextlib import nullcontext

import tiny
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from tokenloom.graphs.trainers import optimizer_steps


def checkpoint_of(model, optimizer, loader, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "loader": loader, "step": step}


def main():
    args = tiny.parse_arguments(__doc__)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    loader = tiny.make_loader(args, device)
    model = DistributedDataParallel(tiny.make_model(args).to(device))
    optimizer = tiny.make_optimizer(model)

    step = 0
    # .metadata is written last, so a save that was cut short is passed over.
    if folder := tiny.newest(file.parent for file in args.output.glob("step-*/.metadata")):
        saved = checkpoint_of(model, optimizer, loader, step)
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        step = saved["step"]

    while step < args.steps:
        for batches in optimizer_steps(loader, args.accumulate, device):
            total = torch.zeros((), device=device)
            for batch in batches:
                with nullcontext() if batch is batches[-1] else model.no_sync():
                    loss = model(**batch).loss / args.accumulate
                    loss.backward()
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % args.save_every == 0:
                dcp.save(checkpoint_of(model, optimizer, loader, step), checkpoint_id=args.output / f"step-{step}")
                dist.all_reduce(total)
                if dist.get_rank() == 0:
                    print(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")
            if step == args.steps:
                break
    loader.close()


if __name__ == "__main__":
    tiny.run(main)
