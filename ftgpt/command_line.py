"""From Hydra's overrides to a checked `Config`, and from a refusal to an exit status."""

import argparse
import contextlib
import difflib
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs import keys
from configs.schema import Config, defaults_for
from data import CorpusError, DataConfig, SourceConfig
from data.remote import UnreachableError
from ft import Exit, InputError, RunDir, entry, streams
from ft.errors import Stopped
from ftgpt import init_from, sweep
from ftgpt.run_kind import require_train_run
from ftgpt.validate import check_source_name, validate
from gpt import ModelConfig, ModelError, architectures
from gpt.hub import HubUnreachableError

# The values of these keys are paths or names, which must be taken exactly as they were typed.
_LITERAL_KEYS = {
    *("run.dir", "run.init_from", "checkpoint.dir", "checkpoint.memory_dir"),
    *("launch.node", "launch.endpoint"),
    *("data.path", "data.url", "data.sha256", "data.tokenizer", "data.cache_dir", "data.field"),
    "data.revision",
}
_BASE = "_stored"  # the name under which `parse_onto` gives Hydra a run's config


@dataclass
class _HydraDataSchema(DataConfig):
    """The sources and the phases are open here, because Hydra cannot add to a typed dict."""

    mix: dict[str, Any] = field(default_factory=dict)
    phases: list[Any] = field(default_factory=list)


@dataclass
class _HydraSchema(Config):
    """`model` is an open dict here, because its keys are known only once `model.arch` is."""

    model: dict[str, Any] = field(default_factory=lambda: asdict(ModelConfig()))  # type: ignore[assignment]
    data: _HydraDataSchema = field(default_factory=_HydraDataSchema)


ConfigStore.instance().store(name="schema", node=_HydraSchema)


def run(command: Callable[[Config], int]) -> int:
    """Call `command` with each config that `sys.argv` describes, and return the exit status."""

    def run_all() -> int:
        points = parse_all(sys.argv[1:])
        if len(points) > 1:
            return sweep.run(points, lambda point: status_of(lambda: command(point)))
        return command(points[0]) if points else Exit.FINISHED

    return launch_status(run_all)


@streams.never_fail_or_block()
def launch_status(launch: Callable[[], int]) -> int:
    """`status_of` for a command that may prepare data and train. It shows the preparation."""
    logging.getLogger("data").setLevel(logging.INFO)
    logging.getLogger("data").handlers = [logging.StreamHandler()]
    status = status_of(launch)
    if status == Exit.STOPPED:
        print(entry.STOPPED_MESSAGE, file=sys.stderr)
    return status


def status_of(action: Callable[[], int]) -> int:
    """Run `action`, and turn an expected error into a line on stderr and an exit status."""

    def stop_at_an_outage() -> int:
        try:
            return action()
        except (UnreachableError, HubUnreachableError) as error:
            raise Stopped(str(error)) from error

    return entry.status_of(stop_at_an_outage, bad_input=(CorpusError, ModelError))


def parse(arguments: Sequence[str]) -> Config:
    """The config of a single run."""
    points = parse_all(arguments)
    if len(points) != 1:
        raise InputError("this command takes overrides for one run, and none of Hydra's flags")
    return points[0]


def parse_all(arguments: Sequence[str]) -> list[Config]:
    """A config for each point of a sweep. There is none if Hydra only printed, as for `--cfg`."""
    _refuse_a_shadowed_config(arguments)
    configs = []
    try:
        points, overrides = _compose(arguments)
        if len(points) > 1:
            sweep.separate(points, overrides)
        for values, own_overrides in zip(points, overrides, strict=True):
            named = named_keys(own_overrides)
            init_from.adopt(values, named)
            configs.append(_keep_old_behaviour(_typed(values), named))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from error
    for config in configs:
        validate(config)
    return configs


