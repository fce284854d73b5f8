"""`ft.run`: turns its arguments into a `RunSpec`, and starts that."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ft.base import streams
from ft.base.errors import Exit, InputError
from ft.base.faults import Fault
from ft.checkpoint.config import CheckpointConfig
from ft.entry.entry import STOPPED_MESSAGE, start, status_of
from ft.entry.run_spec import RunSpec
from ft.guard.config import AuditConfig, SpikeConfig
from ft.launcher.config import LaunchConfig
from ft.launcher.local import fork_server
from ft.launcher.local.worker import exit_at_once, torchrun_rank
from ft.parallel.config import NEW_RUNS_SUM_GROUP, ParallelConfig
from ft.records.run_dir import RunDir
from ft.records.settings import SettingsHistory
from ft.records.wandb_config import WandbConfig
from ft.session import standby
from ft.session.options import GROUPS
from ft.session.session import Session
from ft.session.standby import Standby
from ft.watchdog.config import WatchdogConfig

OVERRIDES = "FTGPT_OVERRIDES"  # a JSON object of dotted keys, which replace `run`'s arguments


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
    inject: Sequence[Fault] | None = None,
    warm_up: Callable[[Standby], object] | None = None,
) -> int:
    """Call `train(session)` on every rank until the run ends, and return the exit status.

    Call this under `if __name__ == "__main__":`. To run on several nodes, run the same script on
    each.

    Args:
        train: The training function. It is called again after each failure or rollback, and once
            in a new run, to rehearse that. It must be defined at the top level of a module, or be
            a `functools.partial` of such a function.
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
        audit: How the run checks that it repeats its bits. By default a run keeps its `strict`.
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
        audit=audit or AuditConfig(),
        checkpoint=checkpoint or CheckpointConfig(),
        wandb=wandb or WandbConfig(),
        inject=list(inject or ()),
        warm_up=warm_up or standby.load_compiler,
    )

    def check_and_start() -> Exit:
        if audit is None:
            spec.audit.strict = _was_strict(RunDir(run_dir))
        _apply_overrides(spec, os.environ.get(OVERRIDES) or "{}")
        if problem := next(spec.problems(), None):
            raise InputError(problem)
        if spec.parallel.sum_group is None:
            sum_group = _sum_group_of(RunDir(run_dir))
            spec.parallel = dataclasses.replace(spec.parallel, sum_group=sum_group)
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


def _is_under_way(run: RunDir) -> bool:
    return run.environment_file.exists() and run.has_begun()


def _was_strict(run: RunDir) -> bool:
    """Return the `audit.strict` of a run that has begun, or the default for a new one."""
    if not _is_under_way(run):
        return AuditConfig.strict
    config = (run.last_launch() or {}).get("config") or run.first_config()
    return bool(config.get("audit", {}).get("strict", False))


def _sum_group_of(run: RunDir) -> int:
    """Return the `parallel.sum_group` of a run that has begun, or the default for a new one."""
    if not _is_under_way(run):
        return NEW_RUNS_SUM_GROUP
    return SettingsHistory.read(run).value("parallel.sum_group", sys.maxsize) or 1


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
