"""Plans a chaos trial of ftgpt's own trainer: of a new run, or of a branch that is resumed."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import ft
import train
from configs import Config
from ft.chaos import schedule, trial
from ft.chaos.faults import KINDS
from ft.chaos.local_cluster import Overrides
from ft.chaos.settings import TrialSettings, nodes_that_fit
from ft.entry import branch
from ft.harness import Job
from ft.records.stages import settings_of
from ftgpt import command_line, composing, corpora, replay, resolve, resume_checks
from ftgpt.stored_run import StoredRun

TRAIN = [sys.executable, train.__file__]
RESUME = [sys.executable, "-P", "-m", "ftgpt", "resume"]  # -P: import nothing from here


def plan(overrides: Sequence[str], seed: int, count: int, kinds: Sequence[str] = ()) -> trial.Trial:
    """Plan a trial of `train.py` with these Hydra overrides, and prepare its data."""
    repeat = trial.repeat_command(seed, count, kinds, overrides)
    named = composing.named_keys(overrides)
    if "experiment" not in named:
        overrides = ["experiment=chaos", *overrides]
    cfg = command_line.parse(overrides)
    settings = _settings_of(cfg)
    if cfg.parallel.reduce == "ordered" and "parallel.replicas" not in named:
        layouts = _layouts(settings, kinds, may_change_nproc="launch.nproc" not in named)
        settings = layouts[seed % len(layouts)]
    steps = cfg.train.steps if "train.steps" in named else None
    drawn = schedule.draw(settings, seed, count, steps, kinds)
    corpora.prepare(cfg)

    # An experiment's own run.dir may hold its real run, so use run.dir only if the user typed it.
    parent = Path(cfg.run.dir).expanduser() if "run.dir" in named else trial.DEFAULT_PARENT_FOLDER
    overrides = [*overrides, f"train.steps={drawn.steps}"]
    if not settings.fixed_batch:
        overrides.append(f"elastic.ranks={settings.max_nodes * settings.nproc}")

    def command(run: ft.RunDir) -> list[str]:
        return [*TRAIN, *overrides, f"run.dir={run.path}"]

    return _trial(command, trial.new_folder(parent, seed), settings, drawn, repeat)


def plan_branch(
    parent: ft.RunDir,
    step: int | None,
    overrides: Sequence[str],
    seed: int,
    count: int,
    kinds: Sequence[str] = (),
) -> trial.Trial:
    """Plan a trial of `ftgpt resume` with these overrides, on two branches of `parent`."""
    step = 0 if step == 0 else ft.Weights.of(parent, step).step
    arguments = [f"--from={parent.path}", f"--step={step}", *overrides]
    repeat = trial.repeat_command(seed, count, kinds, arguments)
    place = trial.DEFAULT_PARENT_FOLDER
    for override in overrides:
        if override.startswith("run.dir="):
            place = Path(override.removeprefix("run.dir=")).expanduser()
    overrides = [override for override in overrides if not override.startswith("run.dir=")]

    stored = StoredRun.read(parent)
    cfg = resolve.for_branch(stored, step, overrides).config
    resume_checks.check_fixed_keys(cfg, stored)
    settings = _settings_of(cfg)
    is_even = settings.has_even_positions and _has_even_positions(stored, cfg)
    settings = dataclasses.replace(settings, first_step=step, has_even_positions=is_even)
    drawn = schedule.draw(settings, seed, count, cfg.train.steps, kinds)

    def command(run: ft.RunDir) -> list[str]:
        return [*RESUME, str(run.path), *overrides]

    folder = trial.new_folder(place, seed)
    branch.create(parent, trial.hurt_in(folder), step)
    if settings.fixed_batch:
        branch.create(parent, trial.reference_in(folder), step)
    return _trial(command, folder, settings, drawn, repeat)


def _layouts(
    given: TrialSettings, kinds: Sequence[str], may_change_nproc: bool
) -> list[TrialSettings]:
    """Return the config's own layout, and those of HSDP on which all the `kinds` can happen."""
    layouts = [dataclasses.replace(given, replicas="per_node")]
    nproc = max(given.nproc, 2) if may_change_nproc else given.nproc
    if nproc % 2 == 0 and nodes_that_fit(given.device, nproc) == given.max_nodes:
        layouts += [dataclasses.replace(given, nproc=nproc, replicas=n) for n in (2, "per_node")]
    return [given, *(each for each in layouts if set(kinds) <= set(schedule.possible_kinds(each)))]


def _has_even_positions(run: StoredRun, cfg: Config) -> bool:
    return cfg.train.global_batch == run.first.train.global_batch and not any(
        row["kind"] in ("skip", "noise", "resize")
        or "train.global_batch" in row.get("settings", {})
        for row in run.history.decisions
    )


def _trial(
    command: Callable[[ft.RunDir], list[str]],
    folder: Path,
    settings: TrialSettings,
    drawn: schedule.Schedule,
    repeat: str,
) -> trial.Trial:
    bad_data = [
        f"{{kind: bad_batch, step: {fault.step}}}" for fault in drawn.faults if fault.needs_bad_data
    ]

    def start_launcher(run: ft.RunDir, overrides: Overrides, environment: Mapping[str, str]) -> Job:
        values = {"inject": f"[{','.join(bad_data)}]", **trial.ISOLATION, **overrides}
        arguments = [f"{key}={'null' if value is None else value}" for key, value in values.items()]
        variables = {**os.environ, **environment}
        return Job([*command(run), *arguments], run.path, timeout_s=math.inf, env=variables)

    impossible = [name for name, kind in KINDS.items() if settings.lacks(kind.needs)]
    notes = [f"These settings rule out {', '.join(impossible)}"] if impossible else []
    return trial.Trial(start_launcher, folder, settings, drawn, repeat, _replay, notes)


def _settings_of(cfg: Config) -> TrialSettings:
    nproc = cfg.launch.nproc or 1
    min_nodes = 1
    max_nodes = nodes_that_fit(cfg.train.device, nproc)
    if cfg.parallel.reduce == "native":  # its bits depend on the number of ranks, so fix that
        min_nodes = max_nodes = min(2, max_nodes)
    settings = TrialSettings.from_config(
        dataclasses.asdict(cfg), min_nodes=min_nodes, max_nodes=max_nodes, nproc=nproc
    )
    return dataclasses.replace(
        settings,
        fixed_batch=cfg.elastic.batch == "fixed",
        has_even_positions=all("train.global_batch" not in settings_of(s) for s in cfg.stages),
    )


def _replay(run: ft.RunDir, nproc: int) -> int:
    return replay.check(run, nproc=nproc)
