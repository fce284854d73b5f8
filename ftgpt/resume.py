"""Goes on with a run from its folder alone. Overrides change only the keys that they name."""

import dataclasses
import math
import re
from collections.abc import Sequence

import ft
from configs import Config, keys
from ft.records.decisions import DecisionLog
from ftgpt import command_line, corpora, run_settings, source_records, startup


def start(run: ft.RunDir, overrides: Sequence[str], train: startup.Train) -> ft.Exit:
    """Train the run on this node's ranks, until it ends or stops."""
    in_force = with_overrides(run, ())
    cfg = config_for(run, overrides) if overrides else in_force
    return startup.start(cfg, train, startup.Resume(in_force.data, names_a_decision(overrides)))


def config_for(run: ft.RunDir, overrides: Sequence[str]) -> Config:
    """Return the run's config with these overrides."""
    step = run.saved_step()
    if "parent" in run.environment() and DecisionLog.read(run).inherited_after(step):
        return config_of_branch(run, step, overrides)
    return with_overrides(run, overrides)


def config_of_branch(run: ft.RunDir, step: int, overrides: Sequence[str]) -> Config:
    """Return the config with which a branch goes on, if it is at `step` and has `run`'s decisions.

    An override that changes the bits builds on the settings of that step. Without one, the branch
    follows the later decisions too.
    """
    return with_overrides(run, overrides, step if names_a_decision(overrides) else math.inf)


def names_a_decision(overrides: Sequence[str]) -> bool:
    """Return whether an override sets a key that changes the bits, or a whole source."""
    return any(
        keys.kind_of(key) is keys.Kind.DECISION or re.fullmatch(r"data\.mix(\.[^.]+)?", key)
        for key in command_line.named_keys(overrides)
    )


def open_data(run: ft.RunDir, overrides: Sequence[str]) -> tuple[Config, corpora.Data]:
    """Return a run's config and data, for a command that only reads the run.

    The overrides may only say where the data is now.
    """
    in_force = with_overrides(run, ())
    cfg = with_overrides(run, overrides) if overrides else in_force
    for key in command_line.named_keys(overrides):
        is_place = key.startswith("data.") and keys.kind_of(key) is keys.Kind.OPERATIONAL
        if not is_place and key != "data" and not keys.source_of(key):
            raise ft.InputError(f"{key} cannot be set here; only keys such as data.path can")
    corpora.check_same_kind(cfg.data, run)
    corpus = corpora.open_for_run(cfg.data, run, in_force.data)
    corpora.check(cfg, run, corpus, is_recorded=True)
    return cfg, corpus


def with_overrides(run: ft.RunDir, overrides: Sequence[str], step: float = math.inf) -> Config:
    """Apply the overrides to the run's settings, as its decisions up to `step` leave them."""
    first = command_line.stored(run)
    if source_records.has_mixture(run):
        for name, record in source_records.read(run).items():
            first.data.mix[name] = dataclasses.replace(record.settings, weight=None)
    # An override for a dropped source brings back that source's other settings.
    named_sources = {keys.source_of(key) for key in command_line.named_keys(overrides)}
    base = run_settings.in_force(run, first, step, named_sources)
    return command_line.parse_onto(base, overrides) if overrides else base
