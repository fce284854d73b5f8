"""`ftgpt plan`: prints the best checkpoint intervals for a job, and the goodput to expect."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from ft import Exit, InputError, RunDir
from ft.entry.entry import status_of
from ft.planner import goodput, output, traffic
from ft.planner.presets import PRESETS, Job
from ft.planner.scenario import Scenario, measure

SIMULATED_FAILURES = 5000
_HARDWARE_FLAGS = ("gpus", "host", "network", "node_gpus", "params", "storage")


def main() -> int:
    args = _parser().parse_args()
    return status_of(lambda: plan(args))


def plan(args: argparse.Namespace) -> int:
    scenario, origin = _from_preset(args) if args.run is None else _from_run(args)
    scenario = _with_loss_flags(scenario, args)
    failures = goodput.draw_failures(scenario.mtbf_s, SIMULATED_FAILURES, args.seed)
    scans = {
        strategy: goodput.scan(scenario, tiers, failures)
        for strategy, tiers in scenario.strategies().items()
    }
    print(f"{origin}.\n{output.describe_failures(scenario)}\n")
    print(f"{output.table(scenario, scans)}\n")
    if args.run is None:
        print(f"{traffic.advice(_job(args).cluster())}\n")
    print(
        f"These figures are modelled, not measured: {SIMULATED_FAILURES:,} simulated failures "
        f"that come independently (seed {args.seed})."
    )
    output.save_plot(scenario, scans, args.plot)
    print(f"The plot is {args.plot}")
    return Exit.FINISHED


def _from_preset(args: argparse.Namespace) -> tuple[Scenario, str]:
    """Return the preset's scenario as the flags change it, and a line that describes the job."""
    job = _job(args)
    return job.scenario(args.mtbf), job.describe()


def _job(args: argparse.Namespace) -> Job:
    flags = {name: getattr(args, name) for name in (*_HARDWARE_FLAGS, "restart")}
    given = {name: value for name, value in flags.items() if value is not None}
    return dataclasses.replace(PRESETS[args.preset], **given)


def _from_run(args: argparse.Namespace) -> tuple[Scenario, str]:
    """Return the scenario that a run's logs show, and a line that says so."""
    for name in _HARDWARE_FLAGS:
        if getattr(args, name) is not None:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} does not go with --run, whose costs are measured")
    scenario = measure(RunDir(args.run), args.mtbf, args.restart)
    # Even if this run never lost its RAM, a job cannot do without storage.
    min_loss = PRESETS[args.preset].job_loss
    scenario = dataclasses.replace(
        scenario,
        node_loss=max(scenario.node_loss, min_loss),
        job_loss=max(scenario.job_loss, min_loss),
    )
    return scenario, f"Costs as measured in {args.run}"


def _with_loss_flags(scenario: Scenario, args: argparse.Namespace) -> Scenario:
    """Apply --node-loss and --job-loss. If only one is given, the other is adjusted to fit it."""
    node_loss = args.node_loss
    if node_loss is None:
        node_loss = max(scenario.node_loss, args.job_loss or 0)
    job_loss = args.job_loss
    if job_loss is None:
        job_loss = min(scenario.job_loss, node_loss)
    if job_loss > node_loss:
        raise InputError("--job-loss is a part of --node-loss, so it cannot be more")
    return dataclasses.replace(scenario, node_loss=node_loss, job_loss=job_loss)


def _parser() -> argparse.ArgumentParser:
    time_units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    mtbf = _number(time_units, 0.01, 1e12)
    delay = _number(time_units, 0, 1e9)
    count = _number({"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}, 1, 1e15)
    rate = _number({}, 1e-6, 1e9)
    share = _number({}, 0, 1)

    parser = argparse.ArgumentParser(
        description="Finds the best checkpoint intervals for a job, and the goodput to expect. "
        "A value that is not given comes from the preset or the run."
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", choices=PRESETS, default="llama3")
    source.add_argument("--run", help="a run's folder, for its measured costs and failures")
    for flag, parse, text in (
        ("--gpus", count, "the number of GPUs over which the state is sharded"),
        ("--node-gpus", _number({}, 1, 256), "the number of GPUs in a node"),
        ("--params", count, "the number of parameters, such as 7B"),
        ("--host", rate, "GB/s from one GPU to its node's RAM"),
        ("--network", rate, "GB/s for one GPU's shard to the next node"),
        ("--storage", rate, "GB/s to storage, for the whole job"),
        ("--mtbf", mtbf, "the job's mean time between failures, such as 3h"),
        ("--restart", delay, "the time from a failure until the restore, such as 10m"),
        ("--node-loss", share, "the share of failures that lose a node's RAM"),
        ("--job-loss", share, "the share of failures that also lose its peer's RAM"),
    ):
        parser.add_argument(flag, type=parse, help=text)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulation")
    parser.add_argument("--plot", type=Path, default=Path("plan.png"), help="a PNG, SVG or PDF")
    return parser


def _number(units: Mapping[str, float], low: float, high: float) -> Callable[[str], float]:
    """Return an argparse type for a number from `low` to `high`, which may end in a unit."""
    factors = {"": 1, **units}

    def parse(text: str) -> float:
        match = re.fullmatch(r"([0-9.]+(?:e[+-]?[0-9]+)?) ?([a-z]*)", text.lower())
        try:
            value = float(match[1]) * factors[match[2]] if match else math.nan
        except (ValueError, KeyError):
            value = math.nan  # fails the range check below
        if not low <= value <= high:
            suffixes = f", or one that ends in {', '.join(units)}" if units else ""
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number from {low:g} to {high:g}{suffixes}"
            )
        return value if value > 1e-9 else 0.0  # dividing by a tinier share could overflow

    return parse
