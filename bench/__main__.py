"""Compares ftgpt with the baselines on the CPU: `python -m bench [MEASURE ...]`.

It prints the tables of docs/performance.md and bench/README.md. Run nothing else meanwhile.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Iterator

from bench import faults, memory, speed, stall, traffic
from bench.figures import COLUMNS, header, machine
from bench.workspace import Measured, interruptible, workspace

CPU = "train.device=cpu"
MODELS = {"0.8M": "model=tiny", "10M": "model=mini", "124M": "model=gpt2"}
# Short steps vary less, so a save's cost shows more clearly.
SHORT_STEPS = ["train.micro_batch=1", "model.block_size=16"]
SPEED_SECONDS = {"0.8M": 60, "10M": 90}
STALL_ROUNDS = {"0.8M": 60, "10M": 20, "124M": 7}


@functools.cache  # both `stall` and `goodput` need these
def _save_costs(size: str) -> Measured:
    with workspace(CPU, MODELS[size], *SHORT_STEPS, "train.global_batch=2") as place:
        return stall.measure(place, STALL_ROUNDS[size])


def _speed() -> Iterator[object]:
    for size, seconds in SPEED_SECONDS.items():
        with workspace(CPU, MODELS[size]) as place:
            yield from speed.throughput(place, size, seconds)


def _start() -> Iterator[object]:
    with workspace(CPU) as place:
        yield from speed.start_up(place, rounds=5)


def _recovery() -> Iterator[object]:
    with workspace(CPU) as place:
        yield from faults.recovery(place, rounds=3)


def _standby() -> Iterator[object]:
    with workspace(CPU, "parallel.compile=true") as place:
        yield faults.standby(place, rounds=2)


def _goodput() -> Iterator[object]:
    save_ms = statistics.median(stall.added(_save_costs("0.8M"), stall.THEIRS))
    with workspace(CPU) as place:
        yield from faults.goodput(place, rounds=3, save_s=save_ms / 1e3)


def _stall() -> Iterator[object]:
    for size in MODELS:
        yield stall.comparison(_save_costs(size), size)
    yield ""
    yield from stall.growth({size: _save_costs(size) for size in MODELS})


def _memory() -> Iterator[object]:
    yield ""
    with workspace(CPU, MODELS["124M"], *SHORT_STEPS, "train.global_batch=4") as place:
        yield from memory.rows(place, [1, 2, 4])


def _traffic() -> Iterator[object]:
    yield ""
    yield from traffic.rows()


# Each yields the lines to print. The last three begin tables of their own, so the order is fixed.
MEASURES = {
    "speed": _speed,
    "start": _start,
    "recovery": _recovery,
    "standby": _standby,
    "goodput": _goodput,
    "stall": _stall,
    "memory": _memory,
    "traffic": _traffic,
}


def main() -> int:
    choices = ", ".join(MEASURES)
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("measure", nargs="*", help=f"{choices}; by default all")
    chosen = set(parser.parse_args().measure or MEASURES)
    if unknown := sorted(chosen - set(MEASURES)):
        parser.error(f"there is no {', '.join(unknown)}; choose from {choices}")

    print(machine("cpu"), flush=True)
    if chosen - {"memory", "traffic"}:
        print(f"\n{header(*COLUMNS)}", flush=True)
    for name, measure in MEASURES.items():
        if name in chosen:
            for line in measure():
                print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))
