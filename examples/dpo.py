"""A few steps of DPO (Rafailov et al., 2023) on a tiny model, with the reference's scores computed beforehand."""

import json
import tempfile
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from tokenloom import graphs
from tokenloom.schemas import Batch

BETA = 0.1


def dpo_loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = batch["labels"][:, 1:]
    logps = -cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none").view_as(targets).sum(1)
    chosen, rejected = logps.chunk(2)
    margin = (chosen - batch["ref_chosen_logps"]) - (rejected - batch["ref_rejected_logps"])
    return -logsigmoid(BETA * margin).mean()


def main() -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config).eval()  # Dropout would blur the comparison with the reference.
    adam, losses = torch.optim.AdamW(model.parameters(), lr=5e-2), []

    with tempfile.TemporaryDirectory() as folder:
        data, scores = Path(folder, "pairs.jsonl"), Path(folder, "reference.npz")
        pairs = [{"prompt": f"Is {2 * n} even?", "chosen": "Yes, it is.", "rejected": "Go away"} for n in range(6)]
        data.write_text("\n".join(map(json.dumps, pairs)))
        options = {"tokenizer": tokenizer, "seq_len": 128, "batch_size": 1}

        graphs.reference_logps(model, graphs.dpo(data, **options), scores)
        for batch in graphs.dpo(data, reference_logps=scores, **options):
            adam.zero_grad()
            (loss := dpo_loss(model, batch)).backward()
            adam.step()
            losses.append(loss.item())
            print(f"step {batch.info.step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
