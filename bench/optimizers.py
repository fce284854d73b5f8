"""Tunes AdamW and Muon alike on the Shakespeare recipe: `python -m bench.optimizers [overrides]`.

Each optimizer gets the same trials: every rate with a linear decay to zero, then its best rate with
the recipe's cosine schedule, and then its best trial with further seeds. The runs stay in
runs/optimizers, so repeating the command goes on where it stopped.
"""

import sys
from pathlib import Path

from bench.runs import Runs

FOLDER = Path("runs/optimizers")
RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)
SCHEDULES = {
    "linear": ["optim.schedule=wsd", "optim.decay_fraction=0.8", "optim.min_lr_ratio=0"],
    "cosine": [],
}
FURTHER_SEEDS = (1, 2)
# None of these changes the bits. They only save time.
QUICK = [
    "launch.nproc=1",
    "eval.every=2000",
    "eval.sample_tokens=0",
    "audit.every=0",
    "wandb.mode=disabled",
]


def validation_loss(runs: Runs, name: str, schedule: str, rate: float, seed: int = 0) -> float:
    overrides = [f"optim.name={name}", f"optim.lr={rate}", f"seed={seed}", *SCHEDULES[schedule]]
    folder = f"{name}-{schedule}-{rate}-seed{seed}"
    steps = runs.complete(folder, "experiment=shakespeare", *QUICK, *overrides).steps()
    loss = steps[max(steps)]["val_loss"]
    print(f"| {name} | {schedule} | {rate:g} | {seed} | {loss:.3f} |", flush=True)
    return loss


def tune(runs: Runs, name: str) -> None:
    losses = {rate: validation_loss(runs, name, "linear", rate) for rate in RATES}
    rate = min(losses, key=lambda rate: losses[rate])
    with_cosine = validation_loss(runs, name, "cosine", rate)
    schedule = "cosine" if with_cosine < losses[rate] else "linear"
    for seed in FURTHER_SEEDS:
        validation_loss(runs, name, schedule, rate, seed)


def main() -> None:
    runs = Runs(FOLDER, sys.argv[1:])
    print("| Optimizer | Schedule | Rate | Seed | Validation loss |\n|---|---|---|---|---|")
    for name in "muon", "adamw":
        tune(runs, name)


if __name__ == "__main__":
    main()