def parse_onto(base: Config, overrides: Sequence[str]) -> Config:
    """A copy of `base`, in which only the keys that the overrides name are changed."""
    for override in overrides:
        key = override.partition("=")[0].lstrip("+")
        replaces_mixture = key == "data" and base.data.source == "mix" and override != "data=mix"
        is_preset = key in ("experiment", "model") or replaces_mixture
        if is_preset or key == "run.dir" or key.startswith(("-", "hydra")):
            raise InputError(
                f"{override} cannot be used here, because the run's folder gives all settings. "
                "Name the keys to change, as in train.steps=2000"
            )
    values = asdict(base)
    if "data" in named_keys(overrides) and base.data.source != "mix":
        # The preset says where the tokens are now, so forget where they were.
        for key in keys.values(base, keys.Kind.OPERATIONAL):
            if key.startswith("data.") and key != "data.cache_dir":
                del values["data"][key.removeprefix("data.")]
    # An experiment is applied after all other presets, and before the overrides.
    node = _without_interpolations(values)
    ConfigStore.instance().store(_BASE, node, group="experiment", package="_global_")
    try:
        (values,), _ = _compose([f"experiment={_BASE}", *overrides])
        config = _typed(_without_interpolations(values))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from error
    for name in config.data.mix.keys() - base.data.mix.keys():
        if config.data.mix[name] == SourceConfig(weight=config.data.mix[name].weight):
            raise InputError(
                f"the run has no source {name}, only {', '.join(base.data.mix):.200}. "
                f"A new source needs data.mix.{name}.path"
            )
    validate(config)
    return config


def named_keys(overrides: Sequence[str]) -> set[str]:
    """The keys and the groups that these overrides set or delete."""
    return {override.partition("=")[0].lstrip("+~") for override in overrides}


def _refuse_a_shadowed_config(arguments: Sequence[str]) -> None:
    """Hydra prefers our config.yaml to one in `--config-dir`, and would ignore that in silence."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?")
    parser.add_argument("--config-name", "-cn", nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    if not flags.config_dir or flags.config_name not in ("config", "config.yaml", None):
        return
    folder = RunDir(flags.config_dir)
    if folder.environment_file.exists():
        raise InputError(
            f"{folder.path} is a run's folder, and its config.yaml lacks the run's decisions. "
            f"To reproduce that run: ftgpt replay {shlex.quote(flags.config_dir)} --into NEW"
        )
    if folder.config_file.exists():
        raise InputError(
            f"Hydra would ignore {folder.config_file}, because ftgpt has a file of that name. "
            "Rename it, and give the new name as --config-name"
        )


def stored(run: RunDir) -> Config:
    """The config of a run's first launch."""
    require_train_run(run)
    first = run.first_config()
    try:
        config = _typed(_without_interpolations(first))
    except OmegaConfBaseException as error:
        raise InputError(f"{run.config_file}: {_explain(error)}") from error
    return keys.replace(config, keys.keys_added_since(first))


