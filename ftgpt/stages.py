"""Checks `stages` at the launch, so that no run stops at a stage that could never have worked."""

import itertools
import typing
from collections.abc import Iterator
from typing import Any

import msgspec

from configs import keys
from configs.keys import Kind
from configs.schema import Config
from data import SourceConfig
from ft import InputError
from ft.records.history import History, Settings
from ft.records.stages import planned_changes, settings_of
from ftgpt.composing import as_override
from ftgpt.stored_run import StoredRun
from ftgpt.validate import validate

MAX_STAGES = 1000


def settings_from(step: int, config: Config, first: Settings, history: History) -> Settings:
    """Return the settings of `step`, if a launch with `config` makes that step first."""
    asked = keys.values(config, Kind.DECISION)
    before = history.settings(first, step)
    settings = asked | history.settings(first, step - 1, planned_changes(history, first))
    for stage in config.stages:
        if stage["step"] == step:
            settings |= settings_of(stage)
    decided = [row for row in history.in_force(step) if row["step"] == step]
    for row in decided:
        settings |= row.get("settings", {})
    return settings | {key: value for key, value in asked.items() if value != before.get(key)}


def check(config: Config, run: StoredRun | None, restored: int = 0) -> None:
    """Refuse a config that is invalid at the next step or at a stage, and a stage that is late."""
    first = keys.values(run.first if run else config, Kind.DECISION)
    history = run.history if run else History()
    next_step = history.first_open_step(restored)
    planned = planned_changes(history, first) if run else []
    begun = [(row["step"], row["settings"]) for row in planned if row["step"] < next_step]
    if not begun:  # otherwise some of its values are no longer in force
        validate(config)
    if not (begun or config.stages):
        return
    if problem := next(_problems(config), None):
        raise InputError(problem)

    current = _with(config, settings_from(next_step, config, first, history))
    if begun:
        validate(current)
    for stage in config.stages:
        step, changes = stage["step"], settings_of(stage)
        if step < next_step and (step, changes) not in begun:
            raise InputError(
                f"the stage of step {step} is new or was edited, but the run has made that step. "
                f"Give it a step from {next_step} on"
            )
        if step < next_step:
            continue
        after = current if step == next_step else _with(current, changes)
        if step > (last := min(current.train.steps, after.train.steps)):
            raise InputError(
                f"the stage of step {step} would never begin, with train.steps={last}. "
                "Raise that, or give `stages` without it"
            )
        try:
            validate(after)
            _check_weights_take_effect(after, changes, step)
        except InputError as error:
            raise InputError(f"the stage of step {step}: {error}") from error
        current = after


def _with(config: Config, settings: Settings) -> Config:
    """The run's settings may have a weight for a source that this launch has dropped."""
    known = keys.values(config, Kind.DECISION)
    return keys.replace(config, {key: value for key, value in settings.items() if key in known})


def _problems(config: Config) -> Iterator[str]:
    if len(config.stages) > MAX_STAGES:
        yield f"there may be {MAX_STAGES:,} stages, not {len(config.stages):,}"
    for stage in config.stages:
        if not isinstance(stage, dict) or type(stage.get("step")) is not int or len(stage) < 2:
            yield f"each stage must be like {{step: 16, train: {{global_batch: 32}}}}, not {stage}"
    steps = [stage["step"] for stage in config.stages]
    if any(earlier >= later for earlier, later in itertools.pairwise([1, *steps])):
        yield f"the steps of the stages must be above 1, and must rise, not {steps}"
    decisions = keys.values(config, Kind.DECISION).keys() - {"stages"}
    for stage in config.stages:
        for key, value in settings_of(stage).items():
            where = f"the stage of step {stage['step']}"
            if key == "train.global_batch" and config.elastic.batch == "per_rank":
                yield f"{where} cannot set {key}, as with elastic.batch=per_rank the ranks set that"
            if key not in decisions:
                yield (
                    f"{where} cannot set {key}. A stage sets only the keys of this run that "
                    "docs/configuration.md calls decisions"
                )
            try:
                msgspec.convert(value, _type_of(key, config))
            except msgspec.ValidationError as error:
                yield f"{where} has a bad {key}: {error}"


def _type_of(key: str, config: Config) -> Any:
    group, _, name = key.rpartition(".")
    kind = SourceConfig if keys.source_of(key) else type(getattr(config, group))
    return typing.get_type_hints(kind)[name]


def _check_weights_take_effect(config: Config, changes: Settings, step: int) -> None:
    for phase in config.data.phases:
        for name in keys.weights_in(changes).keys() & phase.weights.keys():
            if phase.step <= step:
                raise InputError(
                    f"data.mix.{name}.weight would have no effect, because the phase of step "
                    f"{phase.step} sets that weight. Add one more phase to data.phases instead"
                )


def warnings(config: Config, named: set[str], run: StoredRun) -> Iterator[str]:
    """Yield a warning for each key that `resume` names in vain.

    To name the value that a key had before a stage is no change. If it were one, a scheduler that
    repeats the command after that stage would undo it.
    """
    first = keys.values(run.first, Kind.DECISION)
    step = run.history.first_open_step(run.saved_step)
    settings = settings_from(step, config, first, run.history)
    for key, value in keys.values(config, Kind.DECISION).items():
        if key in named and settings[key] != value:
            yield (
                f"{key}={as_override(value)} is no change, so it stays at a stage's "
                f"{as_override(settings[key])}. To go back to that value, add a stage"
            )
