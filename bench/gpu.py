"""`make bench-gpu`: ftgpt against tuned plain loops on one GPU, within 8 minutes.

First every job compiles, side by side, to fill the compile cache. Then the parts are timed, one job
at a time. A part that fails or runs out of time is reported, and the next part still runs. The exit
status is 1 if any part failed. All logs are kept, with the report in `report.md`.

The overrides go to every job. With `train.device=cpu` the models are tiny, and the figures mean
nothing: that form only shows that the benchmark works.
"""

import argparse
import contextlib
import itertools
import math
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from bench import faults
from bench.figures import COLUMNS, Comparison, header, machine
from bench.tokens import write_corpus
from bench.turns import WARM_UP_STEPS, paused_jobs, rate_between, take_turns_by_steps
from bench.workspace import StartJob, Steps, Workspace, interruptible, workspace
from ft.harness import Job
from ft.parallel import device
from ft.records import jsonl
from gpt.loss import VOCABULARY_MULTIPLE

TIME_LIMIT_S = 460  # for all the parts. It leaves time to start, and to clean up.
# The most that each part may take, so that one that hangs leaves time for the others.
PART_LIMITS_S = {
    "compile": 180,
    "gpt2": 120,
    "snapshots": 100,
    "recovery": 150,
    "llama": 180,
    "grouped_sum": 80,
    "attention": 100,
}

EVERY_JOB = ["launch.nproc=1", "parallel.precision=bf16", "wandb.mode=disabled"]
EVERY_JOB += ["parallel.compile=true", "parallel.loss=fused"]  # the defaults on a GPU
EVERY_JOB += ["launch.max_restarts=1"]  # a job that fails should say so soon
EVERY_JOB += ["launch.standby=false"]  # a warm-up would share the GPU with the first timed steps
MODELS = {
    "gpt2": ["model=gpt2", "train.micro_batch=16", "train.global_batch=64"],
    "llama": ["model=llama_1b", "train.micro_batch=4", "train.global_batch=32"],
}
VOCABULARIES = {"gpt2": 50257, "llama": 32000}
TINY = ["model.n_layer=1", "model.n_head=4", "model.n_embd=16", "model.block_size=16"]
TINY += ["train.micro_batch=2", "train.global_batch=4"]
TINY_VOCABULARY = 257

NANOGPT = "nanoGPT's way"
PLAIN = "the plain loop, with compiled blocks and loss"

Rates = Mapping[str, Sequence[float]]  # each job's tokens a second, in each round


