"""Says in one line what is wrong with a config that Hydra, OmegaConf or YAML has refused."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from configs import keys
from configs.schema import Config
from ft import InputError
from gpt import architectures


@contextlib.contextmanager
def explaining(internal_presets: Sequence[str]) -> Iterator[None]:
    """Raise the block's errors as InputError. The `internal_presets` are offered to nobody."""
    try:
        yield
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error, internal_presets)) from error


def _explain(error: Exception, internal_presets: Sequence[str]) -> str:
    """Turn an error from Hydra or OmegaConf into one line that names the key."""
    first_line = str(error).partition("\n")[0]
    if isinstance(error, OverrideParseException):
        typed = error.override.lstrip("+")
        return f"cannot read {typed!r}: write key=value, or \"key='value'\" for symbols"
    if isinstance(error, MissingConfigException) and error.options:
        options = [name for name in error.options if name not in internal_presets]
        return f"there is no {error.missing_cfg_file}; choose from {', '.join(options)}"
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}. To sweep over the values, use `ftgpt train --multirun`"

    behind = error.__cause__ or error.__context__
    cause = behind if isinstance(behind, OmegaConfBaseException) else error
    if isinstance(error, OmegaConfBaseException) and not error.__cause__:
        cause = error
    detail = str(cause).partition("\n")[0]
    key = getattr(cause, "full_key", None)
    preset = re.match(r"In '(.*?)': ", first_line)
    where = f"in {preset[1]}: " if preset else ""
    override = re.search(r"override '?([^'=]+)", first_line)
    if re.match(r"Key '.*' (is )?not in", detail):
        if preset and key == preset[1].partition("/")[0]:  # Hydra has put the file under its group
            return f"{where}the very first line must be `# @package _global_`"
        if preset and detail.startswith(f"Key '{key}'") and "." in str(key):
            return f"{where}write {key} as nested keys, with each name on a line of its own"
        if override and not override[1].startswith("inject"):
            key = override[1]
        return where + _unknown_key(str(key))
    if override and cause is not error:
        key = override[1]
    if key:
        return f"{where}{key}: {detail}"
    return where + detail if preset and cause is not error else first_line


def _unknown_key(key: str) -> str:
    if key.startswith("model.config"):
        return "model.config is for the models of transformers; add model=transformers"
    known: set[str] = set()
    for model_config in architectures().values():
        known.update(keys.flatten(asdict(Config(model=model_config()))))
    close = difflib.get_close_matches(key, known - {key}, n=1)
    return f"unknown key {key}; did you mean {close[0]}?" if close else f"unknown key {key}"
