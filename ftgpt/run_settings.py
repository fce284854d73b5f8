"""The settings that a run folder has in force, and warnings for a launch that would lose some.

They come from three files. Fixed keys are in config.yaml. Keys that change the bits are there too,
as amended by decisions.jsonl. Operational keys are those of the last launch, in last_launch.json.
"""

import contextlib
import math
import shlex
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from configs import keys
from configs.keys import Kind
from configs.schema import Config
from data import DataConfig, SourceConfig
from ft import InputError, RunDir
from ft.checkpoint.tiers.storage import Storage
from ft.records.decisions import DecisionLog, Settings

# These belong to one node or to one launch, so a later launch does not inherit them.
_NOT_INHERITED = ("launch.node", "launch.addr", "inject", "train.profile", "checkpoint.start_over")
# These often differ between launches, on purpose. A change of the data is refused elsewhere.
_NOT_WARNED_OF = ("launch.", "run.", "data.", "train.device", "spike.skip", *_NOT_INHERITED)


def decided(run: RunDir, step: float = math.inf) -> Settings:
    """Return the settings that change the bits, as they hold at `step`."""
    first = keys.stored_values(run.first_config(), Kind.DECISION)
    return DecisionLog.read(run).settings(first, step)


def in_force(run: RunDir, first: Config, step: float, sources: Collection[str | None]) -> Config:
    """Return the config that the run has for `step`.

    Args:
        run: The run.
        first: The config of its first launch, with every source that it has ever had.
        step: The step whose decisions count.
        sources: Dropped sources that are to stay in the config.
    """
    operational = _of_last_launch(run)
    config = keys.replace(first, operational | decided(run, step))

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
    elif run.last_disk_save():  # an older run has no such record, but its events tell this one key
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


def warn_of_unnamed_changes(config: Config, run: RunDir, named: Collection[str]) -> Iterator[str]:
    """Yield a warning if a default or a preset is about to replace a setting that the run has."""
    now = keys.flatten(asdict(config))
    before = decided(run)
    with contextlib.suppress(InputError):  # this launch does not need that file, and replaces it
        if run.last_launch():
            operational = _of_last_launch(run).items()
            before |= {k: value for k, value in operational if not k.startswith(_NOT_WARNED_OF)}
    # A source that the command leaves out gets the weight 0.
    after: dict[str, Any] = {key: now.get(key, 0.0) for key in before if key not in named}
    changed = [key for key in after if after[key] != before[key]]
    if not changed:
        return
    folder = shlex.quote(str(run.path))
    step = run.saved_step()
    if "train.steps" in changed and before["train.steps"] <= step:
        repair = f"save its finished state: ftgpt branch {folder} NEW --step {step}"
    else:
        old_values = shlex.join(f"{key}={_as_override(before[key])}" for key in changed)
        repair = f"put the old values back: ftgpt resume {folder} {old_values}"
    yield (
        f"THIS COMMAND CHANGES SETTINGS THAT IT DOES NOT NAME: {keys.changes(before, after)}. The "
        "new values come from defaults or presets, and the run keeps them from now on. "
        f"If you did not mean that, stop the run now, and {repair}"
    )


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

    old_weights = keys.weights_in(decided(run))
    for phase in config.data.phases:
        for name in phase.weights:
            has_changed = name in old_weights and config.data.mix[name].weight != old_weights[name]
            if has_changed and phase.step <= next_step:
                yield (
                    f"the new data.mix.{name}.weight has no effect, because the phase of step "
                    f"{phase.step} sets that weight. Repeat data.phases, with one more phase"
                )
