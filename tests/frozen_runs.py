"""Finishes the half-done runs in the current folder, and writes how they ended to `ended.json`.

A release has made those runs, and its `expected.json` has the command that finishes each one.
Start this script with `PORTABLE` in its environment.
"""

import json
import random
import sys
from pathlib import Path

import torch
import xxhash
from torch import nn

import ft
import ftgpt.cli

# These make torch, MKL and oneDNN use the same kernels on any x86 processor.
PORTABLE = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
}


def write_long_text():
    """One document that is cut into pieces. It is too long to keep in a fixture."""
    words = random.Random(0).choices(["a", "red", "fox", "ran", "past", "the", "mill."], k=80_000)
    Path("long.txt").write_text(" ".join(words))


def own_loop(session):
    model = nn.Sequential(nn.Linear(3, 7), nn.Dropout(0.1), nn.Tanh(), nn.Linear(7, 1))
    session.shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=session.settings["lr"])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    session.restore({"model": model, "optim": optimizer, "schedule": schedule})
    for step in session.steps(8):
        for _ in step.micro_batches(3):
            x = torch.randn(5, 3)
            step.backward((model(x) - x.sum(1, keepdim=True)).square().mean())
        step.synchronize()
        step.clip(1.0)
        optimizer.step()
        schedule.step()
        step.log()
        session.checkpoint()
    return session.finish()


def launch(command, **options):
    """Run the arguments of `ftgpt`, or with none, the loop above."""
    if command:
        sys.argv = ["ftgpt", *command]
        return ftgpt.cli.main()
    checkpoint = ft.CheckpointConfig(every=4, memory_every=0, memory_dir="ram", blocking=True)
    options |= {"checkpoint": checkpoint, "wandb": ft.WandbConfig(mode="disabled")}
    return ft.run(own_loop, "own_loop", settings={"lr": 0.01}, device="cpu", **options)


def arithmetic():
    """A hash of what plain PyTorch computes here. Where it differs, no digest can be the same."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(8, 2, 32, activation="gelu")
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(3):
        x = layer(torch.randn(7, 2, 8)).flatten(0, 1)
        x = nn.functional.silu(x.sin() + x.cos()) * (x.square() + 1).rsqrt()
        nn.functional.cross_entropy(x, torch.arange(14) % 8).backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(layer.parameters())
    return f"{torch.__version__} {xxhash.xxh3_64_hexdigest(weights.detach().numpy())}"


def finish_all(commands):
    write_long_text()
    runs = {}
    for name, command in commands.items():
        assert launch(command) == 0, name
        run = ft.RunDir(name)
        runs[name] = {
            "command": command,
            "restored": run.events("restore")[-1]["step"],
            "digest": run.events("finish")[-1]["digest"],
            "losses": [row["loss"] for row in run.steps().values()],
        }
    return {"arithmetic": arithmetic(), "runs": runs}


if __name__ == "__main__":
    expected = json.loads(Path("expected.json").read_text())
    ended = finish_all({name: run["command"] for name, run in expected["runs"].items()})
    Path("ended.json").write_text(json.dumps(ended, indent=1))