class Parts:
    """The parts of the benchmark. Each yields its lines of the report.

    Args:
        on_gpu: Whether to train at full size on the GPU, or tiny on the CPU.
        overrides: The user's, for every job.
        logs: Gets a folder for each part.
        scratch: Gets the corpora.
    """

    def __init__(self, on_gpu: bool, overrides: Sequence[str], logs: Path, scratch: Path) -> None:
        self._on_gpu = on_gpu
        self._overrides = overrides
        self._logs = logs
        self._scratch = scratch
        self._rounds = 5 if on_gpu else 1
        self._gpt2_steps = 10 if on_gpu else 2  # in each round

    def compile(self) -> Iterator[object]:
        """Take one step of each kind of job. The GPU is shared meanwhile, so nothing is timed."""
        with contextlib.ExitStack() as stack:
            gpt2 = stack.enter_context(self._workspace("compile/gpt2", "gpt2"))
            # All blocks have the same code, so two compile all that a whole model needs.
            llama = stack.enter_context(
                self._workspace("compile/llama", "llama", "model.n_layer=2")
            )
            no_saves = ["checkpoint.every=0", "checkpoint.memory_every=0"]
            flex = stack.enter_context(self._attention(gpt2, "--kernel=flex"))
            jobs = [
                stack.enter_context(gpt2.ftgpt(*no_saves)),
                stack.enter_context(_nanogpt(gpt2)),
                stack.enter_context(llama.ftgpt(*no_saves)),
                stack.enter_context(_plain(llama)),
            ]
            # A job that fails here is not reported yet. It fails again in its own part.
            while jobs:
                for job in [job for job in jobs if _has_stepped_or_ended(job)]:
                    job.kill_all()
                    jobs.remove(job)
                time.sleep(0.25)
            flex.wait()
        yield from ()

    def gpt2(self) -> Iterator[object]:
        with self._workspace("gpt2", "gpt2") as place:
            with paused_jobs({"ftgpt": place.ftgpt, NANOGPT: lambda: _nanogpt(place)}) as jobs:
                rates = take_turns_by_steps(jobs, self._rounds, self._gpt2_steps)
                _check_undisturbed(jobs["ftgpt"])
            yield from _speed_rows(_title("GPT-2 124M", jobs["ftgpt"]), place, rates, NANOGPT)

    def snapshots(self) -> Iterator[object]:
        with self._workspace("snapshots", "gpt2", "checkpoint.every=0") as place:
            starters: dict[str, StartJob] = {
                "always": lambda: place.ftgpt("checkpoint.memory_every=1"),
                "never": lambda: place.ftgpt("checkpoint.memory_every=0"),
            }
            with paused_jobs(starters) as jobs:
                rates = take_turns_by_steps(jobs, self._rounds, self._gpt2_steps)
                for job in jobs.values():
                    _check_undisturbed(job)
                taken = len(jobs["always"].events("checkpoint", tier="memory"))
                skipped = len(jobs["always"].events("skip"))
        if not taken:
            raise RuntimeError(f"no snapshot was taken: {jobs['always'].events('warning')}")
        measure = f"GPT-2 124M, a snapshot at every step ({taken} taken, {skipped} skipped)"
        yield Comparison(measure, rates["always"], "no snapshots", rates["never"], "tokens/s")

    def llama(self) -> Iterator[object]:
        with self._workspace("llama", "llama") as place:
            # One after the other, because a card cannot hold both.
            with place.ftgpt() as ours:
                rates = {"ftgpt": _rates_alone(ours, self._rounds, steps=2)}
                _check_undisturbed(ours)
            with _plain(place) as theirs:
                rates[PLAIN] = _rates_alone(theirs, self._rounds, steps=2)
            yield from _speed_rows(_title("Llama 1B", ours), place, rates, PLAIN)

    def attention(self) -> Iterator[object]:
        with self._workspace("attention", "gpt2") as place, self._attention(place) as job:
            status = job.wait()
            output = job.output()
        yield ""
        yield from (line for line in output.splitlines() if line.startswith("|"))
        if status:
            raise RuntimeError(f"bench.attention ended with status {status}:\n{output}")

    def recovery(self) -> Iterator[object]:
        saves = ["checkpoint.every=0", "checkpoint.memory_every=1"]
        with self._workspace("recovery", "gpt2", *saves) as place:
            comparison = faults.standby(place, rounds=1, kills=2 if self._on_gpu else 1)
        comparison.measure = "GPT-2 124M, from a SIGKILL to the next step"
        yield comparison

    def grouped_sum(self) -> Iterator[object]:
        """What the two-level order costs one GPU, which has no traffic to save."""
        with self._workspace("grouped_sum", "gpt2") as place:
            starters: dict[str, StartJob] = {
                "grouped": lambda: place.ftgpt("parallel.sum_group=2"),
                "flat": place.ftgpt,
            }
            with paused_jobs(starters) as jobs:
                rates = take_turns_by_steps(jobs, self._rounds, self._gpt2_steps)
                for job in jobs.values():
                    _check_undisturbed(job)
        measure = "GPT-2 124M, `sum_group=2`"
        yield Comparison(measure, rates["grouped"], "`sum_group=1`", rates["flat"], "tokens/s")

    def _workspace(
        self, folder: str, model: str, *overrides: str
    ) -> contextlib.AbstractContextManager[Workspace]:
        settings = [*EVERY_JOB, *MODELS[model], *overrides]
        if self._on_gpu:
            corpus = write_corpus(self._scratch, VOCABULARIES[model], 10**7)
            settings += ["train.device=cuda", *corpus]
        else:
            settings += [*TINY, *write_corpus(self._scratch, TINY_VOCABULARY, 10**6)]
            if model == "llama":
                settings.append("model.n_hidden=32")
        return workspace(*settings, *self._overrides, logs=self._logs / folder)

    def _attention(self, place: Workspace, *arguments: str) -> Job:
        return place.script("bench.attention", *arguments, *([] if self._on_gpu else ["--cpu"]))


