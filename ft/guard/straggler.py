"""Finding the rank that slows the others down.

A step takes equally long on every rank, because all wait for the slowest. So each rank times only
the work that it does alone: reading data, and the forward passes without FSDP's all-gathers. The
backward passes are left out, as collectives run all through them.
"""

import contextlib
import statistics
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ft.parallel import device
from ft.parallel.group import Group
from ft.parallel.sharding import units
from ft.records.run_dir import RunDir
from ft.watchdog import heartbeat
from ft.watchdog.config import WatchdogConfig

WINDOW = 5  # the ranks compare their times once in so many steps
PERSISTENT = 4  # a straggler is slow in so many windows in a row
LEAST_LAG_S = 0.02  # a smaller lag in a step is noise, however small the model is


def slow_ranks(seconds: Sequence[float], ratio: float) -> dict[int, float]:
    """The ranks that are much slower than the median rank, and by what factor."""
    typical = statistics.median_low(seconds)  # of two ranks, this is the faster
    limit = max(ratio * typical, typical + LEAST_LAG_S)
    return {rank: own / typical for rank, own in enumerate(seconds) if own > limit and typical > 0}


class Stragglers:
    """Times this rank's own work, and logs a `straggler` event if it stays slower than the others.

    Args:
        config: How slow a straggler is.
        model: The sharded model.
        group: The ranks.
        run: Where the event is logged.
    """

    def __init__(self, config: WatchdogConfig, model: nn.Module, group: Group, run: RunDir) -> None:
        self._config = config
        self._group = group
        self._run = run
        self._stopwatch = device.Stopwatch(group.device)
        self._in_step = False
        self._seconds: list[float] = []  # of each step in this window
        self._slow_windows: dict[int, int] = {}  # in a row, by rank
        for unit in units(model):
            assert isinstance(unit, nn.Module)
            # These run before and after FSDP's own hook, which gathers the weights.
            unit.register_forward_pre_hook(lambda *_: self.pause(), prepend=True)
            unit.register_forward_pre_hook(lambda *_: self._resume())

    def begin_step(self) -> None:
        self._in_step = self._group.size > 1
        self._resume()

    def end_step(self) -> Tensor:
        """Return times to add over the ranks, and then to pass to `compare`.

        At the end of a window there is a place for each rank, and this rank's has its nanoseconds.
        At other steps there are none. On a GPU this waits for the work that was timed.
        """
        self.pause()
        if self._in_step:
            self._in_step = False
            self._seconds.append(self._stopwatch.lap())
        if len(self._seconds) < WINDOW:
            return torch.zeros(0, dtype=torch.int64)
        times = torch.zeros(self._group.size, dtype=torch.int64)
        times[self._group.rank] = round(statistics.median(self._seconds) * 1e9)
        self._seconds = []
        return times

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context for anything within a step that waits for other ranks."""
        self.pause()
        yield
        self._resume()

    def pause(self) -> None:
        if self._in_step:
            self._stopwatch.pause()

    def _resume(self) -> None:
        if self._in_step:
            self._stopwatch.resume()

    def compare(self, step: int, times: Tensor) -> None:
        """Log this rank if it has become a straggler. `times` is the sum of every `end_step`."""
        if len(times) == 0:
            return
        seconds = [nanoseconds / 1e9 for nanoseconds in times.tolist()]
        slow = slow_ranks(seconds, self._config.straggler_ratio)
        self._slow_windows = {rank: self._slow_windows.get(rank, 0) + 1 for rank in slow}
        rank = self._group.rank
        # A rank is reported once. It is reported again only if it recovers and then slows down.
        if self._slow_windows.get(rank) == PERSISTENT:
            heartbeat.current.straggling = True
            fields = {"step": step, "ratio": slow[rank], "seconds": seconds[rank]}
            self._run.log_event("straggler", rank=rank, node=self._group.node, **fields)
