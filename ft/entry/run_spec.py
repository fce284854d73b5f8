"""Everything that defines a run: the training function, and its settings."""

import functools
import inspect
import json
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft.base.errors import Exit, InputError
from ft.base.faults import Fault
from ft.entry import config_checks
from ft.records.history import Settings, flatten
from ft.records.run_dir import RunDir
from ft.session import provenance
from ft.session.options import GROUPS, Options
from ft.session.provenance import Code
from ft.session.rank import Rank
from ft.session.session import Session
from ft.session.standby import Standby, load_compiler

_MAY_DIFFER_BY_NODE = ("launch.", "wandb.", "run.dir", "checkpoint.memory_dir", "train.device")


@dataclass(kw_only=True)
class RunSpec(Options):
    """A run's options, its training function, and what a launch checks and records.

    The methods describe a loop of one's own. An application with more to check and to record
    overrides them, as `ftgpt.startup.GptRunSpec` does.
    """

    train: Callable[..., Exit]
    warm_up: Callable[[Standby], object] = load_compiler

    def common_settings(self) -> Settings:
        """The settings that must be the same on every node."""
        config = flatten(self.config())
        common = {k: value for k, value in config.items() if not k.startswith(_MAY_DIFFER_BY_NODE)}
        # A fault is the business of one node, except a bad batch, which is part of the data.
        common["inject"] = [fault for fault in config["inject"] if fault["kind"] == "bad_batch"]
        common |= {key: config[key] for key in ("launch.nnodes", "launch.endpoint")}
        return common | provenance.must_be_common(self.code(), self.libraries)

    def code(self) -> Code | None:
        """The source to watch for changes: the file in which the training function is defined."""
        function = self.train
        while isinstance(function, functools.partial):
            function = function.func
        file = getattr(inspect.getmodule(function), "__file__", None)
        return _code_in(file) if file else None

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that cannot be used. Stop reading at the first."""
        for name, function in ("training", self.train), ("warm-up", self.warm_up):
            try:
                pickle.dumps(function)  # this is how the workers get it
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                yield f"the {name} function must be defined at the top level of a module: {error}"
        for name, value in ("seed", self.seed), ("threads", self.threads):
            if type(value) is not int:
                yield f"{name} must be of type int, not {value!r}"
        for name, expected in GROUPS.items():
            yield from config_checks.wrong_types(name, getattr(self, name), expected)
        for fault in self.inject:
            yield from config_checks.wrong_types("inject", fault, Fault)
            if fault.kind == "bad_batch":
                yield "inject: a bad_batch needs the data stream of `ftgpt train`"
        for name, value in self.settings.items():
            if not isinstance(name, str) or "." in name:
                yield f"the name of a setting must be a string with no dot, not {name!r}"
            if not _survives_json(value):
                yield f"the setting {name} must be a number, a string or a list, not {value!r}"
        yield from config_checks.broken_rules(config_checks.RULES, flatten(self.config()))
        yield from config_checks.conflicts(self.launch, self.inject)

    # In the launcher, in the order in which `ft.entry.start` calls them

    def check_fixed_settings(self, run: RunDir) -> None:
        """Refuse to resume a run that has begun, if a setting has changed that must not."""
        first = run.first_config()
        if "settings" not in first:
            raise InputError(f"{run.path} holds a run that ft.run did not start; choose another")
        if first["seed"] != self.seed:
            change = f"seed was {first['seed']} and is now {self.seed}"
        elif names := first["settings"].keys() ^ self.settings.keys():
            change = f"the setting {min(names)} was added or removed"
        else:
            return
        raise InputError(f"{run.path} cannot resume: {change}. Put that back, or use a new folder")

    def prepare(self, run: RunDir) -> None:
        """Do the slow work that must come before the ranks start. Every node calls this."""

    def check_inputs(self, run: RunDir, is_joining: bool) -> None:
        """Refuse inputs that are not the run's. `is_joining` means that other nodes are running."""

    def is_finished(self, run: RunDir) -> bool:
        """Whether no rank need start. Only a loop knows its own length, so by default one must."""
        return False

    def record_first_launch(self, run: RunDir, environment: dict[str, Any]) -> None:
        run.create(self.config(), environment)

    def warnings(self, run: RunDir, world_size: int) -> Iterator[str]:
        """Yield what the user should be told at each launch."""
        yield from ()

    def record_launch(self, run: RunDir) -> None:
        """Record what a later launch may take over from this one."""
        run.record_last_launch(self.config(), Path.cwd())

    # In each worker

    def open_session(self, rank: Rank) -> Session:
        return Session.open(rank, rank.find_checkpoint())

    def call_train(self, session: Session) -> None:
        self.train(session)

    # In each standby

    def call_warm_up(self, standby: Standby) -> None:
        self.warm_up(standby)


def _survives_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


@functools.cache
def _code_in(file: str) -> Code:
    """Cached, so that a forked worker has the hash of the code that its launcher imported."""
    return Code(file)
