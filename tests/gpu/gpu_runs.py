"""The training runs that the GPU tests examine, and the code that runs them side by side.

At full size they start at once, in a few queues, so that their compiles overlap. Without a GPU, or
with `--tiny`, every run is tiny, and is made when a test first asks for it.
"""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock
from stock_image import make_python
from support import ROOT, inject

import ft
from bench.tokens import write_corpus
from bench.workspace import LoggedJob, environment_with
from ft.session.step_gate import StepGate

ON_GPU = torch.cuda.is_available()
IS_FULL_SIZE = ON_GPU and "GPU_TESTS_TINY" not in os.environ
# The arguments of Python:
TRAIN = [str(ROOT / "train.py")]
ON_ONE_CARD = [str(Path(__file__).with_name("train_on_one_card.py"))]
CHAOS = ["-m", "ftgpt", "chaos"]

EVERY_RUN = [
    f"train.device={'cuda' if ON_GPU else 'cpu'}",
    "parallel.precision=bf16",
    "parallel.transport=gloo",  # no GPU run uses the shared-memory transport
    "model.dropout=0.1",  # so that a lost random state would show
    "launch.nproc=1",
    "launch.standby=false",  # the jobs share a card, so each needs a known amount of its memory
    "eval.sample_tokens=0",
    "wandb.mode=disabled",
]
# `ftgpt chaos` chooses these for itself.
EVERY_RUN_BUT_CHAOS = [
    "train.steps=8",
    "eval.every=4",
    "checkpoint.every=0",
    "checkpoint.memory_every=1",
    "audit.rehearse=false",  # it would compile twice. The chaos trial has the default.
    "watchdog.timeout=500",  # jobs that share the machine must not look hung
]
EAGER = ["parallel.compile=false", "parallel.loss=plain"]
COMPILED = ["parallel.compile=true", "parallel.loss=fused"]
GROUPED = "parallel.sum_group=3"

# Five micro-batches do not divide among two or three ranks, so some ranks idle in the last round.
MICRO_BATCHES = 5
SMALL = [f"train.global_batch={2 * MICRO_BATCHES}", "train.micro_batch=2", "eval.sequences=4"]
SMALL += ["parallel.min_unit_mb=0", "model.n_head=2"]
SMALL_VOCABULARY = 257
if IS_FULL_SIZE:
    # Heads of 64 and sequences of 256 reach the attention kernels that a real model would use.
    SMALL += ["model.n_layer=2", "model.n_embd=128", "model.block_size=256"]
    # Attention that repeats at a small batch may not repeat at a large one.
    FULL = ["model=gpt2", "train.global_batch=64", "train.micro_batch=16", "eval.sequences=32"]
    FULL_VOCABULARY = 50257
else:
    SMALL += ["model.n_layer=1", "model.n_embd=32", "model.block_size=16"]
    FULL = SMALL
    FULL_VOCABULARY = SMALL_VOCABULARY

KILLS = inject(("kill", 0, 3, "backward"), ("kill", 0, 6, "update"))
FAULT_STEP = 6  # of a hang or a stall. By then the watchdog has learned how long a step takes.
CHAOS_KINDS = ["kill-snapshot", "nan"]
if ON_GPU:
    CHAOS_KINDS += ["bitflip", "kill-flush", "exception", "damaged-memory"]

# Each queue makes one run at a time. The estimates are for the largest run in each, and together
# they must fit a card of 80 GB.
QUEUES = [
    ["eager", "eager_killed", "compiled_on_two_ranks"],  # 30 GB
    ["compiled", "compiled_killed", "standby"],  # 25 GB
    ["distorted_timings", "cold_cache"],  # 15 GB
    ["small", "small_on_three_ranks", "host_hang", "lost_node"],  # 4 GB
    ["gpu_stall", "grouped", "grouped_on_two_nodes", "chaos"],  # 4 GB
]
SAME_ON_CPU = {"small": "eager"}

# Ranks that share a card talk over loopback sockets. INFO puts NCCL's choices in their logs.
NCCL = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO"}


