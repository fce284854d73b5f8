"""GPT-2 124M on one GPU, against the plain compiled loop: `python -m bench.gpu [overrides]`."""

import signal
import statistics
import sys
from collections.abc import Iterator

import torch

from bench import faults, stall
from bench.arena import Arena, arena
from bench.figures import HEADER, Comparison, machine, median, number, row
from bench.turns import take_turns
from configs import command_line
from ft import device

SETTINGS = ["model=gpt2", "train.micro_batch=8", "train.global_batch=64", "launch.nproc=1"]
SETTINGS += ["train.device=cuda", "wandb.mode=disabled"]
PLAIN, DETERMINISTIC = "the plain compiled loop", "the same, with deterministic kernels"


def rows(place: Arena) -> Iterator[object]:
    yield f"{machine(place.cfg.train.device)}\n\n{HEADER}"
    rivals = {PLAIN: place.plain, DETERMINISTIC: lambda: place.plain(deterministic=True)}
    # Long turns, as a stopped job's kernels go on until its queue is empty.
    rates = take_turns({"ftgpt": place.ftgpt, **rivals}, seconds=18, turn_s=2)
    for name in rivals:
        yield Comparison("Speed", rates["ftgpt"], name, rates[name], "tokens/s")
    if peak := device.peak_flops(device.processor(place.cfg.train.device)):
        with torch.device("meta"):
            model = place.cfg.model.build(vocabulary := place.corpus.vocab_size)
        per_token = 100 * model.flops_per_token(vocabulary) / peak
        ours, theirs = ([rate * per_token for rate in rates[name]] for name in ("ftgpt", PLAIN))
        yield Comparison("MFU", ours, PLAIN, theirs, "%")
    kept = statistics.median(rates[DETERMINISTIC]) / statistics.median(rates[PLAIN])
    yield row("Cost of deterministic kernels", "", PLAIN, "", f"{number(100 - 100 * kept)}%")

    yield from stall.rows(measured := stall.measure(place, rounds=5), "124M")
    step = statistics.median(measured[stall.NONE]) / stall.STRETCH
    shares = [100 * blocked / step for blocked in measured[f"blocked by {stall.OURS}"]]
    yield row("Stall, of a step", median(shares, "%"), "", "", "")
    seconds = list(faults.recoveries(place.ftgpt, place.ranks))
    yield row("SIGKILL to the next step", median(seconds, "s"), "", "", "")


def main() -> int:
    if "train.device=cpu" not in (overrides := sys.argv[1:]) and not torch.cuda.is_available():
        print("skipped: torch sees no GPU")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended too
    with arena(*SETTINGS, *overrides) as place:
        for line in rows(place):
            print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(command_line.status_of(main))
