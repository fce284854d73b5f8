"""Telling a loss spike from ordinary noise, by the loss and the gradient norm.

The detector uses medians, and keeps outliers out of its history. With a mean and a standard
deviation, the first steps of a spike would raise the threshold, and so hide the following ones.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ft.guard.config import SpikeConfig

WARM_UP = 20  # the steps of history that are needed before outliers or a drift are looked for
LEVEL_STEPS = 15  # the usual level is the median of this many recent steps
HISTORY = 100  # the steps that are kept, to measure the noise and to notice a slow drift
ABSURD_FACTOR = 10  # no real batch has a loss that is this many times the worst so far
MIN_LOG_NORM_RISE = math.log(5)  # an outlier's gradient norm is at least 5 times the usual one
_SIGMAS_PER_MAD = 1.4826  # converts a median absolute deviation to a standard deviation


def usual_level(history: Sequence[float]) -> float:
    return statistics.median(history[-LEVEL_STEPS:])


def usual_noise(history: Sequence[float]) -> float:
    """Estimate the standard deviation of the noise in `history`.

    This uses the changes from one step to the next, so that the steep fall of early training does
    not count as noise. A change holds the noise of two steps, which is why we divide by sqrt(2).
    """
    changes = [abs(after - before) for before, after in itertools.pairwise(history)]
    return statistics.median(changes) * _SIGMAS_PER_MAD / math.sqrt(2)


class Detector:
    """Watches each step's loss and gradient norm for a spike.

    Save it in the checkpoints. With its history restored, it decides the same after any restart.
    """

    def __init__(self, config: SpikeConfig) -> None:
        self._config = config
        self._losses: list[float] = []
        self._log_norms: list[float] = []
        self._outliers_in_a_row = 0
        self._worst_loss = 0.0
        self._best_median: float | None = None

    def observe(self, loss: float, grad_norm: float) -> str | None:
        """Add one step's values. If they make a spike, return the reason, for the user to read."""
        if not math.isfinite(loss + grad_norm):
            return "it is not finite"
        if self._losses and loss > ABSURD_FACTOR * max(self._worst_loss, 1):
            return f"the loss is over {ABSURD_FACTOR} times the worst so far"

        log_norm = math.log(max(grad_norm, 1e-30))
        outlier = self._find_outlier(loss, log_norm)
        if outlier:
            self._outliers_in_a_row += 1
            if self._outliers_in_a_row >= self._config.patience:
                return f"the {outlier} is far above the usual, and stays there"
            return None

        self._outliers_in_a_row = 0
        self._worst_loss = max(self._worst_loss, loss)
        self._losses = [*self._losses, loss][-HISTORY:]
        self._log_norms = [*self._log_norms, log_norm][-HISTORY:]
        return self._check_drift()

    def forget_usual_levels(self) -> None:
        """Learn the usual loss and norm again, over the next `WARM_UP` steps."""
        self._losses = []
        self._log_norms = []
        self._outliers_in_a_row = 0
        self._best_median = None

    def _find_outlier(self, loss: float, log_norm: float) -> str | None:
        """Return the name of the value that is an outlier, if either is."""
        if len(self._losses) < WARM_UP:
            return None
        sigmas = self._config.sigmas
        level = usual_level(self._losses)
        if loss - level > max(sigmas * usual_noise(self._losses), self._min_loss_rise(level)):
            return "loss"
        level = usual_level(self._log_norms)
        if log_norm - level > max(sigmas * usual_noise(self._log_norms), MIN_LOG_NORM_RISE):
            return "gradient norm"
        return None

    def _check_drift(self) -> str | None:
        """Notice a slow divergence, by comparing the median loss with the best median so far.

        The usual level rises along with a slow divergence, so no single step is an outlier.
        """
        if len(self._losses) < WARM_UP:
            return None
        median = statistics.median(self._losses)
        if self._best_median is None or median < self._best_median:
            self._best_median = median
        if median - self._best_median > self._min_loss_rise(self._best_median):
            return f"the loss has crept up from {self._best_median:.3g}"
        return None

    def _min_loss_rise(self, level: float) -> float:
        """Return how far the loss must be above `level` to count, however little noise it has."""
        return self._config.rise * max(abs(level), 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self._losses,
            "log_norms": self._log_norms,
            "outliers": self._outliers_in_a_row,
            "worst": self._worst_loss,
            "best_median": self._best_median,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = state["losses"]
        self._log_norms = state["log_norms"]
        self._outliers_in_a_row = state["outliers"]
        self._worst_loss = state["worst"]
        self._best_median = state["best_median"]
