"""A run's settings over time: those of its first launch, and what its decisions changed."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ft.records.decisions import read_history
from ft.records.history import Settings, flatten
from ft.records.jsonl import Row
from ft.records.run_dir import RunDir
from ft.records.stages import planned_changes


class Change(NamedTuple):
    """From `step` on, `key` has `value`."""

    step: int
    key: str
    value: Any


@dataclass
class SettingsHistory:
    """A run's settings by dotted key, at any step.

    The other decisions that change the bits appear as settings too, with a phrase as their key.
    So a reader has one list of everything that was changed on purpose.
    """

    first: Settings
    changes: list[Change]  # in the order of their steps

    @classmethod
    def read(cls, run: RunDir) -> Self:
        """Read the config and the decisions. Raises InputError if either is damaged."""
        config = run.first_config()
        # A loop's own settings stay whole, as a decision replaces them whole.
        own = {f"settings.{name}": value for name, value in config.pop("settings", {}).items()}
        changes = []
        history = read_history(run)
        planned = [] if own else planned_changes(history, config)
        for decision in *planned, *history.in_force():
            for key, value in _settings_of(decision).items():
                full_key = f"settings.{key}" if f"settings.{key}" in own else key
                changes.append(Change(decision["step"], full_key, value))
        return cls(flatten(config) | own, sorted(changes, key=lambda change: change.step))

    def value(self, key: str, step: int) -> Any:
        """Return the value in force at `step`, or None if the run does not have the key."""
        is_weight = key.startswith("data.mix.") and key.endswith(".weight")
        value = self.first.get(key, 0 if is_weight else None)  # a source may be added later
        for change in self.changes:
            if change.key == key and change.step <= step:
                value = change.value
        return value


def _settings_of(decision: Row) -> Settings:
    match decision["kind"]:
        case "settings":
            return decision["settings"]
        case "resize":
            return {"share of the batch": decision["world_size"] / max(decision["base"], 1)}
        case "skip" | "noise" if decision["start"] < decision["end"]:
            positions = f"positions {decision['start']:,} to {decision['end'] - 1:,}"
            return {positions: "skipped" if decision["kind"] == "skip" else "noise"}
    return {}


def show(value: Any) -> str:
    """Return a setting's value as one would type it in an override."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
