"""Goes on with a run from its folder alone. Overrides change only the keys that they name."""

import dataclasses
import math
from collections.abc import Sequence

import ft
from configs import Config, keys
from ft.records.decisions import DecisionLog
from ftgpt import command_line, corpora, run_settings, source_records, startup


def start(run: ft.RunDir, overrides: Sequence[str], train: startup.Train) -> ft.Exit:
    """Train the run on this node's ranks, until it ends or stops."""
    in_force = with_overrides(run, ())
    cfg = config_for(run, overrides) if overrides else in_force
    return startup.start(cfg, train, in_force.data)


def open_data(run: ft.RunDir, overrides: Sequence[str]) -> tuple[Config, corpora.Data]:
    """Return a run's config and data, for a command that only reads the run.

    The overrides may only say where the data is now.
    """
    cfg = with_overrides(run, overrides)
    for key in command_line.named_keys(overrides):
        is_place = key.startswith("data.") and keys.kind_of(key) is keys.Kind.OPERATIONAL
        if not is_place and key != "data" and not keys.source_of(key):
            raise ft.InputError(f"{key} cannot be set here; only keys such as data.path can")
    corpora.check_same_kind(cfg.data, run)
    corpus = corpora.open_for_run(cfg.data, run, with_overrides(run, ()).data)
    corpora.check(cfg, run, corpus, is_recorded=True)
    return cfg, corpus


def config_for(run: ft.RunDir, overrides: Sequence[str]) -> Config:
    """Return the run's config with these overrides."""
    step = run.saved_step()
    if _has_yet_to_follow_its_parent(run, step + 1):
        return config_of_branch(run, step, overrides)
    return with_overrides(run, overrides)


def config_of_branch(run: ft.RunDir, step: int, overrides: Sequence[str]) -> Config:
    """Return the config with which a branch that is at `step` goes on.

    Unchanged, it follows all of `run`'s decisions. Once an override changes the bits, the settings
    that `run` has for later steps no longer apply.
    """
    cfg = with_overrides(run, overrides)
    return with_overrides(run, overrides, step + 1) if changed_decisions(run, cfg) else cfg


def changed_decisions(run: ft.RunDir, cfg: Config) -> str:
    """Describe the settings in which `cfg` would change the run's bits. It is empty if none."""
    before = run_settings.decided(run)
    after = keys.values(cfg, keys.Kind.DECISION)
    absent = {key: 0.0 for key in (*before, *after) if keys.source_of(key)}
    return keys.changes(absent | before, absent | after)


def with_overrides(run: ft.RunDir, overrides: Sequence[str], step: float = math.inf) -> Config:
    """Return the config with which the run would go on, or that of `step`, with overrides."""
    first = command_line.stored(run)
    if source_records.has_mixture(run):
        for name, record in source_records.read(run).items():
            first.data.mix[name] = dataclasses.replace(record.settings, weight=None)
    # An override for a dropped source brings back that source's other settings.
    named_sources = {keys.source_of(key) for key in command_line.named_keys(overrides)}
    base = run_settings.in_force(run, first, step, named_sources)
    return command_line.parse_onto(base, overrides) if overrides else base


def _has_yet_to_follow_its_parent(run: ft.RunDir, next_step: int) -> bool:
    """Whether this is a branch whose newest settings are its parent's, for a later step."""
    changes = [row for row in DecisionLog.read(run).decisions if row["kind"] == "settings"]
    if "parent" not in run.environment() or not changes:
        return False
    is_inherited = changes[-1]["generation"] == 1
    return is_inherited and changes[-1]["step"] > next_step
