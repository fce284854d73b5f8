"""From a `RunSpec` to running ranks.

The process that the user starts is the launcher. It takes the run folder, starts `work` on each of
this node's ranks, and starts it again after every failure. Under torchrun there is no launcher of
ours: each process is a rank, and rank 0 also looks after the folder.
"""

import contextlib
import dataclasses
import functools
import gc
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

import psutil
import torch

from ft.base import credentials, streams
from ft.base.errors import SERVER_IS_AWAY, Exit, Fatal, InputError
from ft.checkpoint.tiers.memory import Memory
from ft.entry import console, node_checks, preflight, wandb_mirror
from ft.entry.on_event import Notifier
from ft.entry.run_spec import RunSpec
from ft.launcher import agent, outage, stop
from ft.launcher.cluster import election
from ft.launcher.local.worker import torchrun_rank
from ft.parallel import device
from ft.records import run_lock
from ft.records.run_dir import RunDir
from ft.session import standby
from ft.session.rank import Rank
from ft.watchdog.torchrun import watching_myself

STOPPED_MESSAGE = "stopped; the same command carries on"


def start(spec: RunSpec) -> Exit:
    """Take the run folder, and run `work` on this node's ranks until the run ends or stops."""
    run = RunDir(spec.run_dir)
    keeps_folder = torchrun_rank() in (None, 0)
    launch = spec.launch if keeps_folder else dataclasses.replace(spec.launch, on_event=None)
    deadline = _deadline(spec)
    notifier = Notifier(launch, run, spec.launch_id)
    presence = None

    with notifier.following():
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(outage.stopping_at_an_outage(run))
                world_size = _check_node(spec, run)
                if keeps_folder:
                    is_shared = spec.launch.node_range()[1] > 1
                    presence = stack.enter_context(run_lock.hold(run, is_shared, _signal_stop))
                    run.update_index()  # if an old run has none, read its log now, with no watchdog
                    stack.enter_context(console.show(run))
                status = _launch(spec, run, world_size, deadline, notifier, stack)
        except KeyboardInterrupt:  # a stop signal, before there was anything to save
            status = Exit.STOPPED
        notifier.is_stopping = status == Exit.STOPPED
    if status == Exit.STOPPED and presence and presence.is_asked_to_stop:
        print("stopped by `ftgpt stop`; the same command carries on", file=sys.stderr)
        return Exit.FINISHED  # after 75, a scheduler would start the job again
    return status


def _signal_stop() -> None:
    """Do as a scheduler would. torchrun passes the signal on to all of its ranks."""
    os.kill(os.getpid() if torchrun_rank() is None else os.getppid(), signal.SIGTERM)


def _check_node(spec: RunSpec, run: RunDir) -> int:
    """Choose this node's device, and return the most ranks that the job can have."""
    spec.device_type = node_checks.choose_device(spec.device, spec.launch, run)
    world_size = _largest_world_size(spec)
    if spec.compiles():
        node_checks.check_compiler(spec.device_type, spec.launch, run)
    return world_size


def _launch(
    spec: RunSpec,
    run: RunDir,
    world_size: int,
    deadline: float,
    notifier: Notifier,
    stack: contextlib.ExitStack,
) -> Exit:
    rank = torchrun_rank()
    keeps_folder = rank in (None, 0)
    if run.has_begun():
        spec.check_fixed_settings(run)
    spec.prepare(run)

    # The first node to get here records the launch. The others wait until it has.
    with election.elect_first_node(spec.launch, run, spec.common_settings(), stack) as is_first:
        notifier.job = election.launch_id(run) if spec.launch.node_range()[1] > 1 else notifier.job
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

    The function is called again, in this same process, after a rollback, in a rehearsal and at each
    change of settings. Each call builds its model anew and restores a checkpoint, just as after a
    failure.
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
        if spec.launch.health_check:
            raise InputError("launch.health_check needs ftgpt's own launcher, and not torchrun")
        if spec.launch.standby is True:
            raise InputError("torchrun keeps no standbys; set launch.standby=false")
        return int(os.environ["WORLD_SIZE"])
    nproc = device.ranks(spec.device_type, spec.launch.nproc)
    for nodes in range(least_nodes, most_nodes + 1):
        spec.parallel.replicas_on([0] * (nodes * nproc))
    return most_nodes * nproc
