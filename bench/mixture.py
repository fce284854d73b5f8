"""What reading a mixture's batch costs: `python -m bench.mixture [overrides]`.

It times the reads of one step's sequences, near the start of the stream and after 10^12 tokens, and
compares them with a step of the same config on one rank.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import data
from bench.figures import header, machine, row
from bench.workspace import Steps, interruptible, workspace
from configs import Config

SOURCES = (3, 1000)
TOKENS_IN_A_SOURCE = 100_000
FAR_TOKENS = 10**12
TIMED_STEPS = 200


def mixture_stream(folder: Path, sources: int, cfg: Config) -> data.MixtureStream:
    generator = np.random.default_rng(0)
    config = data.DataConfig("mix", cache_dir=str(folder / "cache"), val_split="spread")
    for number in range(sources):
        file = folder / f"source{number}.npy"
        np.save(file, generator.integers(257, size=TOKENS_IN_A_SOURCE, dtype=np.uint16))
        weight = float(generator.uniform(0.1, 1))
        config.mix[file.stem] = data.SourceConfig(weight, "tokens", str(file))
    stream = data.MixtureStream(data.prepare_mixture(config), cfg.model.block_size, cfg.seed)
    stream.set_weights(0, config.weights_at(1))
    return stream


def read_seconds(stream: data.MixtureStream, first_position: int, cfg: Config) -> float:
    """The median time to read all the micro-batches of a step."""
    batch, micro_batch = cfg.train.global_batch, cfg.train.micro_batch
    seconds = []
    for start in range(first_position, first_position + TIMED_STEPS * batch, batch):
        began = time.perf_counter()
        for position in range(start, start + batch, micro_batch):
            stream.batch(position, micro_batch)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main() -> int:
    settings = ["train.device=cpu", "launch.nproc=1", *sys.argv[1:]]
    with workspace(*settings) as place, place.ftgpt() as job:
        Steps(job).wait(50)
        rows = job.run.steps()
    cfg = place.cfg
    step_s = statistics.median(
        rows[step]["time"] - rows[step - 1]["time"] for step in range(10, 50)
    )

    print(f"{machine('cpu')}. A step takes {1e3 * step_s:.1f} ms.\n")
    print(header("Sources", "From position 0", "After 10^12 tokens"))
    for sources in SOURCES:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
            stream = mixture_stream(Path(folder), sources, cfg)
            positions = 0, FAR_TOKENS // cfg.model.block_size
            times = [read_seconds(stream, position, cfg) for position in positions]
        print(row(f"{sources:,}", *(f"{1e3 * s:.2f} ms, {s / step_s:.2%}" for s in times)))
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))
