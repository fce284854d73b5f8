"""How many calls a quiet launcher makes on `run.dir`: `python -m bench.folder_calls [overrides]`.

Two launchers train, and a third waits as a spare. strace counts each one's system calls that name a
file in the run folder, by its path or by a descriptor. The ranks and the W&B mirror are processes
of their own, and are not counted. This needs the right to attach strace to a process.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.figures import header, row
from bench.workspace import ENDLESS, TRAIN, interruptible
from ft.harness import Job
from ft.launcher.cluster import network
from ft.records import polling

WINDOW_S = 60  # the longest time between two reads of a quiet launcher


def calls_per_second(jobs: Sequence[Job], window_s: float) -> list[float]:
    """Count the calls of each job's launcher on its run folder."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        traces = [folder / str(job.process.pid) for job in jobs]
        tracers = []
        for trace in traces:
            command = ["strace", "-f", "-y", "-s0", "-e", "trace=%file,%desc", "-o", str(trace)]
            command += ["-p", trace.name]
            tracer = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            stack.callback(tracer.terminate)
            assert tracer.stderr
            if b"attached" not in (first_line := tracer.stderr.readline()):
                raise RuntimeError(first_line.decode())
            tracers.append((tracer, time.monotonic()))
        time.sleep(window_s)

        rates = []
        for job, trace, (tracer, began) in zip(jobs, traces, tracers, strict=True):
            tracer.terminate()
            tracer.communicate()
            seconds = time.monotonic() - began
            # strace splits a call into two lines if another thread's comes in between.
            lines = [line for line in trace.read_text().splitlines() if "resumed>" not in line]
            rates.append(sum(str(job.run.path) in line for line in lines) / seconds)
        return rates


def _measure(*overrides: str) -> list[float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        common = [*TRAIN, *ENDLESS, "train.device=cpu", f"run.dir={folder}/run", *overrides]
        common += ["launch.nnodes=2", "launch.nproc=1", "launch.addr=127.0.0.1"]

        def start(node: str) -> Job:
            own = [f"launch.node={node}", f"checkpoint.memory_dir={folder}/{node}"]
            return stack.enter_context(Job([*common, *own], folder / "run"))

        members = [start("a"), start("b")]
        members[0].wait_for("initialise")
        spare = start("spare")
        spare.wait_for("waiting", reason="spare")
        time.sleep(polling.SETTLE_S + 1)
        return calls_per_second([*members, spare], WINDOW_S)


def main() -> int:
    server = network.serve_store("127.0.0.1")
    stores = {"In run.dir": [], "launch.endpoint": [f"launch.endpoint=127.0.0.1:{server.port}"]}
    print(header("Store", "Node a, calls a second", "Node b", "The spare"))
    for name, overrides in stores.items():
        print(row(name, *(f"{rate:.1f}" for rate in _measure(*overrides, *sys.argv[1:]))))
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))
