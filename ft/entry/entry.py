"""`ft.run`: from a training function to running ranks.

The process that the user starts is the launcher. It takes the run folder, starts `work` on each of
this node's ranks, and starts it again after every failure. Under torchrun there is no launcher of
ours: each process is a rank, and rank 0 also looks after the folder.
"""

import contextlib
import dataclasses
import functools
import gc
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from ft.base import credentials, streams
from ft.base.errors import SERVER_IS_AWAY, Exit, Fatal, InputError
from ft.base.faults import Fault
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.tiers.memory import Memory
from ft.entry import console, node_checks, preflight, wandb_mirror
from ft.entry.run_spec import RunSpec
from ft.guard.config import AuditConfig, SpikeConfig
from ft.launcher import agent, outage, stop
from ft.launcher.cluster import election
from ft.launcher.config import LaunchConfig
from ft.launcher.local import fork_server
from ft.launcher.local.worker import exit_at_once, torchrun_rank
from ft.parallel import device
from ft.parallel.sharding import ParallelConfig
from ft.records import run_lock
from ft.records.run_dir import RunDir
from ft.records.wandb_config import WandbConfig
from ft.session import standby
from ft.session.options import GROUPS
from ft.session.rank import Rank
from ft.session.session import Session
from ft.session.standby import Standby
from ft.watchdog.config import WatchdogConfig
from ft.watchdog.torchrun import watching_myself

OVERRIDES = "FTGPT_OVERRIDES"  # a JSON object of dotted keys, which replace `run`'s arguments
STOPPED_MESSAGE = "stopped; the same command carries on"


def run(
    train: Callable[[Session], Exit],
    run_dir: str | Path,
    *,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    threads: int = 1,
    profile: Sequence[int] | None = None,
    parallel: ParallelConfig | None = None,
    launch: LaunchConfig | None = None,
    watchdog: WatchdogConfig | None = None,
    spike: SpikeConfig | None = None,
    audit: AuditConfig | None = None,
    checkpoint: CheckpointConfig | None = None,
    wandb: WandbConfig | None = None,
    inject: Sequence[Fault] = (),
    warm_up: Callable[[Standby], object] | None = None,
) -> int:
    """Call `train(session)` on every rank until the run ends, and return the exit status.

    Call this under `if __name__ == "__main__":`. To run on several nodes, run the same script on
    each.

    Args:
        train: The training function. It is called again after each failure or rollback. It must be
            defined at the top level of a module, or be a `functools.partial` of such a function.
        run_dir: The run's folder. If it holds a run, that run resumes.
        seed: The seed of all random numbers. It cannot change when the run resumes.
        settings: Values of your own that change the bits, such as `{"lr": 0.01}`. Read them from
            `session.settings`. If one changes when the run resumes, the change is recorded.
        device: `cpu`, `cuda`, or `auto` for a GPU if there is one.
        threads: The CPU threads of each rank.
        profile: The first and the last step to trace with `torch.profiler`.
        parallel: How the model is sharded.
        launch: The numbers of ranks and nodes, and when to give up.
        watchdog: When a rank counts as hung or slow.
        spike: What counts as a loss spike, and how far to roll back.
        audit: How often to compute a step twice. The default is `AuditConfig(strict=False)`.
        checkpoint: Where and how often to save.
        wandb: Where to mirror the metrics.
        inject: Faults to inject, for tests.
        warm_up: What a standby runs before it is needed, so that a restart need not compile. See
            `Standby`. Without it, a standby only claims its device and loads the compiler.
    """
    spec = RunSpec(
        train=train,
        run_dir=str(run_dir),
        seed=seed,
        settings=dict(settings or {}),
        device=device,
        threads=threads,
        profile=None if profile is None else list(profile),
        parallel=parallel or ParallelConfig(),
        launch=launch or LaunchConfig(),
        watchdog=watchdog or WatchdogConfig(),
        spike=spike or SpikeConfig(),
        audit=audit or AuditConfig(strict=False),
        checkpoint=checkpoint or CheckpointConfig(),
        wandb=wandb or WandbConfig(),
        inject=list(inject),
        warm_up=warm_up or standby.load_compiler,
    )

    def check_and_start() -> Exit:
        _apply_overrides(spec, os.environ.get(OVERRIDES) or "{}")
        if problem := next(spec.problems(), None):
            raise InputError(problem)
        return start(spec)

    spec.code()  # hash the script now, so that the forked workers inherit the hash
    if torchrun_rank() is not None:
        exit_at_once(lambda: status_of(check_and_start))
    fork_server.fork_now()
    with streams.never_fail_or_block():
        status = status_of(check_and_start)
        if status == Exit.STOPPED:
            print(STOPPED_MESSAGE, file=sys.stderr)
    return status


