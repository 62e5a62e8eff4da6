"""A few steps of supervised fine-tuning on a tiny model, on the CPU."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tokenloom import graphs


def main() -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-2), []

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        chats = [{"prompt": f"What follows {n}?", "completion": f"It is {n + 1}."} for n in range(20)]
        data.write_text("\n".join(map(json.dumps, chats)))

        for batch in graphs.sft(data, tokenizer=tokenizer, seq_len=112, batch_size=1, packing="best_fit"):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            print(f"step {batch.info.step}: loss {losses[-1]:.2f} over {batch.info.num_targets} tokens")
    return losses


if __name__ == "__main__":
    main()
