"""A loop in the style of Hugging Face's examples. Its arguments are a text file and a folder.

`causal_lm_plain.py` is plain PyTorch, and `causal_lm.py` is its port. Compare them with `diff`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, default_data_collator, get_scheduler

import ft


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


def main(session: ft.Session) -> ft.Exit:
    args = parse_args()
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
    session.shard(model, next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = get_scheduler("linear", optimizer, args.steps // 10, args.steps)

    session.restore({"model": model, "optim": optimizer, "scheduler": scheduler})
    for step in session.steps(args.steps):
        for _ in step.micro_batches(args.accumulate, args.batch_size):
            step.backward(model(**session.batches(loader).at(step.position)).loss)
        if step.synchronize().is_spike:
            return session.roll_back()
        optimizer.step()
        scheduler.step()
        step.log()
        session.checkpoint()
        if step.stop_requested:
            return session.save_and_stop()

    folder = args.out / "model"
    return session.finish(lambda weights: model.save_pretrained(folder, state_dict=weights))


if __name__ == "__main__":
    raise SystemExit(ft.run(main, parse_args().out))
