"""Computes goodput by formula and by simulation, so that each checks the other.

Both assume that failures are independent and come at a steady rate, even during a restart. They
also assume that a spare node is always ready, so a failure never costs more than a restart.

An interval is the training time between two saves. Tiers and their intervals are always listed in
the same order, nearest tier first.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from ft.checkpoint import interval
from ft.planner.scenario import Scenario, Tier

# The simulated goodput for each choice of intervals.
Scan = dict[tuple[float, ...], float]


class Failure(NamedTuple):
    """One simulated failure."""

    gap_s: float  # the time since the failure before it
    severity: float  # from 0 to 1; a higher value destroys the checkpoints of more tiers


def best_intervals(scenario: Scenario, tiers: Sequence[Tier]) -> list[float]:
    """Return the best interval for each tier, by the same rule as `checkpoint.every=auto`.

    That rule is Young's formula with Daly's correction, and a lower limit for slow writes.

    A farther tier stores the snapshots of a nearer one, so it cannot save more often. Where the
    rule asks for that, the two tiers are merged into a pool that has one interval.
    """

    def interval_of(pool: Sequence[Tier]) -> float:
        cost_s = sum(tier.stall_s for tier in pool)
        mtbf_s = scenario.mtbf_s / sum(tier.share for tier in pool)
        lag_s = max(tier.lag_s for tier in pool)
        seconds, _ = interval.choose(cost_s, mtbf_s, lag_s)
        return seconds

    pools: list[list[Tier]] = []
    for tier in tiers:
        pool = [tier]
        while pools and interval_of(pools[-1]) > interval_of(pool):
            pool = pools.pop() + pool
        pools.append(pool)
    wanted = [interval_of(pool) for pool in pools for _ in pool]
    return _round_intervals(tiers, wanted)


def _round_intervals(tiers: Sequence[Tier], wanted: Sequence[float]) -> list[float]:
    """Round each interval to a multiple of the one before, long enough for its writes to finish."""
    intervals: list[float] = []
    for tier, wanted_s in zip(tiers, wanted, strict=True):
        shortest_s = interval.MIN_FLUSHES * tier.lag_s
        unit_s = intervals[-1] if intervals else max(wanted_s, shortest_s)
        multiple = max(round(wanted_s / unit_s), math.ceil(shortest_s / unit_s), 1)
        intervals.append(unit_s * multiple)
    return intervals


def by_formula(scenario: Scenario, tiers: Sequence[Tier], intervals: Sequence[float]) -> float:
    """Return the expected goodput.

    It is exact for one tier. For several, it treats the work that each tier loses as independent.
    """
    speed = _speed(tiers, intervals)
    # The share of time outside restarts: the chance that the last failure is longer ago than its
    # restart takes.
    uptime_share = sum(
        tier.share * math.exp(-_downtime_s(scenario, tier) / scenario.mtbf_s) for tier in tiers
    )
    goodput = speed * uptime_share
    for tier, interval_s in zip(tiers, intervals, strict=True):
        mtbf_s = scenario.mtbf_s / tier.share  # of the failures that go back to this tier
        period = interval_s / speed / mtbf_s  # the wall time between two saves, in MTBFs
        # A failure keeps only the whole periods whose save had finished. This factor is their
        # expected share of an uptime, which is exponentially distributed.
        goodput *= period * math.exp(-period - tier.lag_s / mtbf_s) / -math.expm1(-period)
    return goodput


def draw_failures(mtbf_s: float, count: int, seed: int) -> list[Failure]:
    """Return random failures with exponentially distributed gaps.

    We draw one value from each of `count` quantiles and shuffle them (stratified sampling). With
    independent draws, the simulation would need far more failures to find the best interval.
    """
    rng = random.Random(seed)
    gaps = [-mtbf_s * math.log1p(-(n + rng.random()) / count) for n in range(count)]
    severities = [(n + rng.random()) / count for n in range(count)]
    rng.shuffle(gaps)
    rng.shuffle(severities)
    return [Failure(gap_s, severity) for gap_s, severity in zip(gaps, severities, strict=True)]


def by_simulation(
    scenario: Scenario,
    tiers: Sequence[Tier],
    intervals: Sequence[float],
    failures: Sequence[Failure],
) -> float:
    """Return the goodput of a job that has exactly these failures.

    Progress is measured in seconds of training.
    """
    speed = _speed(tiers, intervals)
    restored = 0.0  # the progress from which the job resumed after the last failure
    downtime_s = 0.0  # how long that took
    saved = [0.0] * len(tiers)  # the progress in each tier's newest checkpoint
    for gap_s, severity in failures:
        # Train until the failure. A save counts only if it began at least `lag_s` before that.
        for index, (tier, interval_s) in enumerate(zip(tiers, intervals, strict=True)):
            latest_begin = restored + (gap_s - downtime_s - tier.lag_s) * speed
            newest_save = latest_begin // interval_s * interval_s
            if newest_save > restored:
                saved[index] = newest_save
        # The failure destroys tiers, nearest first. The farthest one always survives.
        for index, tier in enumerate(tiers[:-1]):
            severity -= tier.share
            if severity < 0:
                break
            saved[index] = 0.0
        restored = max(saved)
        downtime_s = _downtime_s(scenario, tiers[saved.index(restored)])
    return restored / sum(gap_s for gap_s, _ in failures)


def scan(scenario: Scenario, tiers: Sequence[Tier], failures: Sequence[Failure]) -> Scan:
    """Simulate the job with intervals from a quarter to four times the formula's best ones."""
    best = best_intervals(scenario, tiers)
    goodputs = {}
    for eighths in range(-16, 17):
        factor = 2 ** (eighths / 8)
        intervals = tuple(_round_intervals(tiers, [factor * seconds for seconds in best]))
        goodputs[intervals] = by_simulation(scenario, tiers, intervals, failures)
    return goodputs


def _speed(tiers: Sequence[Tier], intervals: Sequence[float]) -> float:
    """Return training time divided by wall time, while nothing fails."""
    overhead = sum(tier.stall_s / seconds for tier, seconds in zip(tiers, intervals, strict=True))
    return 1 / (1 + overhead)


def _downtime_s(scenario: Scenario, tier: Tier) -> float:
    """Return the time from a failure until training goes on, if it restores from `tier`."""
    return scenario.restart_s + tier.restore_s
