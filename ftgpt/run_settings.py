"""The settings that a run folder has in force, and which of them a new command leaves in force.

They come from three files. Fixed keys are in config.yaml. Keys that change the bits are there too,
as amended by decisions.jsonl. Operational keys are those of the last launch, in last_launch.json.
"""

import dataclasses
import math
import shlex
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from configs import keys
from configs.keys import Kind
from configs.schema import Config, defaults_for
from data import DataConfig, SourceConfig
from ft import InputError, RunDir
from ft.checkpoint.tiers.storage import Storage
from ft.records.decisions import read_history
from ft.records.history import Settings
from ftgpt import composing, source_records
from ftgpt.composing import Composed
from ftgpt.run_kind import require_train_run

# These belong to one node or to one launch, so a later launch does not inherit them.
_NOT_INHERITED = ("launch.node", "launch.addr", "inject", "train.profile", "checkpoint.start_over")
# These say where one launch runs, and where it finds its data. `ftgpt train` does not keep them.
_OF_ONE_COMMAND = (
    "launch.",
    "run.",
    "data.",
    "train.device",
    "checkpoint.memory_dir",
    "spike.skip",
)


def begun_run(folder: str) -> RunDir | None:
    """Return the run of `ftgpt train` in `folder`, if it has made a step."""
    run = RunDir(folder)
    try:
        return run if run.has_begun() and "model" in run.first_config() else None
    except (InputError, OSError):
        return None  # the launch reports what is wrong with the folder


def first(run: RunDir) -> Config:
    """Return the config of a run's first launch."""
    require_train_run(run)
    values = run.first_config()
    try:
        config = composing.typed(values)
    except InputError as error:
        raise InputError(f"{run.config_file}: {error}") from error
    return keys.replace(config, keys.keys_added_since(values))


def decided(run: RunDir, step: float = math.inf) -> Settings:
    """Return the settings that change the bits, as they hold at `step`."""
    at_first = keys.stored_values(run.first_config(), Kind.DECISION)
    return read_history(run).settings(at_first, step)


def in_force(run: RunDir, step: float = math.inf, sources: Collection[str | None] = ()) -> Config:
    """Return the config that the run has for `step`.

    Args:
        run: The run.
        step: The step whose decisions count.
        sources: Dropped sources that are to stay in the config.
    """
    config = first(run)
    if source_records.has_mixture(run):
        for name, record in source_records.read(run).items():
            config.data.mix[name] = dataclasses.replace(record.settings, weight=None)
    operational = _of_last_launch(run)
    config = keys.replace(config, operational | decided(run, step))

    # A source that the last launch left out is listed only while it has a weight.
    listed = {*sources, *map(keys.source_of, operational)}
    listed.update(name for phase in config.data.phases for name in phase.weights)
    config.data.mix = {
        name: source for name, source in config.data.mix.items() if name in listed or source.weight
    }
    for source in config.data.mix.values():
        source.weight = source.weight or 0.0  # it has none if it was added after `step`

    defaults = keys.flatten(asdict(Config()))
    config = keys.replace(config, {key: defaults[key] for key in _NOT_INHERITED})
    config.run.dir = str(run.path)
    if launch := run.last_launch():
        _resolve_paths(config, Path(launch["working_directory"]))
    elif (
        run.progress().stored_step
    ):  # an older run has no such record, but its events tell this one key
        is_inside = Storage.last_used_by(run).root == str((run.path / "checkpoints").absolute())
        config.checkpoint.dir = None if is_inside else Storage.last_used_by(run).root
    return config


def _of_last_launch(run: RunDir) -> Settings:
    """Return the operational keys of the last launch, and all that it said of its sources."""
    launch = run.last_launch()
    values = keys.flatten(launch["config"] if launch else run.first_config())
    return {
        key: value
        for key, value in values.items()
        if keys.kind_of(key) is Kind.OPERATIONAL
        or (keys.source_of(key) and keys.kind_of(key) is Kind.FIXED)
    }


def _resolve_paths(config: Config, base: Path) -> None:
    """Make relative paths mean what they meant in the last launch's working directory."""
    if not base.is_dir() or base == Path.cwd():
        return

    def resolved(path: str) -> str:
        return path if "://" in path else str(base / Path(path).expanduser())

    def resolved_if_a_file(name: str) -> str:
        """For a value that may be a name on the Hub."""
        is_local = "*" in name or Path(resolved(name)).exists()
        return resolved(name) if is_local else name

    corpora: list[DataConfig | SourceConfig] = [config.data, *config.data.mix.values()]
    for corpus in corpora:
        if corpus.path:
            is_hub = corpus.source == "hub"
            corpus.path = resolved_if_a_file(corpus.path) if is_hub else resolved(corpus.path)
    if config.data.tokenizer and config.data.tokenizer not in ("byte", "char"):
        config.data.tokenizer = resolved_if_a_file(config.data.tokenizer)
    config.data.cache_dir = resolved(config.data.cache_dir)
    config.checkpoint.memory_dir = resolved(config.checkpoint.memory_dir)
    if config.checkpoint.dir:
        config.checkpoint.dir = resolved(config.checkpoint.dir)


