"""Lays out the charts of metrics by step, for one run or for two. The templates draw them as SVG.

Coordinates are in pixels of the SVG, where y grows downwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ft.report.steps import Curve, Floats, Steps

MAX_LINES = 5  # of a family such as `tokens/NAME`, in one chart
MAX_CHARTS = 40

_TITLES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens a second",
    "mfu": "Model FLOPs utilisation",
    "val_loss/": "Validation loss by source",
    "tokens/": "Tokens by source",
    "peak_memory_mb": "Peak memory, MB",
}
_MAX_DOTS = 60  # with more evaluations than this, the validation loss is a line


@dataclass
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return float(self.pixels(np.array(value)))

    def pixels(self, values: Floats) -> Floats:
        share = (values - self.low) / (self.high - self.low or 1)
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self, max_gaps: int = 8) -> list[float]:
        """Return the values to label. Their spacing is 1, 2 or 5 times a power of ten."""
        min_spacing = (self.high - self.low) / max_gaps
        if not 1e-300 < min_spacing < 1e300:
            return [self.low]
        power = 10.0 ** math.floor(math.log10(min_spacing))
        spacing = min(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_spacing)
        first = math.ceil(self.low / spacing)
        last = math.floor(self.high / spacing)
        return [multiple * spacing for multiple in range(first, last + 1)]


class Line(NamedTuple):
    run: int  # the index of the run
    style: str  # its CSS class
    label: str
    points: str


class Dot(NamedTuple):
    run: int
    x: float
    y: float
    label: str


@dataclass
class Chart:
    title: str
    width: int
    height: int
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    key: list[tuple[str, str]] = field(default_factory=list)  # each line's style and name
    note: str = ""


def loss_chart(runs: Sequence[Steps]) -> Chart | None:
    """Return the wide chart of the loss. For one run, it also shows the abandoned steps."""
    shows_abandoned = len(runs) == 1
    chart = _empty_chart("Loss", runs, ["loss", "val_loss"], (1000, 296), shows_abandoned)
    if not chart:
        return None
    for index, steps in enumerate(runs):
        if "loss" in steps.curves:
            if shows_abandoned:
                for branch in _abandoned_branches(steps, steps.curves["loss"]):
                    chart.lines.append(_line(chart, index, steps, branch, "abandoned", "abandoned"))
            chart.lines.append(_line(chart, index, steps, _kept(steps, "loss"), "dash0", "loss"))
        validated = _kept(steps, "val_loss")
        if len(validated.rows) > _MAX_DOTS:
            chart.lines.append(_line(chart, index, steps, validated, "outline", "validation"))
            chart.lines.append(_line(chart, index, steps, validated, "validation", "validation"))
            continue
        for step, value in zip(steps.step[validated.rows], validated.values, strict=True):
            label = f"step {step:,.0f}: {value:.4f}"
            chart.dots.append(Dot(index, chart.x(step), chart.y(value), label))
    return chart


def small_charts(runs: Sequence[Steps]) -> tuple[list[Chart], list[str]]:
    """Return a chart for each other metric or family, and the names of those beyond the limit."""
    families: dict[str, list[str]] = {}
    for name in sorted({name for steps in runs for name in steps.curves}):
        prefix, slash, _ = name.partition("/")
        if name not in ("loss", "val_loss"):
            families.setdefault(prefix + slash, []).append(name)
    order = [name for name in _TITLES if name in families]
    order += [name for name in families if name not in _TITLES]
    charts = [_family_chart(runs, family, families[family]) for family in order[:MAX_CHARTS]]
    return [chart for chart in charts if chart], order[MAX_CHARTS:]


def _family_chart(runs: Sequence[Steps], family: str, names: list[str]) -> Chart | None:
    """Return the chart of one metric, or of all whose names begin with a `family` like `load/`."""
    shown = sorted(names, key=lambda name: -_importance(runs, name))[:MAX_LINES]
    chart = _empty_chart(_TITLES.get(family, family.rstrip("/")), runs, shown, (490, 190))
    if not chart:
        return None
    for number, name in enumerate(shown):
        style = f"dash{number}"
        for index, steps in enumerate(runs):
            chart.lines.append(_line(chart, index, steps, _kept(steps, name), style, name))
        if family.endswith("/"):
            chart.key.append((style, name.removeprefix(family)))
    if len(shown) < len(names):
        chart.note = f"{len(shown)} of {len(names):,}"
    return chart


def _importance(runs: Sequence[Steps], name: str) -> float:
    """Return a metric's last value. A source goes by its tokens, so both its charts agree."""
    tokens = name.replace("val_loss/", "tokens/", 1)
    curves = [_kept(steps, tokens if tokens in steps.curves else name) for steps in runs]
    return max((curve.values[-1] for curve in curves if len(curve.values)), default=-math.inf)


