"""Renders a run, or two runs together, as one HTML page that has no script and fetches nothing."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ft.base import durable
from ft.base.errors import InputError
from ft.records import scores, settings
from ft.records.events import INCIDENTS, describe_incident
from ft.records.run_dir import RunDir
from ft.report import charts, summary
from ft.report.ledger import Ledger
from ft.report.run_events import RESTORES
from ft.report.steps import Steps
from ft.report.timeline import Timeline
from ft.report.units import duration

MAX_INCIDENTS = 1000


def render(run: RunDir, ledger: Ledger) -> str:
    """Return a run's page. A part for which the run has logged nothing is left out."""
    history = ledger.history
    samples = history.named("sample")
    return _fill(
        "report.html",
        [history.steps],
        name=str(run.path),
        state=summary.state(history),
        counts=summary.count_incidents(history),
        origin=summary.origin(history),
        parent=history.parent,
        ledger=ledger,
        timeline=Timeline(ledger),
        incidents=_incidents(ledger),
        scores=scores.read(run),
        sample=samples[-1].get("text") if samples else None,
        **_settings(run),
    )


def render_comparison(
    names: Sequence[str], runs: Sequence[Steps], findings: Sequence[str], step: int | None
) -> str:
    """Return a page with the `findings`, and two runs' curves with a line at the `step` given."""
    return _fill("comparison.html", runs, names=names, findings=findings, step=step)


def write(file: Path, html: str) -> None:
    """Write a page. Raises InputError if that cannot be done."""
    try:
        # The logs may hold invalid Unicode.
        durable.write(file, html.encode(errors="replace"), flush=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {file} (see --out): {error}") from error


@functools.cache
def _templates() -> jinja2.Environment:
    # With autoescape, no text from the run's logs can become HTML.
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    templates.filters.update(duration=duration, tick=charts.tick_label, setting=settings.show)
    return templates


def _fill(name: str, runs: Sequence[Steps], /, **values: Any) -> str:
    small_charts, left_out = charts.small_charts(runs)
    template = _templates().get_template(name)
    return template.render(
        loss=charts.loss_chart(runs), charts=small_charts, left_out=left_out, **values
    )


def _settings(run: RunDir) -> dict[str, Any]:
    """Return the template's values for the settings. A damaged file costs only that part."""
    try:
        history = settings.SettingsHistory.read(run)
    except InputError as error:
        return {"first_settings": {}, "changes": [], "settings_problem": str(error)}
    changes = [(change, history.value(change.key, change.step - 1)) for change in history.changes]
    return {"first_settings": history.first, "changes": changes}


def _incidents(ledger: Ledger) -> list[dict[str, Any]]:
    """Return the newest incidents, each with the step that the run had reached at that time."""
    history = ledger.history
    step_times = history.steps.time[history.timed_rows]
    restore = {"time": -np.inf, "step": history.parent["step"] if history.parent else 0}
    found = []
    for row in history.named(*RESTORES, *INCIDENTS):
        if row["event"] in RESTORES:
            restore = row
            continue
        step = restore["step"]
        newest = np.searchsorted(step_times, row["time"], side="right") - 1
        if newest >= 0 and step_times[newest] > restore["time"]:
            step = history.steps.step[history.timed_rows[newest]]
        found.append((row, step))
    return [
        {
            "event": row["event"],
            "time": row["time"],
            "after_s": max(row["time"] - ledger.edges[0], 0),
            "step": step,
            "node": str(row.get("node")),
            "text": describe_incident(row),
        }
        for row, step in found[-MAX_INCIDENTS:]
    ]