class Runs:
    """`runs[name]` is the folder of a finished run. Each name is a method below, which makes it.

    Args:
        logs: Gets a folder for each run, and the output of each job.
        scratch: Gets the corpora and the empty compile caches.
        deadline: The Unix time at which unfinished jobs are killed.
    """

    def __init__(self, logs, scratch, deadline):
        self._logs = logs
        self._scratch = scratch
        self._deadline = deadline
        self._closing = False
        self._threads = []
        self._futures = {}
        with FileLock(scratch / "set-up.lock"):
            self._small = [*SMALL, *write_corpus(scratch, SMALL_VOCABULARY, 10**6)]
            self._full = [*FULL, *write_corpus(scratch, FULL_VOCABULARY, 10**6)]
            # On the CPU, the runs also show that they need no package that a GPU image lacks.
            self._python = sys.executable if ON_GPU else make_python(scratch / "python")
        self._env = environment_with() | NCCL
        self._env.pop("TRITON_CACHE_DIR", None)  # by default it lies inside Inductor's cache

    def start_side_by_side(self):
        for queue in QUEUES:
            thread = ThreadPoolExecutor(max_workers=1)
            self._threads.append(thread)
            for name in queue:
                self._futures[name] = thread.submit(self._make_once, name)

    def close(self):
        """Kill the jobs that are still running, and start no more."""
        self._closing = True
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)

    def __getitem__(self, name):
        if self._futures:
            return self._futures[name].result()
        return self._make_once(name if ON_GPU else SAME_ON_CPU.get(name, name))

    def output(self, name):
        """What the job of a finished run printed."""
        return self[name].path.with_suffix(".log").read_text()

    # The runs

    def eager(self, folder):
        self._run(folder, [*self._full, *EAGER, "checkpoint.memory_every=0"])

    def eager_killed(self, folder):
        self._run(folder, [*self._full, *EAGER, KILLS])

    def compiled(self, folder):
        self._run(folder, [*self._full, *COMPILED, "checkpoint.memory_every=0"])

    def compiled_killed(self, folder):
        self._run(folder, [*self._full, *COMPILED, KILLS])

    def compiled_on_two_ranks(self, folder):
        self._run(folder, [*self._full, *COMPILED, "launch.nproc=2"], ON_ONE_CARD)

    def standby(self, folder):
        """The job waits after step 4 until it has a standby, and then its rank is killed."""
        run = ft.RunDir(folder)
        StepGate(until=4).write(run)
        settings = [*self._full, *COMPILED, "launch.standby=true"]
        with self._training(folder, settings, TRAIN, {"TORCH_LOGS": "graph_code"}) as job:

            def has_an_answer():
                warnings = [row for row in job.events("warning") if "standby" in row["message"]]
                return job.events("standby") or warnings or job.has_ended()

            self._wait(job, has_an_answer)
            assert job.events("standby"), job.output()
            job.signal_worker(0)
            StepGate.path(run).unlink()
            self._finish(job)

    def cold_cache(self, folder):
        self._run(folder, [*self._full, *COMPILED], env=self._empty_compile_cache())

    def distorted_timings(self, folder):
        env = self._empty_compile_cache()  # or it would reuse the kernels that others have chosen
        env["TORCHINDUCTOR_DISTORT_BENCHMARKING_RESULT"] = "inverse"  # the slowest kernel wins
        self._run(folder, [*self._full, *COMPILED], env=env)

    def small(self, folder):
        self._run(folder, [*self._small, *EAGER, "checkpoint.memory_every=0"])

    def small_on_three_ranks(self, folder):
        self._run(folder, [*self._small, *EAGER, "launch.nproc=3"], ON_ONE_CARD)

    def grouped(self, folder):
        self._run(folder, [*self._small, *EAGER, GROUPED])

    def grouped_on_two_nodes(self, folder):
        """One node adds two of the first run's gradients. The second run spans two rounds."""
        settings = [*self._small, *EAGER, GROUPED, "launch.nproc=2"]
        settings += ["launch.nnodes=2", "launch.addr=127.0.0.1"]
        with (
            self._training(folder, settings, ON_ONE_CARD, log=".node-a.log") as first,
            self._training(folder, settings, ON_ONE_CARD, log=".node-b.log") as second,
        ):
            self._finish(first)
            self._finish(second)

    def host_hang(self, folder):
        settings = ["launch.nproc=2", "watchdog.timeout=auto", inject(("hang", 1, FAULT_STEP))]
        self._run(folder, [*self._small, *EAGER, *settings], ON_ONE_CARD)

    def gpu_stall(self, folder):
        env = {
            "STALL_MARKER": str(folder / "stalled"),
            "STALL_AFTER": str(FAULT_STEP * MICRO_BATCHES),
        }
        self._run(folder, [*self._small, *EAGER, "watchdog.timeout=auto"], ON_ONE_CARD, env)

    def lost_node(self, folder):
        """Two launchers train. One is lost with its RAM, and a third takes its place."""
        settings = [*self._small, *EAGER, "launch.nnodes=2", "launch.addr=127.0.0.1"]
        # The hang holds the job still. Saves block, so that the peers have the step before it.
        settings += ["checkpoint.blocking=true", inject(("hang", 0, FAULT_STEP))]
        with contextlib.ExitStack() as stack:

            def start_node(name):
                node_settings = [*settings, f"launch.node={name}"]
                job = self._training(folder, node_settings, ON_ONE_CARD, log=f".node-{name}.log")
                return stack.enter_context(job)

            first = start_node("a")
            second = start_node("b")
            self._wait(first, lambda: first.events("inject") or first.has_ended())
            assert first.events("inject"), first.output()
            hung_pid = first.events("inject")[0]["pid"]
            if hung_pid in [process.pid for process in first.processes()]:
                lost, survivor = first, second
            else:
                lost, survivor = second, first
            lost.kill_all()
            replacement = start_node("c")  # like every job, it gets a RAM folder of its own
            self._finish(survivor)
            self._finish(replacement)

    def chaos(self, folder):
        command = [*CHAOS, f"--faults={len(CHAOS_KINDS)}", f"--kinds={','.join(CHAOS_KINDS)}"]
        with self._job(folder, [*command, *EVERY_RUN, *self._small, *EAGER]) as job:
            self._finish(job)

    # Making a run

    def _make_once(self, name):
        """Make a run, or repeat how it failed. The lock lets pytest-xdist's workers share runs."""
        folder = self._logs / name
        outcome = self._scratch / f"{name}.outcome"  # empty if the run succeeded
        with FileLock(self._scratch / f"{name}.lock"):
            if not outcome.exists():
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    getattr(self, name)(folder)
                except (AssertionError, TimeoutError) as error:
                    if self._closing:
                        raise
                    outcome.write_text(f"the run {folder} failed: {str(error)[-5000:]}")
                else:
                    outcome.touch()
        assert not outcome.read_text(), outcome.read_text()
        return ft.RunDir(folder)

    def _empty_compile_cache(self):
        return {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=self._scratch)}

    def _run(self, folder, settings, script=TRAIN, env=None):
        with self._training(folder, settings, script, env) as job:
            self._finish(job)

    def _training(self, folder, settings, script, env=None, log=".log"):
        return self._job(folder, [*script, *EVERY_RUN, *EVERY_RUN_BUT_CHAOS, *settings], env, log)

    @contextlib.contextmanager
    def _job(self, folder, command, env=None, log=".log"):
        assert not self._is_out_of_time(), "the time was up before it could start"
        # A real tmpfs, because the GPU driver must be able to pin the snapshots' pages there.
        with tempfile.TemporaryDirectory(prefix="gpu-tests-", dir="/dev/shm") as ram:
            command = [self._python, *command, f"run.dir={folder}", f"checkpoint.memory_dir={ram}"]
            env = self._env | (env or {})
            with LoggedJob(command, folder, folder.with_suffix(log), 500, env) as job:
                yield job

    def _finish(self, job):
        self._wait(job, job.has_ended)
        assert job.process.returncode == 0, job.output()

    def _wait(self, job, condition):
        job.wait_until(lambda: condition() or self._is_out_of_time(), "the job", every_s=0.1)
        assert condition(), f"{job.output()}\nThe time was up, so the job was killed."

    def _is_out_of_time(self):
        return self._closing or time.time() > self._deadline
