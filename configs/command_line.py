"""From Hydra's command line to a checked `Config`, and from any refusal to a line and a status."""

import contextlib
import difflib
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.keys import flatten
from configs.schema import Config
from configs.validate import validate
from data import CorpusError
from ft import Exit, Fatal, InputError, RunDir, stop

_NAMES = {
    *("run.dir", "run.init_from", "checkpoint.dir", "checkpoint.memory_dir", "launch.node"),
    "launch.endpoint",
    *("data.path", "data.url", "data.sha256", "data.tokenizer", "data.cache_dir", "data.field"),
}

ConfigStore.instance().store(name="schema", node=Config)


def run(command: Callable[[Config], int]) -> int:
    """Call `command` with the config that `sys.argv` describes, and return the exit status."""
    logging.getLogger("data").setLevel(logging.INFO)
    logging.getLogger("data").handlers = [logging.StreamHandler()]
    status = status_of(
        lambda: command(config) if (config := parse(sys.argv[1:])) else Exit.FINISHED
    )
    if status == Exit.STOPPED:
        print("stopped; the same command carries on", file=sys.stderr)
    return status


def status_of(action: Callable[[], int]) -> int:
    try:
        with stop.interrupting():
            return action()
    except (Fatal, CorpusError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, Fatal):
            return error.status
        return Exit.BAD_INPUT if isinstance(error, CorpusError) else Exit.GAVE_UP
    except KeyboardInterrupt:
        return Exit.STOPPED


def parse(arguments: Sequence[str]) -> Config | None:
    """None if Hydra has answered the command itself, as it does for `--cfg job`."""
    composed: list[DictConfig] = []

    def collect(config: DictConfig) -> None:
        # Hydra's resolver works only in here. All else waits, as Hydra prints what is raised here.
        with contextlib.suppress(OmegaConfBaseException):  # to_object raises it again
            OmegaConf.resolve(config)
        composed.append(config)

    sys.argv[1:] = map(_quote_name, arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra turns every error into exit status 1
    try:
        hydra.main("pkg://configs", "config", version_base="1.3")(collect)()
        if not composed:
            return None
        if len(composed) > 1:
            raise InputError("--multirun is not supported: its points would resume one another")
        # Merged with the schema once more, because `+typo=1` gets past it the first time.
        config = OmegaConf.to_object(OmegaConf.merge(Config, OmegaConf.to_container(composed[0])))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from error
    assert isinstance(config, Config)
    validate(config)
    return config


def stored(run: RunDir) -> Config:
    """The config of a run's first launch. Its strings are values already, not interpolations."""

    def literal(value: object) -> object:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        return value.replace("${", r"\${") if isinstance(value, str) else value

    try:
        config = OmegaConf.to_object(OmegaConf.merge(Config, literal(run.first_config())))
    except OmegaConfBaseException as error:
        raise InputError(f"{run.config_file}: {_explain(error)}") from error
    assert isinstance(config, Config)
    return config


def _quote_name(argument: str) -> str:
    """Hydra would reject `~/café(1).txt`, and take the folder `2024_01` for the number 202401."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") not in _NAMES or value in ("", "null") or value[0] in "'\"" or "${" in value:
        return argument
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def _explain(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}: write key=value, or \"key='value'\" for symbols"
    if isinstance(error, MissingConfigException) and error.options:
        return f"there is no {error.missing_cfg_file}; choose from {', '.join(error.options)}"
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    detail, key = str(cause).partition("\n")[0], getattr(cause, "full_key", None)
    override = re.search(r"override '?([^'=]+)", first_line)
    if re.match(r"Key '.*' (is )?not in", detail):
        if override and not override[1].startswith("inject"):
            key = override[1]
        close = difflib.get_close_matches(str(key), flatten(asdict(Config())), n=1)
        return f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else "")
    key = override[1] if override and cause is not error else key
    return f"{key}: {detail}" if key else first_line