def _kept(steps: Steps, name: str) -> Curve:
    curve = steps.curves.get(name, Curve(np.empty(0, np.intp), np.empty(0)))
    is_kept = steps.kept[curve.rows]
    return Curve(curve.rows[is_kept], curve.values[is_kept])


def _empty_chart(
    title: str,
    runs: Sequence[Steps],
    names: Sequence[str],
    size: tuple[int, int],
    with_abandoned: bool = False,
) -> Chart | None:
    """Return a chart whose axes fit these metrics, or None if they have no values."""
    curves = [
        steps.curves[name] if with_abandoned else _kept(steps, name)
        for steps in runs
        for name in names
        if name in steps.curves
    ]
    values = np.concatenate([np.empty(0), *(curve.values for curve in curves)])
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):  # a constant goes through the middle
        margin = abs(high) / 2 or 1
        low, high = low - margin, high + margin
    last_step = max(float(np.nanmax(steps.step, initial=1)) for steps in runs)
    width, height = size
    x_axis = Axis(0, last_step, 62, width - 24)
    y_axis = Axis(low, high, height - 26, 30 if with_abandoned else 10)
    return Chart(title, width, height, x_axis, y_axis)


def _abandoned_branches(steps: Steps, curve: Curve) -> list[Curve]:
    """Cut the points that were not kept into branches, within which the step rises.

    A branch begins with the kept point before it, if there is one, so that it joins the main line.
    """
    step_of = steps.step[curve.rows].tolist()
    is_kept = steps.kept[curve.rows].tolist()
    branches: list[list[int]] = []
    for index, kept in enumerate(is_kept):
        if kept:
            continue
        if index == 0 or step_of[index - 1] >= step_of[index]:
            branches.append([index])
        elif is_kept[index - 1]:
            branches.append([index - 1, index])
        else:
            branches[-1].append(index)
    return [Curve(curve.rows[branch], curve.values[branch]) for branch in branches]


def _line(chart: Chart, run: int, steps: Steps, curve: Curve, style: str, label: str) -> Line:
    """Return a line with only the lowest and the highest point in each column of pixels.

    So a long run makes a small page, and its spikes still show.
    """
    xs = chart.x.pixels(steps.step[curve.rows]).tolist()
    ys = chart.y.pixels(curve.values).tolist()
    columns: dict[float, list[tuple[float, float]]] = {}
    for x, y in zip(xs, ys, strict=True):
        columns.setdefault(x // 1, []).append((x, y))
    points = []
    for column in columns.values():
        by_height = sorted(column, key=lambda point: point[1])
        points += sorted({by_height[0], by_height[-1]})
    if len(points) == 1:
        points *= 2  # a line of one point is not drawn
    return Line(run, style, label, " ".join(f"{x:g},{y:g}" for x, y in points))


def tick_label(value: float) -> str:
    """Return a short label for an axis, such as `250k` or `0.003`."""
    for suffix, unit in ("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3):
        if unit <= abs(value) < 1e15:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"
