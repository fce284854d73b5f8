"""The values that `ft`'s config keys may have. `ft.run` and `ftgpt train` both check them."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ft.base.faults import KINDS, PHASES, WITHOUT_PHASE, Fault
from ft.launcher.config import LaunchConfig


class Rule(NamedTuple):
    wanted: str  # completes the sentence "KEY must be ..."
    holds: Callable[[Any], bool]


def one_of(*choices: Any) -> Rule:
    names = [str(choice).lower() for choice in choices]
    return Rule(f"{', '.join(names[:-1])} or {names[-1]}", lambda value: value in choices)


def is_endpoint(value: str) -> bool:
    match = re.fullmatch(r"[\w.-]+:([0-9]{1,5})", value)
    return match is not None and 0 < int(match[1]) < 2**16


def _is_node_range(value: str) -> bool:
    match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", value)
    return match is not None and 1 <= int(match[1]) <= int(match[2] or match[1])


def _are_integers(values: Any, count: int) -> bool:
    if not isinstance(values, list) or len(values) != count:
        return False
    return all(isinstance(value, int) for value in values)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FOLDER = Rule("a folder", lambda value: bool(value) and "://" not in value)
STORAGE = Rule(
    "a folder or s3://BUCKET/PATH, with any keys in AWS's usual variables or files",
    lambda value: FOLDER.holds(value) or bool(re.match(r"s3://[\w.-]+(/|$)", value)),
)
_SECONDS = Rule("above 0 and at most 1e6 seconds", lambda value: 0 < value <= 1e6)
_STEPS_OR_AUTO = Rule(
    "a number of steps, or auto",
    lambda value: value == "auto" or (isinstance(value, int) and value >= 0),
)

RULES = {
    "run.dir": FOLDER,
    "train.threads": Rule("from 1 to 1024", lambda value: 1 <= value <= 1024),
    "train.device": one_of("auto", "cpu", "cuda"),
    "train.profile": Rule(
        "[FIRST, LAST] with 1 <= FIRST <= LAST",
        lambda value: _are_integers(value, 2) and 1 <= value[0] <= value[1],
    ),
    "parallel.zero": one_of(2, 3),
    "parallel.reduce": one_of("ordered", "native"),
    "parallel.sum_group": POSITIVE,
    "parallel.replicas": Rule(
        "above 0, or per_node",
        lambda value: value == "per_node" or (isinstance(value, int) and value > 0),
    ),
    "parallel.min_unit_mb": NOT_NEGATIVE,
    "parallel.precision": one_of("auto", "bf16", "fp32"),
    "parallel.compile": one_of("auto", True, False),
    "parallel.activation_checkpointing": one_of("auto", True, False),
    "parallel.loss": one_of("auto", "plain", "fused"),
    "parallel.transport": one_of("auto", "gloo"),
    "launch.nproc": Rule("from 1 to 256", lambda value: 1 <= value <= 256),
    "launch.nnodes": Rule("N, or MIN:MAX", _is_node_range),
    "launch.max_restarts": NOT_NEGATIVE,
    "launch.timeout": _SECONDS,
    "launch.grace": _SECONDS,
    "launch.endpoint": Rule("HOST:PORT", is_endpoint),
    "launch.last_call": _SECONDS,
    "launch.max_node_failures": POSITIVE,
    "launch.time_limit": Rule("a number of seconds", POSITIVE.holds),
    "launch.on_event_timeout": _SECONDS,
    "launch.health_check_timeout": _SECONDS,
    "launch.standby": one_of("auto", True, False),
    "watchdog.timeout": Rule(
        f"auto, or {_SECONDS.wanted}",
        lambda value: value == "auto" or (not isinstance(value, str) and _SECONDS.holds(value)),
    ),
    "watchdog.first_timeout": _SECONDS,
    "watchdog.straggler_ratio": Rule("above 1", lambda value: value > 1),
    "spike.rewind": POSITIVE,
    "spike.skip_ahead": NOT_NEGATIVE,
    "spike.max_attempts": Rule("from 0 to 30", lambda value: 0 <= value <= 30),
    "spike.sigmas": NOT_NEGATIVE,
    "spike.rise": POSITIVE,
    "spike.patience": POSITIVE,
    "spike.skip": Rule(
        "a list of [start, end] with 0 <= start < end",
        lambda value: all(_are_integers(pair, 2) and 0 <= pair[0] < pair[1] for pair in value),
    ),
    "audit.every": NOT_NEGATIVE,
    "checkpoint.every": _STEPS_OR_AUTO,
    "checkpoint.memory_every": _STEPS_OR_AUTO,
    "checkpoint.keep": POSITIVE,
    "checkpoint.milestone_every": NOT_NEGATIVE,
    "checkpoint.rewind": NOT_NEGATIVE,
    "checkpoint.dir": STORAGE,
    "checkpoint.memory_dir": FOLDER,
    "checkpoint.mtbf": POSITIVE,
    "wandb.mode": one_of("offline", "online", "disabled"),
    "wandb.timeout": _SECONDS,
}

_FAULT_RULES = {
    "kind": one_of(*KINDS),
    "phase": one_of(*PHASES),
    "step": POSITIVE,
    "rank": NOT_NEGATIVE,
    "seconds": _SECONDS,
    "steps": POSITIVE,
}


def broken_rules(rules: Mapping[str, Rule], values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each value that breaks its key's rule. None breaks no rule."""
    for key, rule in rules.items():
        if values[key] is not None and not rule.holds(values[key]):
            yield f"{key} must be {rule.wanted}, not {values[key]!r}"


def conflicts(launch: LaunchConfig, faults: Sequence[Fault]) -> Iterator[str]:
    """Yield a message for each problem that `RULES` cannot show, as it spans several keys."""
    if launch.endpoint and launch.node_range()[1] == 1:
        yield "launch.endpoint is where several nodes meet, so it needs launch.nnodes"
    for fault in faults:
        for problem in broken_rules(_FAULT_RULES, vars(fault)):
            yield f"inject: {problem}"
        if fault.kind in WITHOUT_PHASE and fault.phase != "forward":
            yield f"inject: a {fault.kind} has no phase"
        if fault.phase == "commit" and fault.rank != 0:
            yield "inject: only rank 0 reaches the commit phase"


def wrong_types(name: str, config: Any, expected: type) -> Iterator[str]:
    """Yield a message for each field of a dataclass that has the wrong type, as Hydra would."""
    if not isinstance(config, expected):
        yield f"{name} must be an ft.{expected.__name__}, not {config!r}"
        return
    annotations = typing.get_type_hints(expected)
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        annotation = annotations[field.name]
        value = getattr(config, field.name)
        if not _has_type(value, annotation):
            type_name = getattr(annotation, "__name__", annotation)
            yield f"{name}.{field.name} must be of type {type_name}, not {value!r}"


def _has_type(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, types.UnionType):
        return any(_has_type(value, choice) for choice in typing.get_args(annotation))
    if annotation is float:
        return type(value) in (int, float)
    return type(value) is (typing.get_origin(annotation) or annotation)