def start(spec: RunSpec) -> Exit:
    """Take the run folder, and run `work` on this node's ranks until the run ends or stops."""
    run = RunDir(spec.run_dir)
    rank = torchrun_rank()
    deadline = _deadline(spec)
    keeps_folder = rank in (None, 0)

    with contextlib.ExitStack() as stack:
        stack.enter_context(outage.stopping_at_an_outage(run))
        spec.device_type = node_checks.choose_device(spec.device, spec.launch, run)
        world_size = _largest_world_size(spec)
        if spec.compiles():
            node_checks.check_compiler(spec.device_type, spec.launch, run)
        if keeps_folder:
            stack.enter_context(run_lock.hold(run, shared=spec.launch.node_range()[1] > 1))
            run.update_index()  # if an old run has none, read its log now, with no watchdog
            stack.enter_context(console.show(run))
        if run.has_begun():
            spec.check_fixed_settings(run)
        spec.prepare(run)

        # The first node to get here records the launch. The others wait until it has.
        with election.elect_first_node(spec.launch, run, spec.common_settings(), stack) as is_first:
            spec.check_inputs(run, is_joining=not is_first)
            is_finished = spec.is_finished(run)
            if not is_finished:
                node_checks.check_same_device(spec.device, spec.device_type, run, not is_first)
            if keeps_folder and is_first and not is_finished:
                node_checks.warn_of_unused_gpus(spec.device, spec.device_type, run)
                preflight.record_launch(spec, run, world_size)
        if is_finished:
            if keeps_folder:
                _tidy_finished_run(spec, run)
            return Exit.FINISHED

        if keeps_folder:
            stack.enter_context(wandb_mirror.mirror(spec.wandb, run))
            stack.enter_context(_logging_errors(run))
        if rank is None:
            return _launch_workers(spec, run, deadline)
        return _work_under_torchrun(spec, run, rank, deadline)


def work(spec: RunSpec, deadline: float) -> Exit:
    """The whole life of a worker: join the other ranks, and call the training function.

    The function is called again, in this same process, after a rollback and at each change of
    settings. Each call builds its model anew and restores a checkpoint, just as after a failure.
    """
    rank = Rank(spec, spec.code(), deadline)
    while True:
        outcome = spec.open_session(rank).call(spec.call_train)
        if outcome != Exit.CALL_AGAIN:
            return outcome
        # FSDP's hooks keep the old model alive in reference cycles, and two models may not fit.
        gc.collect()
        # After several recompilations Dynamo falls back to eager code, which gives other bits.
        torch.compiler.reset()


def status_of(action: Callable[[], int]) -> int:
    """Run `action`, and turn an expected error into a line on stderr and an exit status."""
    try:
        with stop.interrupting():
            return action()
    except Fatal as error:
        return _report(error, error.status)
    except OSError as error:
        return _report(error, Exit.STOPPED if error.errno in SERVER_IS_AWAY else Exit.GAVE_UP)
    except KeyboardInterrupt:
        return Exit.STOPPED


def _report(error: Exception, status: Exit) -> Exit:
    with streams.never_fail_or_block():
        print(credentials.hide(f"error: {error}"), file=sys.stderr)
    return status


