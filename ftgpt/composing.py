"""From Hydra's overrides and presets to a typed `Config`. Nothing here looks at a run."""

import argparse
import contextlib
import functools
import io
import math
import os
import re
import shlex
import sys
import tempfile
import typing
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import IO, Any
from unittest import mock

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

import configs
from configs import keys
from configs.schema import Config, RunConfig, defaults_for
from data import DataConfig, SourceConfig
from ft import InputError, RunDir
from ft.base import credentials
from ftgpt import hydra_errors
from ftgpt.validate import check_source_count, check_source_name
from gpt import ModelConfig

_BASE = "_stored"  # the name under which `compose_onto` gives Hydra a run's config
_EMPTY = "_empty"  # a preset that sets nothing
_INTERNAL_PRESETS = (_BASE, _EMPTY)
_LISTS = ("data.phases", "inject", "spike.skip", "stages", "train.profile")
_SWEEP_FUNCTION = re.compile(r"(choice|range|sort|shuffle|tag)\(.*\)")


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


@dataclass
class Composed:
    """What Hydra has made of a command, or of one point of a sweep.

    Args:
        values: The config as nested dicts. Its types are not checked yet.
        overrides: The overrides that made it.
        presets: The preset that each group has, such as `tiny` for `model`.
        hydra_dirs: `hydra.run.dir` and `hydra.sweep.dir`, where they are not config.yaml's.
    """

    values: dict[str, Any]
    overrides: list[str]
    presets: dict[str, str]
    hydra_dirs: dict[str, str]
    flags: list[str] = field(default_factory=list)  # those that tell Hydra where the files are

    def chosen(self, group: str) -> dict[str, Any]:
        """Return the values in a group that the command line or a file of the user's sets."""
        set_keys = named_keys(self.overrides) | self.keys_in_files

        def chosen_in(values: dict[str, Any], prefix: str) -> dict[str, Any]:
            found = {}
            for key, value in values.items():
                if f"{prefix}.{key}" in set_keys:
                    found[key] = value
                elif isinstance(value, dict) and (inner := chosen_in(value, f"{prefix}.{key}")):
                    found[key] = inner
            return found

        return chosen_in(self.values[group], group)

    @functools.cached_property
    def keys_in_files(self) -> set[str]:
        """The keys that the YAML files set, apart from the `model` and `data` presets in `configs`.

        Their values cannot show that, because a file may set a key to its default. So Hydra
        composes the files again, with no schema under them.
        """
        store = ConfigStore.instance()
        choices = [each for each in self.overrides if named_keys([each]) <= self.presets.keys()]
        for group in "model", "data":
            if (Path(configs.__file__).parent / group / f"{self.presets.get(group)}.yaml").exists():
                store.store(_EMPTY, {}, group=group)
                choices.append(f"{group}={_EMPTY}")
        choices += ["hydra.run.dir=.", "hydra.output_subdir=null"]
        store.store("schema", {})
        try:
            (point,) = _run_hydra([*self.flags, *choices], resolves=False)
        finally:
            store.store("schema", _HydraSchema)
        return set(keys.flatten(point.values))


def named_keys(overrides: Sequence[str]) -> set[str]:
    """The keys and the groups that these overrides set or delete.

    `optim={lr: 0.1}` names `optim.lr`, and `data.phases.0.step=6` names the list `data.phases`.
    """
    return {key for override in overrides for key in _keys_of(override)}


def _keys_of(override: str) -> list[str]:
    name, _, value = override.partition("=")
    name = name.lstrip("+~")
    if lists := [key for key in _LISTS if name.startswith(f"{key}.")]:
        return lists
    if value.startswith("{") and name != "data.mix":  # that names the whole list of sources
        with contextlib.suppress(HydraException):  # then it is text, or `compose` refuses it
            parsed = OverridesParser.create().parse_override(override).value()
            return list(keys.flatten({name: parsed}))
    return [name]


