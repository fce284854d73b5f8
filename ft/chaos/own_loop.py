"""Plans a chaos trial of a user's command, which calls `ft.run`: `ftgpt chaos -- COMMAND`.

The program needs no option for the trial, except one for its run folder. `ft.run` takes all other
settings from the environment variable FTGPT_OVERRIDES.

Only the program knows its length and its config. So the undisturbed run comes first, and the
faults are drawn from what that run has recorded.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ft import harness
from ft.base.errors import Exit, InputError
from ft.chaos import schedule, trial
from ft.chaos.faults import KINDS
from ft.chaos.local_cluster import Overrides, StartLauncher
from ft.chaos.settings import (
    DEFAULT_DISK_EVERY,
    DEFAULT_MEMORY_EVERY,
    Need,
    TrialSettings,
    nodes_that_fit,
)
from ft.entry import config_checks
from ft.entry.own_loop import OVERRIDES
from ft.records.run_dir import RunDir

RUN_PLACEHOLDER = "{run}"
# The keys that the user may set before `--`, and the types of their values.
KEYS: dict[str, tuple[type, ...]] = {
    "run.dir": (str,),
    "launch.nproc": (int,),
    "launch.nnodes": (str,),
    "checkpoint.every": (int,),
    "checkpoint.memory_every": (int,),
    "checkpoint.memory_dir": (str,),
    "watchdog.timeout": (float, str),
    "watchdog.first_timeout": (float,),
}
_RULES = config_checks.RULES | {"launch.nnodes": config_checks.one_of("1", "2")}
# These replace the program's values, unless the user sets them before `--`. Values that suit a
# real run would save too rarely for a trial, and would take minutes to notice each hang.
_DEFAULTS: dict[str, Any] = {
    "checkpoint.every": DEFAULT_DISK_EVERY,
    "checkpoint.memory_every": DEFAULT_MEMORY_EVERY,
    "watchdog.timeout": "auto",
}
_START_TIMEOUT_S = 120.0  # for the program to call `ft.run`
_REFERENCE_NODE = "reference"


def plan(
    command: Sequence[str],
    arguments: Sequence[str],
    seed: int,
    count: int | None,
    kinds: Sequence[str] = (),
) -> trial.Trial:
    """Make the undisturbed run of a command, and plan a trial from it.

    Args:
        command: The program and its arguments. No shell is used. `{run}` is the run folder.
        arguments: `key=value` for any of `KEYS`.
        seed: The seed of the schedule.
        count: The number of faults. If None, the default number, or fewer if the loop is short.
        kinds: The kinds to draw from. If empty, all kinds that can happen.
    """
    _check_command(command)
    given = _DEFAULTS | _parse(arguments)
    for kind in kinds:
        if Need.BAD_DATA in KINDS[kind].needs:
            raise InputError(f"{kind} cannot happen: it needs {Need.BAD_DATA.in_words()}")

    parent = Path(given.pop("run.dir", trial.DEFAULT_PARENT_FOLDER)).expanduser()
    folder = trial.new_folder(parent, seed)
    start_launcher = functools.partial(_start_launcher, command, given)
    reference = trial.reference_in(folder)
    try:
        settings = _make_reference_and_settings(start_launcher, reference, given)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # this succeeds only if the command has written nothing there

    steps = reference.events("finish")[-1]["step"]
    drawn = _draw(settings, seed, count, steps, kinds)
    repeat = trial.repeat_command(seed, len(drawn.faults), kinds, [*arguments, "--", *command])
    notes = list(_describe_what_is_left_out(settings, drawn, kinds))
    return trial.Trial(start_launcher, folder, settings, drawn, repeat, notes=notes)


# The command line


def _check_command(command: Sequence[str]) -> None:
    example = f"ftgpt chaos -- python my_loop.py {RUN_PLACEHOLDER}"
    if not any(RUN_PLACEHOLDER in word for word in command):
        raise InputError(
            f"the command must contain {RUN_PLACEHOLDER}, and its program must pass that folder "
            f"to ft.run. For example: {example}"
        )
    if not shutil.which(command[0]):
        raise InputError(
            f"cannot find a program called {command[0]!r}, or it is not executable. No shell is "
            f"used, so give the program and each argument separately. For example: {example}"
        )
    if any(Path(word).name in ("torchrun", "torch.distributed.run") for word in command):
        raise InputError(f"a trial starts the ranks itself, so leave out torchrun: {example}")


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    given = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key not in KEYS:
            raise InputError(
                f"cannot use {argument!r} with a command. Put the program's own arguments after "
                f"`--`. Before it you can set {', '.join(KEYS)}"
            )
        given[key] = _parse_value(key, text)
    return given


def _parse_value(key: str, text: str) -> Any:
    rule = _RULES[key]
    for value_type in KEYS[key]:
        with contextlib.suppress(ValueError):
            value = value_type(text)
            if rule.holds(value):
                return value
    wanted = "a number of steps" if key.endswith("every") else rule.wanted
    raise InputError(f"{key} must be {wanted}, not {text!r}")


def _start_launcher(
    command: Sequence[str],
    given: Overrides,
    run: RunDir,
    overrides: Overrides,
    environment: Mapping[str, str],
) -> harness.Job:
    folder = str(run.path.absolute())  # a wrapper script may change the working directory
    values = {**given, **trial.ISOLATION, "inject": [], "run.dir": folder, **overrides}
    variables = {**os.environ, **environment, OVERRIDES: json.dumps(values)}
    words = [word.replace(RUN_PLACEHOLDER, folder) for word in command]
    try:
        return harness.Job(words, run.path, timeout_s=math.inf, env=variables)
    except OSError as error:
        raise InputError(f"cannot start {command[0]}: {error.strerror}") from error


# The undisturbed run


def _make_reference_and_settings(
    start_launcher: StartLauncher, reference: RunDir, given: Overrides
) -> TrialSettings:
    """Make the undisturbed run, and return the settings for the run under faults."""
    nproc = given.get("launch.nproc", 1)
    fixed_nodes = int(given["launch.nnodes"]) if "launch.nnodes" in given else None
    timeout_s = given.get("watchdog.first_timeout", _START_TIMEOUT_S)
    ranks = (fixed_nodes or 1) * nproc
    print(f"{reference.path}: the undisturbed run, which shows the loop's length", flush=True)
    is_wrapped = _make_reference(start_launcher, reference, ranks, timeout_s)

    config = reference.first_config()
    for key in ("every", "memory_every"):  # the undisturbed run had these turned off
        config["checkpoint"][key] = given[f"checkpoint.{key}"]
    min_nodes = 1
    max_nodes = nodes_that_fit(config["train"]["device"], nproc)
    if fixed_nodes:
        min_nodes = max_nodes = fixed_nodes
    elif config["parallel"]["reduce"] == "native":
        min_nodes = max_nodes = min(2, max_nodes)
    settings = TrialSettings.from_config(
        config, min_nodes=min_nodes, max_nodes=max_nodes, nproc=nproc
    )

    if settings.min_ranks != ranks:
        print(
            "The bits of parallel.reduce=native depend on the number of ranks, so that run is "
            f"made again on {settings.min_ranks}",
            flush=True,
        )
        shutil.rmtree(reference.path)
        _make_reference(start_launcher, reference, settings.min_ranks, timeout_s)
    return dataclasses.replace(settings, own_loop=True, wrapped=is_wrapped)


def _make_reference(
    start_launcher: StartLauncher, reference: RunDir, ranks: int, start_timeout_s: float
) -> bool:
    """Make the undisturbed run. Return whether the command is a wrapper around the launcher."""
    overrides = trial.reference_overrides(ranks)
    overrides |= {"launch.node": _REFERENCE_NODE, "launch.max_restarts": 0}
    with start_launcher(reference, overrides, {}) as job:
        _wait_for_ft_run(job, reference, start_timeout_s)
        status = job.wait()
        if status != Exit.FINISHED:
            raise InputError(
                f"the command failed with status {status}, before any fault was injected:\n"
                f"{trial.last_output(job)}"
            )
        if not reference.events("finish"):
            raise InputError(
                f"the command ended with status 0, but it finished no run in {reference.path}. "
                f"Its program must call ft.run with the folder that {RUN_PLACEHOLDER} stands for. "
                f"Its output was:\n{trial.last_output(job)}"
            )
        # The launcher writes its process id into the lock file. A wrapper has another id.
        return f"process {job.process.pid} " not in (reference.path / "lock").read_text()


def _wait_for_ft_run(job: harness.Job, reference: RunDir, timeout_s: float) -> None:
    """Wait until the job has begun a run or has ended. Refuse a run that ignores the overrides."""
    deadline = time.monotonic() + timeout_s

    def has_begun_or_ended() -> bool:
        if reference.config_file.exists() or job.has_ended():
            return True
        if time.monotonic() > deadline:
            raise InputError(
                f"the command has not called ft.run with {reference.path} in {timeout_s:g} s. If "
                "it needs longer to start, put watchdog.first_timeout=SECONDS before `--`"
            )
        return False

    job.wait_until(has_begun_or_ended, "the call of ft.run")
    if not reference.config_file.exists():
        return
    if reference.first_config().get("launch", {}).get("node") != _REFERENCE_NODE:
        raise InputError(
            "the command has ignored the trial's settings. Its program must call ft.run, and "
            f"must get the environment variable {OVERRIDES}. For a trial of train.py, give "
            "`ftgpt chaos` only overrides, and no command"
        )


# The schedule


def _draw(
    settings: TrialSettings, seed: int, count: int | None, steps: int, kinds: Sequence[str]
) -> schedule.Schedule:
    """Draw `count` faults within a loop of `steps` steps. If `count` is None, as many as fit."""
    for kind in kinds:
        if reason := _why_impossible(kind, settings, steps):
            raise InputError(f"{kind} cannot happen: it needs {reason}")

    def draw_within(length: int, faults: int) -> schedule.Schedule | None:
        # Keep the last steps free, because a fault can take a step more than is reserved for it.
        usable_steps = max(length - schedule.RECOVERY_STEPS, 1)
        try:
            drawn = schedule.draw(settings, seed, faults, usable_steps, kinds)
        except schedule.DoesNotFit:
            return None
        return dataclasses.replace(drawn, steps=length)

    counts = [count] if count else range(trial.DEFAULT_FAULTS, 0, -1)
    for faults in counts:
        if drawn := draw_within(steps, faults):
            return drawn

    fewest = counts[-1]
    schedule.draw(settings, seed, fewest, None, kinds)  # this raises if no length is enough
    enough_steps = next(length for length in itertools.count(steps) if draw_within(length, fewest))
    advice = f"Give it {enough_steps} steps"
    if fewest > 1:
        advice += ", or lower --faults"
    raise InputError(f"a loop of {steps} steps is too short for --faults={fewest}. {advice}")


def _why_impossible(kind: str, settings: TrialSettings, steps: int) -> str | None:
    """Return what this kind of fault needs and does not have, or None if it can happen."""
    if lacking := settings.lacks(KINDS[kind].needs):
        return lacking.in_words()
    first_step = schedule.WARM_UP_STEPS + 1
    fewest_steps = first_step + schedule.steps_needed(kind, settings) + schedule.RECOVERY_STEPS
    return f"a loop of {fewest_steps} steps" if steps < fewest_steps else None


def _describe_what_is_left_out(
    settings: TrialSettings, drawn: schedule.Schedule, kinds: Sequence[str]
) -> Iterator[str]:
    """Yield a line for each reason why some kinds of fault are not in the schedule."""
    scheduled = {fault.kind for fault in drawn.faults}
    by_reason: dict[str, list[str]] = {}
    not_drawn = []
    for kind in kinds or KINDS:
        if reason := _why_impossible(kind, settings, drawn.steps):
            by_reason.setdefault(reason, []).append(kind)
        elif kind not in scheduled:
            not_drawn.append(kind)
    for reason, names in by_reason.items():
        yield f"Left out, as they need {reason}: {', '.join(names)}"
    if not_drawn:
        yield f"{len(not_drawn)} other kinds are left for another --seed or more --faults"
