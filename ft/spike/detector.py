"""Telling a spike from noise, by the loss and the gradient norm.

Medians throughout, and no outlier enters the history: with a mean and a standard deviation, the
first steps of a spike would raise the bar for the rest.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ft.spike.config import SpikeConfig

WARM_UP = 20  # steps before anything is usual
LEVEL = 15  # steps whose median is the usual level
HISTORY = 100  # steps that give the usual noise, and whose median shows a drift
ABSURD = 10  # times the worst loss so far, which no batch of real data reaches
NORM_RISE = math.log(5)  # the least by which an outlier's gradient norm exceeds the usual


def excess(value: float, history: Sequence[float]) -> tuple[float, float, float]:
    """The usual level, how far `value` is above it, and the usual noise as a standard deviation."""
    level = statistics.median(history[-LEVEL:])
    # From one step to the next, so that the steep fall of early training is not taken for noise.
    jump = statistics.median(abs(b - a) for a, b in itertools.pairwise(history))
    return level, value - level, jump * 1.4826 / math.sqrt(2)


class Detector:
    """Its history is saved with the model, so it decides the same whichever restarts there were."""

    def __init__(self, config: SpikeConfig) -> None:
        self._config = config
        self._losses: list[float] = []
        self._log_norms: list[float] = []
        self._outliers = 0  # in a row
        self._worst = 0.0
        self._best_median: float | None = None

    def observe(self, loss: float, grad_norm: float) -> str | None:
        """Take in a step's values, and say why they are a spike, if they are."""
        if not math.isfinite(loss + grad_norm):
            return "it is not finite"
        if self._losses and loss > ABSURD * max(self._worst, 1):
            return f"the loss is over {ABSURD} times the worst so far"
        log_norm = math.log(max(grad_norm, 1e-30))
        if what := self._outlier(loss, log_norm):
            self._outliers += 1
            lasts = self._outliers >= self._config.patience
            return f"the {what} is far above the usual, and stays there" if lasts else None
        self._outliers, self._worst = 0, max(self._worst, loss)
        self._losses = [*self._losses[1 - HISTORY :], loss]
        self._log_norms = [*self._log_norms[1 - HISTORY :], log_norm]
        return self._drift()

    def _outlier(self, loss: float, log_norm: float) -> str | None:
        if len(self._losses) < WARM_UP:
            return None
        level, above, noise = excess(loss, self._losses)
        if above > max(self._config.sigmas * noise, self._margin(level)):
            return "loss"
        _, above, noise = excess(log_norm, self._log_norms)
        return "gradient norm" if above > max(self._config.sigmas * noise, NORM_RISE) else None

    def _drift(self) -> str | None:
        """A slow divergence takes the usual level along with it, so no one step stands out."""
        if len(self._losses) < WARM_UP:
            return None
        median = statistics.median(self._losses)
        best = self._best_median = (
            median if self._best_median is None else min(self._best_median, median)
        )
        return (
            f"the loss has crept up from {best:.3g}" if median - best > self._margin(best) else None
        )

    def _margin(self, level: float) -> float:
        return self._config.rise * max(abs(level), 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self._losses,
            "log_norms": self._log_norms,
            "outliers": self._outliers,
            "worst": self._worst,
            "best_median": self._best_median,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._log_norms = state["losses"], state["log_norms"]
        self._outliers, self._worst = state["outliers"], state["worst"]
        self._best_median = state["best_median"]
