"""Goes on with a run from its folder alone. Overrides change only the keys that they name."""

import math
import re
from collections.abc import Collection, Sequence

import ft
from configs import Config, keys
from ft.records.decisions import read_history
from ftgpt import composing, corpora, run_settings, startup
from ftgpt.command_line import Request
from ftgpt.validate import validate


def start(run: ft.RunDir, overrides: Sequence[str], train: startup.Train) -> ft.Exit:
    """Train the run on this node's ranks, until it ends or stops."""
    in_force = run_settings.in_force(run)
    named = composing.named_keys(overrides)
    request = Request(config_for(run, overrides) if overrides else in_force, named)
    return startup.start(request, train, in_force.data)


def config_for(run: ft.RunDir, overrides: Sequence[str]) -> Config:
    """Return the run's config with these overrides."""
    if read_history(run).may_follow_parent():
        # The step is a guess, for the checks. The ranks build on the step that they restore.
        return config_of_branch(run, run.saved_step(), overrides)
    return with_overrides(run, overrides)


def config_of_branch(run: ft.RunDir, step: int, overrides: Sequence[str]) -> Config:
    """Return the config with which a branch goes on, if it is at `step` and has `run`'s decisions.

    An override that changes the bits builds on the settings of that step. Without one, the branch
    follows the later decisions too.
    """
    changes_the_bits = names_a_decision(composing.named_keys(overrides))
    return with_overrides(run, overrides, step if changes_the_bits else math.inf)


def names_a_decision(named: Collection[str]) -> bool:
    """Return whether one of these keys changes the bits, or is a whole source."""
    return any(
        keys.kind_of(key) is keys.Kind.DECISION or re.fullmatch(r"data\.mix(\.[^.]+)?", key)
        for key in named
    )


def open_data(run: ft.RunDir, overrides: Sequence[str]) -> tuple[Config, corpora.Data]:
    """Return a run's config and data, for a command that only reads the run.

    The overrides may only say where the data is now.
    """
    in_force = run_settings.in_force(run)
    cfg = with_overrides(run, overrides) if overrides else in_force
    for key in composing.named_keys(overrides):
        is_place = key.startswith("data.") and keys.kind_of(key) is keys.Kind.OPERATIONAL
        if not is_place and key != "data" and not keys.source_of(key):
            raise ft.InputError(f"{key} cannot be set here; only keys such as data.path can")
    corpora.check_same_kind(cfg.data, run)
    corpus = corpora.open_for_run(cfg.data, run, in_force.data)
    corpora.check(cfg, run, corpus, is_recorded=True)
    return cfg, corpus


def with_overrides(run: ft.RunDir, overrides: Sequence[str], step: float = math.inf) -> Config:
    """Apply the overrides to the run's settings, as its decisions up to `step` leave them."""
    # An override for a dropped source brings back that source's other settings.
    named_sources = {keys.source_of(key) for key in composing.named_keys(overrides)}
    config = run_settings.in_force(run, step, named_sources)
    if overrides:
        config = composing.compose_onto(config, overrides)
        validate(config)
    return config
