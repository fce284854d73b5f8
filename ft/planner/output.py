"""Shows the planner's results as a table and as a plot. Both take a scan for each strategy."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from ft.base.errors import InputError
from ft.planner import goodput
from ft.planner.goodput import Scan
from ft.planner.scenario import Scenario, Tier
from ft.report.summary import duration

_ROW = "{:10}{:7}{:>9}{:>9}{:>13}{:>9}{:>13}{:>9}"


def describe_failures(scenario: Scenario) -> str:
    return (
        f"A failure every {duration(scenario.mtbf_s)}, and "
        f"{duration(scenario.restart_s)} to notice and restart. "
        f"{scenario.node_loss:.0%} need more than a node's own RAM, "
        f"{scenario.job_loss:.0%} storage."
    )


def table(scenario: Scenario, scans: Mapping[str, Scan]) -> str:
    """Return the best intervals and their goodput, with a row for each tier of each strategy."""
    rows = [
        ("", "", "", "", "by formula", "", "simulated", ""),
        ("saves", "to", "stall", "lag", "every", "goodput", "every", "goodput"),
    ]
    for strategy, tiers in scenario.strategies().items():
        formula_intervals = goodput.best_intervals(scenario, tiers)
        formula_goodput = goodput.by_formula(scenario, tiers, formula_intervals)
        simulated_goodput = max(scans[strategy].values())
        simulated_intervals = max(scans[strategy], key=scans[strategy].__getitem__)
        for index, tier in enumerate(tiers):
            is_first = index == 0  # only a strategy's first row has its name and its goodput
            row = (
                strategy if is_first else "",
                tier.name,
                duration(tier.stall_s),
                duration(tier.lag_s),
                duration(formula_intervals[index]),
                f"{formula_goodput:.1%}" if is_first else "",
                duration(simulated_intervals[index]),
                f"{simulated_goodput:.1%}" if is_first else "",
            )
            rows.append(row)
    return "\n".join(_ROW.format(*row).rstrip() for row in rows)


def save_plot(scenario: Scenario, scans: Mapping[str, Scan], path: Path) -> None:
    """Plot goodput against the interval on the left, and against the MTBF on the right."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    mtbfs = [scenario.mtbf_s * 2 ** (n / 4) for n in range(-16, 9)]  # from 1/16 to 4 times
    for strategy, tiers in scenario.strategies().items():
        scan = scans[strategy]
        nearest_intervals = [intervals[0] for intervals in scan]
        by_formula = [100 * goodput.by_formula(scenario, tiers, intervals) for intervals in scan]
        simulated = [100 * share for share in scan.values()]
        [line] = left.semilogx(nearest_intervals, by_formula)
        left.plot(nearest_intervals, simulated, ".", color=line.get_color())
        by_mtbf = [100 * _best_goodput(scenario, tiers, mtbf_s) for mtbf_s in mtbfs]
        right.semilogx(mtbfs, by_mtbf, label=strategy)
    left.set(xlabel="seconds between saves to the nearest tier", ylabel="goodput, %")
    left.set_title("Lines by formula, dots simulated")
    right.set(xlabel="MTBF, seconds", title="At the best intervals, by formula")
    right.axvline(scenario.mtbf_s, color="grey", linestyle=":")
    right.legend()
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _best_goodput(scenario: Scenario, tiers: Sequence[Tier], mtbf_s: float) -> float:
    """Return the goodput at the best intervals, if the scenario had this MTBF."""
    scenario = dataclasses.replace(scenario, mtbf_s=mtbf_s)
    return goodput.by_formula(scenario, tiers, goodput.best_intervals(scenario, tiers))
