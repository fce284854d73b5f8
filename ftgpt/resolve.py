"""From a command and a `StoredRun` to the config of one launch. Nothing here reads a run's folder.

`ftgpt train` starts from its own config, and keeps the run's settings that it leaves out. `ftgpt
resume` and `eval` start from the run's config, and change only the keys that they name.
"""

import math
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

from configs import keys
from configs.keys import Kind
from configs.schema import Config, defaults_for
from data import DataConfig
from ft import InputError
from ft.records.history import Settings
from ftgpt import composing, stages
from ftgpt.composing import Composed
from ftgpt.stored_run import NOT_INHERITED, StoredRun

# These say where one launch runs, and where it finds its data. `ftgpt train` does not keep them.
_OF_ONE_COMMAND = (
    "launch.",
    "run.",
    "data.",
    "train.device",
    "checkpoint.memory_dir",
    "spike.skip",
)


@dataclass
class Request:
    """What a command asks of one run.

    Args:
        config: The whole config.
        named: The keys and groups that the command line names.
        notes: What the config has taken from a run's folder, in words for the user.
        last_data: If the config starts from the run's, its data settings before any override.
    """

    config: Config
    named: set[str]
    notes: Sequence[str] = ()
    last_data: DataConfig | None = None

    @property
    def is_resume(self) -> bool:
        return self.last_data is not None

    def names(self, key: str) -> bool:
        return _is_named(key, self.named)


def for_train(point: Composed, begun: StoredRun | None) -> Request:
    """Resolve `ftgpt train`, on a new run or on one that has `begun`."""
    config = composing.typed(point.values)
    named = composing.named_keys(point.overrides)
    notes = []
    if begun:
        kept = _settings_to_keep(config, point, begun, math.inf)
        if begun.history.may_follow_parent() and _changes_a_decision(
            config, kept, begun
        ):  # as in `for_branch`
            kept = _settings_to_keep(config, point, begun, begun.saved_step)
        config = keys.replace(config, kept)
        notes = _notes_on(kept, begun)
        if begun.named is None:
            named |= kept.keys()  # an earlier command must have named them
    stages.check(config, begun, begun.saved_step if begun else 0)
    return Request(config, named, notes)


def for_resume(run: StoredRun, overrides: Sequence[str]) -> Request:
    """Resolve `ftgpt resume`."""
    if run.history.may_follow_parent():
        # The step is a guess, for the checks. The ranks build on the step that they restore.
        return for_branch(run, run.saved_step, overrides)
    return _with_overrides(run, overrides, math.inf)


def for_branch(run: StoredRun, step: int, overrides: Sequence[str]) -> Request:
    """Resolve `ftgpt resume` on a branch that is at `step`, and has the decisions of `run`.

    An override that changes the bits builds on the settings of that step. Without one, the branch
    follows the later decisions too.
    """
    return _with_overrides(run, overrides, step if changes_the_bits(overrides) else math.inf)


def for_reading(run: StoredRun, overrides: Sequence[str]) -> Request:
    """Resolve a command that only reads the run. Its overrides may say where the data is now."""
    request = _with_overrides(run, overrides, math.inf)
    for key in request.named:
        is_place = key.startswith("data.") and keys.kind_of(key) is Kind.OPERATIONAL
        if not is_place and key != "data" and not keys.source_of(key):
            raise InputError(f"{key} cannot be set here; only keys such as data.path can")
    return request


def changes_the_bits(overrides: Sequence[str]) -> bool:
    """Return whether an override names a decision key, or a whole source."""
    return any(
        keys.kind_of(key) is Kind.DECISION or re.fullmatch(r"data\.mix(\.[^.]+)?", key)
        for key in composing.named_keys(overrides)
    )


def _with_overrides(run: StoredRun, overrides: Sequence[str], step: float) -> Request:
    """Apply the overrides to the run's settings, as its decisions up to `step` leave them."""
    named = composing.named_keys(overrides)
    # An override for a dropped source brings back that source's other settings.
    config = run.config(step, sources={keys.source_of(key) for key in named})
    if overrides:
        config = composing.compose_onto(config, overrides)
        stages.check(config, run, int(min(step, run.saved_step)))
    return Request(config, named, last_data=run.config().data)


def _settings_to_keep(config: Config, point: Composed, run: StoredRun, step: float) -> Settings:
    """Return the settings of `step` that `ftgpt train` must keep, where `config` has other values.

    A key keeps the value that it has in the run, unless the command sets it. A YAML file sets a key
    too, so that an edit of an experiment takes effect, but not one that a command has named before.
    """
    current = run.config(step)
    before = keys.flatten(asdict(current))
    asked = keys.flatten(asdict(config))
    defaults = keys.flatten(asdict(defaults_for(asdict(config))))
    named = composing.named_keys(point.overrides)

    def is_set(key: str) -> bool:
        if _is_named(key, named):
            return True
        if run.named is None or _is_named(key, run.named) or key in run.added_since:
            return False
        return asked[key] != defaults.get(key) or key in point.keys_in_files

    kept = {
        key: value
        for key, value in before.items()
        if key in asked and asked[key] != value and _is_kept(key, run) and not is_set(key)
    }
    if config.data.source == current.data.source == "mix":
        kept |= _left_out_sources(config.data, current.data, named)
    elif config.data.source != current.data.source:
        kept.pop("data.phases", None)  # such a launch is refused later, with the true cause
    return kept


def _changes_a_decision(config: Config, kept: Settings, run: StoredRun) -> bool:
    asked = keys.replace(config, kept)
    return keys.values(asked, Kind.DECISION) != keys.values(run.config(), Kind.DECISION)


def _notes_on(kept: Settings, run: StoredRun) -> list[str]:
    """Tell the user of the kept settings that a command could change. Of a source, its weight."""
    shown = [
        f"{key}={composing.as_override(value)}"
        for key, value in kept.items()
        if keys.kind_of(key) is Kind.DECISION
        or (keys.kind_of(key) is Kind.OPERATIONAL and not keys.source_of(key))
    ]
    note = f"{run.path} keeps {shlex.join(shown)}. To change a key, name it on the command line"
    return [note] if shown else []


def _is_kept(key: str, run: StoredRun) -> bool:
    if keys.kind_of(key) is Kind.OPERATIONAL:
        return not key.startswith((*_OF_ONE_COMMAND, *NOT_INHERITED))
    return keys.kind_of(key) is Kind.DECISION or key in run.added_since


def _is_named(key: str, named: Collection[str]) -> bool:
    """A whole group may be named, as in `data.mix={...}`. But `model=NAME` chooses a preset."""
    groups = [name for name in named if name not in ("model", "data")]
    return any(key == name or key.startswith(f"{name}.") for name in groups)


def _left_out_sources(asked: DataConfig, current: DataConfig, named: Collection[str]) -> Settings:
    """Return all keys of the sources that a command neither has nor deletes."""
    left_out = {
        name: asdict(source)
        for name, source in current.mix.items()
        if name not in asked.mix and not _is_named(f"data.mix.{name}", named)
    }
    return keys.flatten({"data": {"mix": left_out}})
