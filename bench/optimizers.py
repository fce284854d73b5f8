"""Tunes AdamW and Muon alike on the Shakespeare recipe: `python -m bench.optimizers [overrides]`.

Each optimizer gets the same number of trials. First it tries every rate, with a linear decay to
zero. Then it tries some other changes, one after another, and keeps each that helps. The best trial
is repeated with further seeds. The runs stay in runs/optimizers, so repeating the command goes on
where it stopped.
"""

import sys
from pathlib import Path

from bench.runs import Runs

FOLDER = Path("runs/optimizers")
RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)
LINEAR_DECAY = {"schedule": "wsd", "decay_fraction": 0.8, "min_lr_ratio": 0}
RECIPES_COSINE = {"schedule": "cosine", "decay_fraction": 0.2, "min_lr_ratio": 0.1}
CHANGES: dict[str, list[dict[str, object]]] = {
    "muon": [RECIPES_COSINE, {"muon_momentum": 0.9}, {"weight_decay": 0.05}],
    "adamw": [RECIPES_COSINE, {"beta1": 0.8}, {"weight_decay": 0.05}],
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


def validation_loss(runs: Runs, optim: dict[str, object], seed: int = 0) -> float:
    """Train with these `optim.*` keys, print a row of the table, and return the last loss."""
    settings = [f"{key}={value}" for key, value in optim.items()]
    overrides = [f"seed={seed}", *(f"optim.{setting}" for setting in settings)]
    folder = ",".join([*settings, f"seed={seed}"])
    steps = runs.complete(folder, "experiment=shakespeare", *QUICK, *overrides).steps()
    loss = steps[max(steps)]["val_loss"]
    print(f"| {' '.join(settings)} | {seed} | {loss:.3f} |", flush=True)
    return loss


def tune(runs: Runs, name: str) -> None:
    trials = [{"name": name, "lr": rate, **LINEAR_DECAY} for rate in RATES]
    losses = [validation_loss(runs, trial) for trial in trials]
    best_loss = min(losses)
    best = trials[losses.index(best_loss)]
    for change in CHANGES[name]:
        loss = validation_loss(runs, best | change)
        if loss < best_loss:
            best_loss = loss
            best = best | change
    for seed in FURTHER_SEEDS:
        validation_loss(runs, best, seed)


def main() -> None:
    runs = Runs(FOLDER, sys.argv[1:])
    print("| Settings | Seed | Validation loss |\n|---|---|---|")
    for name in CHANGES:
        tune(runs, name)


if __name__ == "__main__":
    main()