def as_override(value: Any) -> str:
    """Write a value as it is typed after `key=`."""
    in_a_list = yaml.safe_dump([value], default_flow_style=True, width=math.inf)
    return in_a_list.strip()[1:-1]


def compose(arguments: Sequence[str]) -> list[Composed]:
    """Compose each point of a sweep. There is none if Hydra only printed, as for `--cfg`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag, short in ("--config-dir", "-cd"), ("--config-name", "-cn"), ("--config-path", "-cp"):
        parser.add_argument(flag, short, nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    _refuse_a_shadowed_config(flags)
    points = _run_hydra(arguments)
    for point in points:
        point.flags = [f"--{k.replace('_', '-')}={v}" for k, v in vars(flags).items() if v]
        _refuse_hydras_folder(point)
    return points


def compose_onto(base: Config, overrides: Sequence[str]) -> Config:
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
    (point,) = _run_hydra([f"experiment={_BASE}", *overrides])
    config = typed(point.values)
    for name in config.data.mix.keys() - base.data.mix.keys():
        if config.data.mix[name] == SourceConfig(weight=config.data.mix[name].weight):
            raise InputError(
                f"the run has no source {name}, only {', '.join(base.data.mix):.200}. "
                f"A new source needs data.mix.{name}.path"
            )
    return config


def typed(values: dict[str, Any]) -> Config:
    """Check the values against the full schema. Hydra lets `+typo=1` and any model key through."""
    check_source_count(values["data"].get("mix", {}))
    for phase in values["data"].get("phases", []):  # OmegaConf's error would not name the list
        if not isinstance(phase, dict) or phase.keys() != {"step", "weights"}:
            raise InputError(f"each of data.phases must be {{step: N, weights: {{...}}}}: {phase}")
    with hydra_errors.explaining(_INTERNAL_PRESETS):
        merged = OmegaConf.merge(defaults_for(values), _without_interpolations(values))
        config = OmegaConf.to_object(merged)
    assert isinstance(config, Config)
    return config


def _without_interpolations(value: Any) -> Any:
    """Escape `${` in every string, since a composed or stored string is a final value."""
    if isinstance(value, dict):
        return {key: _without_interpolations(item) for key, item in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value


# Running Hydra


def _run_hydra(arguments: Sequence[str], resolves: bool = True) -> list[Composed]:
    collected: list[tuple[DictConfig, Composed]] = []

    def collect(config: DictConfig) -> None:
        # `${hydra:...}` can be resolved only in here. But Hydra prints a traceback for anything
        # raised in here, so an error is dropped, and `to_container` below raises it again.
        with contextlib.suppress(OmegaConfBaseException):
            if resolves:
                OmegaConf.resolve(config)
        own = HydraConfig.get()
        dirs = {"hydra.run.dir": own.run.dir, "hydra.sweep.dir": own.sweep.dir}
        changed_dirs = {key: folder for key, folder in dirs.items() if folder != "."}
        overrides: Any = OmegaConf.to_container(own.overrides.task)  # with no `${` resolved
        point = Composed({}, overrides, dict(own.runtime.choices), changed_dirs)
        collected.append((config, point))

    names = {keys.source_of(argument.partition("=")[0].lstrip("+")) for argument in arguments}
    check_source_count(names - {None})
    is_sweep = "-m" in arguments or "--multirun" in arguments
    argv = [sys.argv[0], *(_for_hydra(argument, is_sweep) for argument in arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # without it, Hydra turns every error into exit status 1
    with hydra_errors.explaining(_INTERNAL_PRESETS), _counting_sources_in_files():
        with mock.patch.object(sys, "argv", argv), _own_sweeps(), _printing_no_credentials():
            hydra.main("pkg://configs", "config", version_base="1.3")(collect)()
        for config, point in collected:
            values = OmegaConf.to_container(config, throw_on_missing=resolves)
            point.values = typing.cast(dict[str, Any], values)
    return [point for _, point in collected]


@contextlib.contextmanager
def _own_sweeps() -> Iterator[None]:
    """Refuse launcher and sweeper plugins, and drop the multirun.yaml that Hydra writes.

    Hydra's task only collects the configs. A launcher would do that in another process, and a
    sweeper would get no result from it. multirun.yaml would keep the credentials in a URL. Hydra
    has no hook that may raise an error, so we patch.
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
        with read_write(config.hydra.sweep):
            config.hydra.sweep.dir = cleanup.enter_context(tempfile.TemporaryDirectory())
        return instantiate(plugins, config=config, **others)

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(mock.patch.object(Plugins, "instantiate_sweeper", check))
        yield


