"""A loop in the style of Hugging Face's examples. Its arguments are a text file and a folder.

`causal_lm_plain.py` is plain PyTorch, and `causal_lm.py` is its port. Compare them with `diff`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, default_data_collator, get_scheduler


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=4, help="the batches in a step")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--workers", type=int, default=1, help="the DataLoader's")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    blocks = tokens.unfold(0, args.block_size, args.block_size)
    dataset: Any = [{"input_ids": block, "labels": block} for block in blocks]
    loader = DataLoader(
        dataset,
        batch_size=args.batch_size,
        shuffle=True,
        collate_fn=default_data_collator,
        num_workers=args.workers,
    )

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = get_scheduler("linear", optimizer, args.steps // 10, args.steps)

    batches = (batch for _epoch in range(args.steps * args.accumulate) for batch in loader)
    for step in range(args.steps):
        for _ in range(args.accumulate):
            loss = model(**next(batches)).loss
            (loss / args.accumulate).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}")

    folder = args.out / "model"
    model.save_pretrained(folder)


if __name__ == "__main__":
    main()
