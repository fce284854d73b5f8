"""The `auto` interval: how often each tier saves.

Saving more often wastes more time on saves. Saving less often loses more work at each failure. The
best interval follows from the cost of a save and the mean time between failures (MTBF), and the run
measures both.
"""

import math
import time
from collections.abc import Callable, Sequence

from ft.records import jsonl
from ft.records.run_dir import RunDir

TIERS = ("memory", "peer", "disk")  # fastest first
MIN_FLUSHES = 3  # an interval is at least this many times as long as a save takes from start to end
RETRY_S = 30.0  # the longest wait before a failed save is tried again
_LOG_FACTOR = 1.5  # an `interval` event is logged when the interval has changed by this factor


def young(cost_s: float, mtbf_s: float) -> float:
    """Return the interval that wastes the least time on saves and lost work (Young, 1974)."""
    return math.sqrt(2 * cost_s * mtbf_s)


def daly(cost_s: float, mtbf_s: float) -> float:
    """Return the same interval, corrected for a save that is not short (Daly, 2006)."""
    ratio = cost_s / (2 * mtbf_s)
    if ratio >= 1:
        return mtbf_s
    return young(cost_s, mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s


def choose(cost_s: float, mtbf_s: float, flush_s: float) -> tuple[float, str]:
    """Return an interval in seconds, and the name of the rule that gave it.

    Args:
        cost_s: The training time that one save takes away.
        mtbf_s: The mean time between the failures that this tier is needed for.
        flush_s: The time that one save takes from start to end, mostly in the background.
    """
    if cost_s <= mtbf_s / 20:
        best = (young(cost_s, mtbf_s), "young")
    else:
        best = (daly(cost_s, mtbf_s), "daly")
    shortest_allowed = (MIN_FLUSHES * flush_s, "flush")
    return max(best, shortest_allowed)


def estimate_mtbf(prior_s: float, uptime_s: float, failures: int) -> float:
    """Combine the configured MTBF, `prior_s`, with the one that the run has seen.

    This is a geometric mean, in which the prior has the weight of one failure. An arithmetic mean
    would need hundreds of failures to come down from hours to minutes.
    """
    if not failures:
        return max(prior_s, uptime_s)
    observed_s = max(uptime_s, 1.0) / failures
    return prior_s * (observed_s / prior_s) ** (failures / (failures + 1))


def history(events: Sequence[jsonl.Row], tier: str) -> tuple[float, int]:
    """Return the seconds that a run has been up, and how many of its failures count for `tier`.

    A failure counts if the restart had to restore from that tier or from a slower one.
    """
    uptime_s = 0.0
    failures = 0
    last_time = math.inf  # no time counts before the first start, such as a branch's first save
    running = False
    recovering = False
    for event in events:
        match event["event"]:
            case "start":
                # If the last group logged no clean end, it failed. There may be no `failure`
                # event, because its launcher may have died too.
                recovering = running
                running = True
                last_time = event["time"]  # the time since the last group's end is not uptime
            case "restore" | "initialise" if recovering:
                if TIERS.index(event.get("source", "disk")) >= TIERS.index(tier):
                    failures += 1
                recovering = False
            case "stop" | "regroup" | "finish":
                running = False
            case "checkpoint" | "failure" | "hang":
                pass  # these show only that the group was up until now
            case _:
                continue  # a launcher may log other events long after the group has ended
        uptime_s += max(event["time"] - last_time, 0.0)
        last_time = event["time"]
    return uptime_s, failures


class AutoInterval:
    """Says when one tier's next save is due, if its interval is `auto`.

    Args:
        tier: The tier's name.
        prior_mtbf_s: The MTBF to assume until the run has had failures.
        run: Where to log `interval` events.
        events: The run's events so far, which give its failures and earlier measurements.
        clock: Returns the time, on the same scale as the events' times.
    """

    def __init__(
        self,
        tier: str,
        prior_mtbf_s: float,
        run: RunDir,
        events: Sequence[jsonl.Row],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._tier = tier
        self._prior_mtbf_s = prior_mtbf_s
        self._run = run
        self._clock = clock
        uptime_s, self._failures = history(events, tier)
        self._up_since = clock() - uptime_s
        self._costs: tuple[float, float] | None = None  # moving averages of cost_s and flush_s
        self._interval_s = 0.0  # so the first save is due at once, and gives a measurement
        self._logged_interval_s = 0.0
        self._saved_at = clock()
        self._retry_at: float | None = None
        if tier == "disk":
            self._continue_from(events)

    def _continue_from(self, events: Sequence[jsonl.Row]) -> None:
        """Count the interval from the last save before the restart, which storage still has.

        If each restart began a new interval, frequent failures would prevent every save.
        """
        ours = [event for event in events if event.get("tier") == self._tier]
        intervals = [event for event in ours if event["event"] == "interval"]
        saves = [event for event in ours if event["event"] == "checkpoint"]
        if intervals and saves:
            self._saved_at = min(saves[-1]["time"], self._clock())
            self.measured(intervals[-1]["cost_s"], intervals[-1]["flush_s"])

    def due(self) -> bool:
        due_at = self._retry_at or self._saved_at + self._interval_s
        return self._clock() >= due_at

    def started(self) -> None:
        """Note that a save has begun. The next interval is counted from now."""
        self._saved_at = self._clock()
        self._retry_at = None

    def failed(self) -> None:
        """Retry a failed save soon. To wait a whole interval would double the work at risk."""
        self._retry_at = self._clock() + min(self._interval_s or RETRY_S, RETRY_S)

    def measured(self, cost_s: float, flush_s: float) -> None:
        """Choose a new interval from the timings of a save. `choose` says what they mean."""
        if self._costs:
            cost_s = (self._costs[0] + cost_s) / 2
            flush_s = (self._costs[1] + flush_s) / 2
        self._costs = cost_s, flush_s
        uptime_s = self._clock() - self._up_since
        mtbf_s = estimate_mtbf(self._prior_mtbf_s, uptime_s, self._failures)
        self._interval_s, rule = choose(cost_s, mtbf_s, flush_s)

        logged_s = self._logged_interval_s
        if logged_s / _LOG_FACTOR < self._interval_s < logged_s * _LOG_FACTOR:
            return
        self._logged_interval_s = self._interval_s
        self._run.log_event(
            "interval",
            tier=self._tier,
            seconds=self._interval_s,
            rule=rule,
            cost_s=cost_s,
            flush_s=flush_s,
            mtbf_s=mtbf_s,
            failures=self._failures,
        )