@contextlib.contextmanager
def _counting_sources_in_files() -> Iterator[None]:
    """Read each YAML file with the quick parser first, and refuse one with too many sources."""
    load = OmegaConf.load

    def count_and_load(file: IO[str]) -> object:
        match yaml.load(file, yaml.CSafeLoader):
            case {"mix": dict(sources)} | {"data": {"mix": dict(sources)}}:
                check_source_count(sources)
        file.seek(0)
        return load(file)

    with mock.patch.object(OmegaConf, "load", count_and_load):
        yield


@contextlib.contextmanager
def _printing_no_credentials() -> Iterator[None]:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            yield
    finally:  # Hydra exits after `--help`
        print(credentials.hide(printed.getvalue()), end="")


def _for_hydra(argument: str, is_sweep: bool) -> str:
    """Rewrite one argument so that Hydra reads it as the user meant it."""
    key, _, value = argument.partition("=")
    if argument in ("~data.phases", "~stages"):
        return f"{argument[1:]}=[]"  # Hydra cannot delete a key of the schema
    if key == "data.mix":
        return f"++{argument}"
    if key.lstrip("+").startswith("model."):
        return f"++{argument.lstrip('+')}"  # its YAML may or may not have this key
    if source := keys.source_of(key.lstrip("+")):
        check_source_name(source)  # Hydra would only say that it cannot read the override
        key = f"++{key.lstrip('+')}"  # the source may be new, or may come from a preset or the run
        argument = f"{key}={value}"
    is_hydra_syntax = value in ("", "null") or value[0] in "'\"" or "${" in value
    if is_hydra_syntax or (is_sweep and _SWEEP_FUNCTION.fullmatch(value)):
        return argument
    if not _holds_text(re.sub(r"^data\.mix\.[^.]+", "data", key.lstrip("+"))):
        return argument
    # Hydra would reject `~/café(1).txt`, and take the folder `2024_01` for the number 202401.
    names = value.split(",") if is_sweep else [value]
    return f"{key}={','.join(QuotedString(name, Quote.single).with_quotes() for name in names)}"


def _holds_text(key: str) -> bool:
    """Return whether the schema gives this key the type `str`."""
    annotation: Any = Config
    for name in key.split("."):
        fields = typing.get_type_hints(annotation) if is_dataclass(annotation) else {}
        annotation = fields.get(name)
    return annotation in (str, str | None)


# Refusals


def _refuse_a_shadowed_config(flags: argparse.Namespace) -> None:
    """Hydra prefers our config.yaml to one in `--config-dir`, and would ignore that in silence."""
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


def _refuse_hydras_folder(point: Composed) -> None:
    """Hydra's folder holds nothing of a run, so experiments that differ only in it would be one."""
    run_dir = point.values["run"]["dir"]
    is_default = run_dir in (RunConfig.dir, f"runs/{point.presets.get('experiment')}")
    if is_default and "run.dir" not in named_keys(point.overrides):
        for key, folder in point.hydra_dirs.items():
            if folder != run_dir:
                raise InputError(
                    f"{key} does not say where a run is kept, so this would train in {run_dir}. "
                    f"Set run.dir={folder} in its place"
                )