def _compose(arguments: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Let Hydra compose the configs. Returns each one's values, and the overrides that made it."""
    composed: list[DictConfig] = []
    overrides: list[Any] = []

    def collect(config: DictConfig) -> None:
        # `${hydra:...}` can be resolved only in here. But Hydra prints a traceback for anything
        # raised in here, so an error is dropped, and `to_container` below raises it again.
        with contextlib.suppress(OmegaConfBaseException):
            OmegaConf.resolve(config)
        composed.append(config)
        overrides.append(OmegaConf.to_container(HydraConfig.get().overrides.task))

    is_sweep = "-m" in arguments or "--multirun" in arguments
    sys.argv[1:] = [_for_hydra(argument, is_sweep) for argument in arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # without it, Hydra turns every error into exit status 1
    with _refusing_plugins():
        hydra.main("pkg://configs", "config", version_base="1.3")(collect)()
    return [OmegaConf.to_container(config, throw_on_missing=True) for config in composed], overrides


def _refusing_plugins() -> contextlib.AbstractContextManager[object]:
    """Refuse a sweep with a launcher or sweeper plugin, before Hydra starts either.

    Hydra's task only collects the configs. A launcher would do that in another process, and a
    sweeper would get no result from it. Hydra has no hook that may raise an error, so we patch.
    """
    instantiate = Plugins.instantiate_sweeper

    def check(plugins: Plugins, *, config: DictConfig, **others: Any) -> object:
        for kind in "launcher", "sweeper":
            target = config.hydra[kind]["_target_"]
            if not target.startswith("hydra."):  # a plugin's package is `hydra_plugins`
                raise InputError(
                    f"ftgpt cannot train under Hydra's {kind} {target}. Set hydra/{kind}=basic, "
                    "or have your scheduler or search tool start `ftgpt train` for each run"
                )
        return instantiate(plugins, config=config, **others)

    return mock.patch.object(Plugins, "instantiate_sweeper", check)


def _typed(values: Any) -> Config:
    """Check the values against the full schema. Hydra lets `+typo=1` and any model key through."""
    for phase in values["data"].get("phases", []):  # OmegaConf's error would not name the list
        if not isinstance(phase, dict) or phase.keys() != {"step", "weights"}:
            raise InputError(f"each of data.phases must be {{step: N, weights: {{...}}}}: {phase}")
    config = OmegaConf.to_object(OmegaConf.merge(defaults_for(values), values))
    assert isinstance(config, Config)
    return config


def _keep_old_behaviour(config: Config, named: Collection[str]) -> Config:
    """Keep new defaults and presets from changing a run that began before their keys existed."""
    run = RunDir(config.run.dir)
    try:
        first = run.first_config() if run.has_begun() else {}
    except (InputError, OSError):
        return config  # the launch reports what is wrong with the folder
    if "model" not in first:
        return config
    added = keys.keys_added_since(first)
    return keys.replace(config, {key: value for key, value in added.items() if key not in named})


def _without_interpolations(value: object) -> object:
    """Escape `${` in every string, since stored strings are final values."""
    if isinstance(value, dict):
        return {key: _without_interpolations(item) for key, item in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _for_hydra(argument: str, is_sweep: bool) -> str:
    """Rewrite one argument so that Hydra reads it as the user meant it."""
    key, _, value = argument.partition("=")
    if argument == "~data.phases":
        return "data.phases=[]"  # Hydra cannot delete a key of the schema
    if key == "data.mix":
        return f"++{argument}"
    if key.startswith("model."):
        return f"++{argument}"  # the architecture may have this key although its YAML does not
    if source := keys.source_of(key.lstrip("+")):
        check_source_name(source)  # Hydra would only say that it cannot read the override
        key = f"++{key.lstrip('+')}"  # the source may be new, or may come from a preset or the run
        argument = f"{key}={value}"
    is_hydra_syntax = value in ("", "null") or value[0] in "'\"" or "${" in value
    single_corpus_key = re.sub(r"^data\.mix\.[^.]+", "data", key.lstrip("+"))
    if single_corpus_key not in _LITERAL_KEYS or is_hydra_syntax:
        return argument
    # Hydra would reject `~/café(1).txt`, and take the folder `2024_01` for the number 202401.
    names = value.split(",") if is_sweep else [value]
    return f"{key}={','.join(QuotedString(name, Quote.single).with_quotes() for name in names)}"


def _explain(error: Exception) -> str:
    """Turn an error from Hydra or OmegaConf into one line that names the key."""
    first_line = str(error).partition("\n")[0]
    if isinstance(error, OverrideParseException):
        typed = error.override.lstrip("+")
        return f"cannot read {typed!r}: write key=value, or \"key='value'\" for symbols"
    if isinstance(error, MissingConfigException) and error.options:
        return f"there is no {error.missing_cfg_file}; choose from {', '.join(error.options)}"
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}. To sweep over the values, use `ftgpt train --multirun`"

    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    detail = str(cause).partition("\n")[0]
    key = getattr(cause, "full_key", None)
    override = re.search(r"override '?([^'=]+)", first_line)
    if re.match(r"Key '.*' (is )?not in", detail):
        if override and not override[1].startswith("inject"):
            key = override[1]
        return _unknown_key(str(key))
    if override and cause is not error:
        key = override[1]
    return f"{key}: {detail}" if key else first_line


def _unknown_key(key: str) -> str:
    known: set[str] = set()
    for model_config in architectures().values():
        known.update(keys.flatten(asdict(Config(model=model_config()))))
    close = difflib.get_close_matches(key, known - {key}, n=1)
    return f"unknown key {key}; did you mean {close[0]}?" if close else f"unknown key {key}"
