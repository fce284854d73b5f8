"""Compares what went into two runs: their settings, decisions, tokens, software and code."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from configs import keys
from ft.base.errors import InputError
from ft.records.run_dir import RunDir
from ft.records.settings import SettingsHistory, show
from ftgpt import source_records

_LINES_LISTED = 40


@dataclass
class Inputs:
    """The differences, as lines of text.

    Args:
        settings: Those that can change the bits, in the order of the steps from which they hold.
        operational: Those that cannot, by key. A run records only its first launch's.
        others: The tokens, the first weights, the software and the code.
        problems: Why something could not be compared.
    """

    settings: list[str] = field(default_factory=list)
    operational: dict[str, str] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        sections = {
            "Settings that can change the bits:": self.settings,
            "Other inputs that differ:": self.others,
            "Settings that cannot change the bits, at the first launch:": [
                *self.operational.values()
            ],
            "Not compared:": self.problems,
        }
        lines = []
        if not (self.settings or self.problems):
            lines += ["", "The settings that can change the bits are the same."]
        for title, items in sections.items():
            if items:
                lines += ["", title, *(f"  {item}" for item in items[:_LINES_LISTED])]
            if len(items) > _LINES_LISTED:
                lines.append(f"  and {len(items) - _LINES_LISTED:,} more")
        return lines


def compare(a: RunDir, b: RunDir) -> Inputs:
    """Compare two runs' records. A damaged one costs only the part that needs it."""
    found = Inputs()
    try:
        _compare_settings(_settings(a), _settings(b), found)
    except InputError as error:
        found.problems.append(f"the settings: {error}")
    try:
        found.others += _differences(_fingerprints(a), _fingerprints(b))
    except InputError as error:
        found.problems.append(f"the tokens: {error}")
    found.others += _differences(_surroundings(a), _surroundings(b))
    found.others += _code_differences(a, b)
    return found


def _settings(run: RunDir) -> SettingsHistory:
    history = SettingsHistory.read(run)
    if "model.n_layer" in history.first:  # a run of `ftgpt train`, which may predate some keys
        with contextlib.suppress(InputError):  # a fork's architecture may be unknown here
            history.first |= keys.keys_added_since(run.first_config())
    return history


def _compare_settings(a: SettingsHistory, b: SettingsHistory, found: Inputs) -> None:
    steps_by_key = {key: {1} for key in a.first | b.first}
    for change in a.changes + b.changes:
        steps_by_key.setdefault(change.key, {1}).add(change.step)
    by_step = []
    for key in sorted(steps_by_key.keys() - {"run.dir"}):  # that one always differs
        for step, text in _differences_over_time(a, b, key, sorted(steps_by_key[key])):
            if keys.kind_of(key) is keys.Kind.OPERATIONAL:
                found.operational[key] = text
            else:
                by_step.append((step, text))
    found.settings = [f"from step {step:,}: {text}" for step, text in sorted(by_step)]


def _differences_over_time(
    a: SettingsHistory, b: SettingsHistory, key: str, steps: list[int]
) -> Iterator[tuple[int, str]]:
    """Yield each step at which a setting begins to differ, differs anew, or is the same again."""
    before = (None, None)
    for step in steps:
        values = (a.value(key, step), b.value(key, step))
        if values[0] != values[1] and values != before:
            yield step, _contrast(key, *values)
        elif values[0] == values[1] and before[0] != before[1]:
            yield step, f"{key}: {show(values[0])} in both"
        before = values


def _contrast(name: str, a: Any, b: Any) -> str:
    texts = ["none" if value is None else show(value) for value in (a, b)]
    return f"{name}: {texts[0]} in A, {texts[1]} in B"


def _differences(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    names = [name for name in a | b if a.get(name) != b.get(name)]
    return [_contrast(name, a.get(name), b.get(name)) for name in names]


def _fingerprints(run: RunDir) -> dict[str, str]:
    """Return the fingerprint of the corpus, or of each source of a mixture."""
    if not run.sources_file.exists():
        fingerprint = run.environment().get("data", {}).get("fingerprint")
        return {"the tokens' fingerprint": fingerprint}
    records = source_records.read(run)
    return {f"the fingerprint of {name}'s tokens": records[name].fingerprint for name in records}


def _surroundings(run: RunDir) -> dict[str, Any]:
    environment = run.environment()
    stack = {f"{name} at the first launch": v for name, v in environment.get("stack", {}).items()}
    return {"the first weights": environment.get("init_from"), **stack}


def _code_differences(a: RunDir, b: RunDir) -> list[str]:
    try:
        hashes_a, hashes_b = (dict(json.loads(run.code_file.read_bytes())) for run in (a, b))
    except (OSError, ValueError, TypeError):
        return []  # not every loop records its code
    files = sorted(name for name in hashes_a | hashes_b if hashes_a.get(name) != hashes_b.get(name))
    if not files:
        return []
    more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
    return [f"the code at the last start: {', '.join(files[:5])}{more}"]
