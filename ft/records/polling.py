"""How often a launcher reads the run's logs.

Every node of a job follows the same logs, and a shared file system pays for each look. So while a
group of several nodes trains undisturbed, its launchers are quiet: they look only now and then.
"""

import math
import time

from ft.records.run_dir import RunDir

SETTLE_S = 10.0  # a launcher is not quiet for this long, so that it shows a recovery at once

_quiet_from: dict[RunDir, float] = {}


def calm_down(run: RunDir) -> None:
    """Let this launcher become quiet, since it has nothing to do but wait."""
    _quiet_from.setdefault(run, time.monotonic() + SETTLE_S)


def wake_up(run: RunDir) -> None:
    _quiet_from.pop(run, None)


class Poll:
    """Tells one reader of the logs when to read.

    Args:
        run: The run, as the launcher has it.
        quiet_every_s: The time between two reads while the launcher is quiet.
    """

    def __init__(self, run: RunDir, quiet_every_s: float) -> None:
        self._run = run
        self._quiet_every_s = quiet_every_s
        self._last_read = -math.inf

    def is_due(self) -> bool:
        now = time.monotonic()
        is_quiet = now > _quiet_from.get(self._run, math.inf)
        if is_quiet and now - self._last_read < self._quiet_every_s:
            return False
        self._last_read = now
        return True
