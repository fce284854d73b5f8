"""The kind of each config key: what it means if the key changes when a run resumes."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import asdict
from enum import Enum
from typing import Any

from configs.schema import Config, defaults_for
from data.config import Phase, SourceConfig
from ft.records.history import flatten as flatten


class Kind(Enum):
    FIXED = "fixed"  # the change is refused
    DECISION = "decision"  # it changes the bits, so it is recorded with the step where it begins
    OPERATIONAL = "operational"  # it cannot change the bits, so it just takes effect


# Every key is listed by name, under its group. A key that is in neither table is fixed.
_DECISIONS = {
    "": "stages",
    "model": "dropout",
    "data": "phases",
    "data.mix.NAME": "weight",
    "train": "steps global_batch micro_batch threads z_loss",
    "optim": "lr min_lr_ratio warmup_steps schedule decay_fraction beta1 beta2 eps "
    "weight_decay decay_embeddings clip muon_lr_ratio muon_momentum",
    "parallel": "reduce sum_group min_unit_mb precision compile activation_checkpointing loss",
    "elastic": "lr_scaling ramp_steps",
}
_OPERATIONAL = {
    "": "inject",
    "run": "dir",
    # These only say where the tokens come from. The tokens themselves are fixed, by a fingerprint.
    "data": "source path format url sha256 subset split field tokenizer max_tokens cache_dir "
    "revision skip_bad_records parse_special_tokens columns chat_template",
    "data.mix.NAME": "source path format url sha256 subset split field max_tokens "
    "revision skip_bad_records parse_special_tokens columns",
    # Another device is treated like another processor: the run goes on, with a warning.
    "train": "device profile stop_at",
    "eval": "every sequences sample_tokens",
    "parallel": "zero transport replicas",
    "launch": "nproc nnodes node addr endpoint last_call timeout max_restarts max_node_failures "
    "time_limit grace standby on_event on_event_timeout health_check health_check_timeout",
    "watchdog": "timeout first_timeout straggler_ratio evict",
    # A rollback that these lead to is recorded as a decision of its own.
    "spike": "enabled rewind skip_ahead max_attempts sigmas rise patience skip",
    "audit": "every strict rehearse",
    "checkpoint": "every memory_every mtbf dir memory_dir keep milestone_every rewind blocking "
    "start_over",
    "wandb": "mode project entity timeout",
}

# How runs behaved before a key existed, where that is not the key's default.
_OLD_BEHAVIOUR = {
    "parallel.loss": "plain",
    "parallel.sum_group": 1,
    "model.mask_shows_bos": False,
}


def kind_of(key: str) -> Kind:
    group, _, name = key.rpartition(".")
    if source_of(key):
        group = "data.mix.NAME"
    if name in _DECISIONS.get(group, "").split():
        return Kind.DECISION
    if name in _OPERATIONAL.get(group, "").split():
        return Kind.OPERATIONAL
    return Kind.FIXED


def may_change_the_loss(changed: Iterable[str]) -> bool:
    """Whether new values of these keys may move the loss or the gradient norm to another level.

    A mixture's weights may too. Its stream knows how far they have moved.
    """
    prefixes = "optim.", "train.global_batch", "train.z_loss", "model.dropout"
    return any(key.startswith(prefixes) for key in changed)


def source_of(key: str) -> str | None:
    """The NAME in a key such as `data.mix.NAME.path`, or None for any other key."""
    parts = key.split(".")
    return parts[2] if len(parts) > 2 and key.startswith("data.mix.") else None


def weights_in(settings: dict[str, Any]) -> dict[str, float]:
    """The weights among some dotted keys, by their sources' names."""
    return {
        source: value
        for key, value in settings.items()
        if (source := source_of(key)) and key.endswith(".weight")
    }


def values(config: Config, kind: Kind) -> dict[str, Any]:
    """The values of one kind, by dotted key."""
    return {key: value for key, value in flatten(asdict(config)).items() if kind_of(key) is kind}


def stored_values(stored: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """The values of one kind in a run's config.yaml, including keys that were added since."""
    complete = flatten(stored) | keys_added_since(stored)
    of_sources = [key for key in complete if source_of(key) and kind_of(key) is kind]
    return {key: complete[key] for key in (*values(defaults_for(stored), kind), *of_sources)}


def keys_added_since(stored: dict[str, Any]) -> dict[str, Any]:
    """The keys that a run's config.yaml lacks, with the values that keep its old behaviour."""
    present = flatten(stored)
    old_behaviour = flatten(asdict(defaults_for(stored))) | _OLD_BEHAVIOUR
    return {key: value for key, value in old_behaviour.items() if key not in present}


def replace(config: Config, changes: dict[str, Any]) -> Config:
    """A copy of `config`, with new values for some dotted keys."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        *groups, name = key.split(".")
        if source := source_of(key):
            setattr(config.data.mix.setdefault(source, SourceConfig()), name, value)
        elif key == "data.phases":
            config.data.phases = [Phase(**phase) for phase in value]
        else:
            setattr(functools.reduce(getattr, groups, config), name, value)
    return config


def changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Describe each key of `after` that had another value. The result is empty if none had."""
    changed = [key for key in after if before.get(key) != after[key]]
    return ", ".join(f"{key} was {before.get(key)} and is now {after[key]}" for key in changed)