def settings_to_keep(config: Config, point: Composed, run: RunDir) -> Settings:
    """Return the settings of a run that `ftgpt train` must keep, where `config` has other values.

    A key keeps the value that it has in the run, unless the command sets it. A YAML file sets a key
    too, so that an edit of an experiment takes effect, but not one that a command has named before.
    """
    current = in_force(run)
    before = keys.flatten(asdict(current))
    asked = keys.flatten(asdict(config))
    defaults = keys.flatten(asdict(defaults_for(asdict(config))))
    added_since = keys.keys_added_since(run.first_config())
    named = composing.named_keys(point.overrides)
    named_before = named_so_far(run)

    def is_set(key: str) -> bool:
        if is_named(key, named):
            return True
        if named_before is None or is_named(key, named_before) or key in added_since:
            return False
        return asked[key] != defaults.get(key) or key in point.keys_in_files

    kept = {
        key: value
        for key, value in before.items()
        if key in asked and asked[key] != value and _is_kept(key, added_since) and not is_set(key)
    }
    if config.data.source == current.data.source == "mix":
        kept |= _left_out_sources(config.data, current.data, named)
    elif config.data.source != current.data.source:
        kept.pop("data.phases", None)  # such a launch is refused later, with the true cause
    return kept


def notes_on(kept: Settings, run: RunDir) -> list[str]:
    """Tell the user of the kept settings that a command could change. Of a source, its weight."""
    shown = [
        f"{key}={_as_override(value)}"
        for key, value in kept.items()
        if keys.kind_of(key) is Kind.DECISION
        or (keys.kind_of(key) is Kind.OPERATIONAL and not keys.source_of(key))
    ]
    note = f"{run.path} keeps {shlex.join(shown)}. To change a key, name it on the command line"
    return [note] if shown else []


def _is_kept(key: str, added_since: Collection[str]) -> bool:
    if keys.kind_of(key) is Kind.OPERATIONAL:
        return not key.startswith((*_OF_ONE_COMMAND, *_NOT_INHERITED))
    return keys.kind_of(key) is Kind.DECISION or key in added_since


def is_named(key: str, named: Collection[str]) -> bool:
    """A whole group may be named, as in `data.mix={...}`. But `model=NAME` chooses a preset."""
    groups = [name for name in named if name not in ("model", "data")]
    return any(key == name or key.startswith(f"{name}.") for name in groups)


def _left_out_sources(asked: DataConfig, current: DataConfig, named: Collection[str]) -> Settings:
    """Return all keys of the sources that a command neither has nor deletes."""
    left_out = {
        name: asdict(source)
        for name, source in current.mix.items()
        if name not in asked.mix and not is_named(f"data.mix.{name}", named)
    }
    return keys.flatten({"data": {"mix": left_out}})


def named_so_far(run: RunDir) -> set[str] | None:
    """Return the keys that the run's commands have named. Earlier releases did not record them."""
    launch = run.last_launch()
    return set(launch["named"]) if launch and "named" in launch else None


def _as_override(value: Any) -> str:
    in_a_list = yaml.safe_dump([value], default_flow_style=True, width=math.inf)
    return in_a_list.strip()[1:-1]


def warn_of_weights(config: Config, run: RunDir) -> Iterator[str]:
    """Yield a warning wherever a mixture's weights will not be those that the user may expect."""
    for phase in config.data.phases:
        if phase.step > config.train.steps:
            yield f"data.phases has step {phase.step}, but train.steps={config.train.steps}"
    if not config.data.mix or not run.has_begun():
        return
    next_step = run.saved_step() + 1
    before = decided(run, next_step)
    begun = [phase for phase in config.data.phases if phase.step < next_step]
    had_begun = [phase for phase in before["data.phases"] if phase["step"] < next_step]
    is_new_list = decided(run)["data.phases"] != [asdict(phase) for phase in config.data.phases]
    if is_new_list and had_begun != [asdict(phase) for phase in begun]:
        weights = config.data.weights_at(next_step)
        yield (
            f"the new data.phases replaces the whole list, and differs in the phases before step "
            f"{next_step}. So from that step on the weights are {_as_override(weights)}. To add a "
            f"phase, repeat the earlier ones: {_as_override(had_begun)}"
        )


def check_new_weights(config: Config, run: RunDir) -> None:
    """Refuse a new weight that would have no effect, because a begun phase overrules it."""
    next_step = run.saved_step() + 1
    old_weights = keys.weights_in(decided(run))
    for phase in config.data.phases:
        for name in phase.weights:
            has_changed = name in old_weights and config.data.mix[name].weight != old_weights[name]
            if has_changed and phase.step < next_step:
                raise InputError(
                    f"a new data.mix.{name}.weight would have no effect, because the phase of step "
                    f"{phase.step} sets that weight. Repeat data.phases, with one more phase"
                )