def _nanogpt(place: Workspace) -> Job:
    """The vocabulary padded to 50,304, the whole model compiled, fused AdamW and no determinism."""
    padded = math.ceil(place.corpus.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
    return place.plain(vocab_size=padded, compile="model", autocast=True)


def _plain(place: Workspace) -> Job:
    return place.plain(compile="blocks and loss", autocast=True)


def _has_stepped_or_ended(job: Job) -> bool:
    return job.process.poll() is not None or bool(jsonl.read(job.run.metrics_file))


def _rates_alone(job: Job, rounds: int, steps: int) -> list[float]:
    """The tokens a second in each round of `steps` steps, of a job that has the GPU to itself."""
    rows = Steps(job)
    ends = [rows.wait(WARM_UP_STEPS + number * steps) for number in range(rounds + 1)]
    return [rate_between(first, last) for first, last in itertools.pairwise(ends)]


def _check_undisturbed(job: Job) -> None:
    """Refuse the timing of a job that has restarted or rolled back."""
    events = [*job.events("failure"), *job.events("hang"), *job.events("spike")]
    if events:
        raise RuntimeError(f"the timing does not count, because of this event: {events[0]}")


def _title(model_name: str, job: Job) -> str:
    """The name of a row. It says so if a part of the stack was off, as with a small /dev/shm."""
    if any("no snapshots in memory" in row["message"] for row in job.events("warning")):
        return f"{model_name} (no room for snapshots in RAM)"
    return model_name


def _speed_rows(name: str, place: Workspace, rates: Rates, rival: str) -> Iterator[Comparison]:
    yield Comparison(name, rates["ftgpt"], rival, rates[rival], "tokens/s")
    if peak_flops := device.peak_flops(device.processor(place.cfg.train.device)):
        with torch.device("meta"):
            model = place.cfg.model.build(place.corpus.vocab_size)
        percent_per_token = 100 * model.flops_per_token(place.corpus.vocab_size) / peak_flops
        ours = [rate * percent_per_token for rate in rates["ftgpt"]]
        theirs = [rate * percent_per_token for rate in rates[rival]]
        yield Comparison(f"{name}, MFU", ours, rival, theirs, "%")


def run_parts(
    parts: Mapping[str, Callable[[], Iterator[object]]],
    limits_s: Mapping[str, float],
    deadline: float,
    logs: Path,
) -> list[str]:
    """Run every part, whatever became of those before. Returns the names of those that failed."""
    failed = []
    for name, part in parts.items():
        began = time.time()
        try:
            with _time_limit(min(limits_s[name], deadline - began)):
                for line in part():
                    _report(logs, line)
        except Exception:
            failed.append(name)
            (logs / f"{name}-error.log").write_text(traceback.format_exc())
        outcome = f"FAILED; see {name}-error.log" if name in failed else "done"
        print(f"[{name}, {time.time() - began:.0f} s: {outcome}]", file=sys.stderr, flush=True)
    if failed:
        _report(logs, f"\nFAILED: {', '.join(failed)}")
    return failed


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise TimeoutError inside the block when the time is up, so that it kills its jobs."""

    def expire(*_: object) -> None:
        raise TimeoutError("the time was up")

    if seconds <= 0:
        expire()
    previous_handler = signal.signal(signal.SIGALRM, expire)
    signal.alarm(math.ceil(seconds))
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)


def _report(logs: Path, line: object) -> None:
    print(line, flush=True)
    with (logs / "report.md").open("a") as file:
        print(line, file=file)


def main() -> int:
    began = time.time()
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="train.py's")
    parser.add_argument("--part", action="append", choices=PART_LIMITS_S, help="by default all")
    parser.add_argument("--logs", type=Path, help="a new folder; by default, one in runs/")
    given = parser.parse_intermixed_args()
    on_gpu = "train.device=cpu" not in given.overrides
    if on_gpu and not torch.cuda.is_available():
        print(
            f"skipped: torch sees no GPU, so NOTHING was measured. GPU_PYTHON names another Python "
            f"than {sys.executable}, and ARGS=train.device=cpu tries the benchmark out on the CPU."
        )
        return 0
    logs = given.logs or Path(time.strftime("runs/bench-gpu-%Y%m%d-%H%M%S"))
    if logs.exists() and any(logs.iterdir()):
        parser.error(f"{logs} is not empty")
    logs.mkdir(parents=True, exist_ok=True)

    title = machine("cuda") if on_gpu else f"NOT A GPU, and tiny models: {machine('cpu')}"
    _report(logs, f"{title}\n\n{header(*COLUMNS)}")
    # The limits suit a GPU machine. A CPU that is busy with other work may need far longer.
    limits_s = PART_LIMITS_S if on_gpu else dict.fromkeys(PART_LIMITS_S, 3600)
    deadline = began + TIME_LIMIT_S if on_gpu else math.inf
    with tempfile.TemporaryDirectory() as scratch:
        parts = Parts(on_gpu, given.overrides, logs, Path(scratch))
        chosen = [name for name in PART_LIMITS_S if name in (given.part or PART_LIMITS_S)]
        failed = run_parts(
            {name: getattr(parts, name) for name in chosen}, limits_s, deadline, logs
        )
    print(f"The logs are in {logs}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(interruptible(main))
