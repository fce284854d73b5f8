"""What ftgpt costs when nothing fails."""

import time
from collections.abc import Callable, Iterator

from bench.arena import Arena, Steps
from bench.figures import Comparison
from bench.turns import take_turns
from ft.harness import Job


def throughput(arena: Arena, name: str, seconds: float) -> Iterator[Comparison]:
    rivals: dict[str, Callable[[], Job]] = {
        "the plain loop": lambda: arena.plain(fused=False),  # as nanoGPT has it on a CPU
        "the plain loop with fused AdamW": arena.plain,
        "ftgpt with its stack off": lambda: arena.bare("parallel.reduce=native"),
        "the same, but for the ordered sum": arena.bare,
    }
    rates = take_turns({"ftgpt": arena.ftgpt, **rivals}, seconds)
    for rival in rivals:
        yield Comparison(f"Speed, {name}", rates["ftgpt"], rival, rates[rival], "tokens/s")


def start_up(arena: Arena, rounds: int) -> Iterator[Comparison]:
    def seconds(start: Callable[[], Job]) -> float:
        began = time.time()
        with start() as job:
            return Steps(job).wait()["time"] - began

    # The first round fills the page cache and compiles the sources.
    _, *times = [(seconds(arena.ftgpt), seconds(arena.plain)) for _ in range(rounds + 1)]
    ours, theirs = zip(*times, strict=True)
    yield Comparison("Command to first step", ours, "the plain loop", theirs, "s", inverse=True)