@contextlib.contextmanager
def _logging_errors(run: RunDir) -> Iterator[None]:
    """Log an error that ends the launch for good, so that `ftgpt status` can tell of it."""
    try:
        yield
    except Fatal as error:
        if error.status != Exit.STOPPED:
            run.log_event("error", status=error.status, message=str(error).partition("\n")[0])
        raise


def _launch_workers(spec: RunSpec, run: RunDir, deadline: float) -> Exit:
    status = agent.launch(
        spec.launch,
        device.ranks(spec.device_type, spec.launch.nproc),
        run,
        work,
        spec,
        deadline,
        watchdog=spec.watchdog,
        workload=spec.workload(device.processor(spec.device_type)),
        deadline=deadline,
        warm_up=functools.partial(standby.warm_up, spec, spec.call_warm_up)
        if spec.wants_standbys()
        else None,
    )
    # Ranks free their own node's RAM, but this node may not have been in the last group.
    with contextlib.suppress(OSError, InputError):  # the run folder may be out of reach by now
        newest_step_is_stored = 0 < run.saved_step() == run.progress().stored_step
        if status == Exit.FINISHED or newest_step_is_stored:
            Memory(spec.checkpoint, run).remove()
    return status


def _work_under_torchrun(spec: RunSpec, run: RunDir, rank: int, deadline: float) -> Exit:
    workload = spec.workload(device.processor(spec.device_type))
    with watching_myself(spec.watchdog, run, rank, workload):
        status = work(spec, deadline)
    # Only our launcher can form another group. Here REGROUP means that a stop could not be saved.
    return Exit.GAVE_UP if status == Exit.REGROUP else status


def _tidy_finished_run(spec: RunSpec, run: RunDir) -> None:
    progress = run.progress()
    print(f"{run.path} already finished at step {progress.finished_step}, digest {progress.digest}")
    Memory(spec.checkpoint, run).remove()  # this node may have been down when the run ended
    wandb_mirror.catch_up(spec.wandb, run)


def _deadline(spec: RunSpec) -> float:
    """When `launch.time_limit` runs out, in Unix seconds."""
    began = time.time()
    if torchrun_rank() is not None:  # count from the start of torchrun, which outlives its restarts
        began = psutil.Process(os.getppid()).create_time()
    return began + (spec.launch.time_limit or math.inf)


def _largest_world_size(spec: RunSpec) -> int:
    """The most ranks that the job can have. Refuses if any possible size cannot be sharded."""
    least_nodes, most_nodes = spec.launch.node_range()
    if torchrun_rank() is not None:
        if most_nodes > 1:
            raise InputError("launch.nnodes is for ftgpt's own launcher; give torchrun --nnodes")
        if spec.launch.standby is True:
            raise InputError("torchrun keeps no standbys; set launch.standby=false")
        return int(os.environ["WORLD_SIZE"])
    nproc = device.ranks(spec.device_type, spec.launch.nproc)
    for nodes in range(least_nodes, most_nodes + 1):
        if problem := spec.parallel.problem(nodes * nproc):
            raise InputError(problem)
    return most_nodes * nproc


def _apply_overrides(spec: RunSpec, text: str) -> None:
    """Set the keys in a JSON object. This is how `ftgpt chaos` steers a script it does not know."""
    try:
        for key, value in json.loads(text).items():
            group, _, name = key.partition(".")
            if key == "inject":
                spec.inject = [Fault(**fault) for fault in value]
            elif key == "run.dir":
                _require_folder(spec, value)
            elif group in GROUPS:
                setattr(spec, group, dataclasses.replace(getattr(spec, group), **{name: value}))
            else:
                raise ValueError(f"unknown key {key}")
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use the variable {OVERRIDES}: {error}") from error


def _require_folder(spec: RunSpec, folder: str) -> None:
    """Refuse any other folder, and do not redirect the script: it may have its own files there."""
    if RunDir(spec.run_dir).path.resolve() != Path(folder).resolve():
        raise InputError(
            f"ft.run was given the folder {spec.run_dir}, but {OVERRIDES} requires {folder}. "
            "Under `ftgpt chaos`, pass ft.run the argument that {run} stands for"
        )
