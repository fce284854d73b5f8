"""What the spike guard does to real runs: `python -m bench.spikes SCENARIO [overrides]`."""

import argparse
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from matplotlib import pyplot

from bench.recovery import Bench
from ft import RunDir

SEEDS = 5
TOKENS_A_STEP = 1024  # of the default batch
STRETCHES = {"short": range(400, 420), "long": range(400, 600)}  # the steps that read garbage


def run(bench: Bench, name: str, *overrides: str) -> RunDir:
    with bench.start(name, "wandb.mode=disabled", *overrides) as job:
        if job.wait():
            raise RuntimeError(job.output())
    return job.run


def healthy(bench: Bench, _: Path | None) -> None:
    """Five seeds, of which none should spike."""
    for seed in range(SEEDS):
        done = run(bench, f"seed-{seed}", f"seed={seed}")
        print(f"seed {seed}: {len(done.events('spike'))} spikes, {summary(done)}", flush=True)


def garbage(bench: Bench, text: Path | None) -> None:
    """`--text`, read in order, with random bytes put into it."""
    assert text, "this scenario needs --text"
    clean, runs = text.read_bytes(), {}
    held_out = len(clean) // 20

    def on(name: str, steps: Sequence[int], *overrides: str) -> None:
        at = (steps[0] - 1) * TOKENS_A_STEP if steps else 0
        noise = random.Random(0).randbytes(len(steps) * TOKENS_A_STEP).replace(b"\r", b"\n")
        (file := bench.folder / f"{name}.txt").write_bytes(clean[:at] + noise + clean[at:])
        # The same held-out text for all, and in each step the same batch up to the garbage.
        share = (held_out + 0.5) / (len(clean) + len(noise) + 1)
        settings = ["data=text", f"data.path={file}", f"data.val_fraction={share}"]
        settings += ["data.shuffle=false", f"data.cache_dir={bench.folder}/cache"]
        runs[name] = done = run(bench, name, *settings, "eval.sequences=1000", *overrides)
        skips = [(row["start"], row["end"]) for row in done.events("rollback")]
        print(f"{name:18} {summary(done)}, left out {skips}", flush=True)

    on("clean", [])
    for name, steps in STRETCHES.items():
        on(f"{name}-guarded", steps)
        on(f"{name}-unguarded", steps, "spike.enabled=false")
    plot(runs)


def summary(done: RunDir) -> str:
    return f"validation loss {list(done.steps().values())[-1]['val_loss']:.4f}"


def plot(runs: dict[str, RunDir]) -> None:
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, (stretch, steps) in zip(axes, STRETCHES.items(), strict=True):
        for name in "unguarded", "guarded":
            rows = runs[f"{stretch}-{name}"].steps()
            axis.plot(list(rows), [row["loss"] for row in rows.values()], label=name, linewidth=0.7)
        axis.set(title=f"{len(steps)} steps of random bytes", xlabel="step")
    axes[0].set_ylabel("training loss")
    axes[0].legend()
    figure.savefig("spikes.png", dpi=100)


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in (healthy, garbage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        scenarios[arguments.scenario](Bench(Path(folder), arguments.overrides), arguments.text)


if __name__ == "__main__":
    main()
