"""`train.profile`: a trace of a few steps for each rank, and a summary of where their time goes."""

import collections
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ft.parallel import device
from ft.parallel.group import Group
from ft.records import landmark
from ft.records.run_dir import RunDir
from ft.watchdog import heartbeat

_OPERATORS_IN_SUMMARY = 8


class StepProfiler:
    """Traces the steps from `first_and_last[0]` to `first_and_last[1]`. All ranks call it alike."""

    def __init__(self, first_and_last: Sequence[int] | None, group: Group, run: RunDir) -> None:
        self._wanted = range(first_and_last[0], first_and_last[1] + 1) if first_and_last else ()
        self._group = group
        self._run = run
        self._on_gpu = device.is_gpu(group.device)
        self._profile: profile | None = None
        self._steps: list[int] = []
        self._part = contextlib.ExitStack()
        self._seconds_by_part: dict[str, float] = collections.defaultdict(float)

    def end_if_begun_by(self, step: int) -> int:
        """Return the last step to trace, if the first is at most `step`, and otherwise 0."""
        return self._wanted[-1] if self._wanted and self._wanted[0] <= step else 0

    def begin_step(self, step: int) -> None:
        if step not in self._wanted:
            self.stop()
            return
        if not self._profile:
            self._start()
        self._steps.append(step)
        self.enter("forward")

    def enter(self, part: str) -> None:
        """End the current part of the step, and begin `part`. Both are named in the trace."""
        if not self._profile:
            return
        self._part.close()
        self._part.callback(self._add_time, part, time.perf_counter())
        self._part.enter_context(record_function(part))

    def stop(self) -> None:
        """If steps are being traced, write this rank's trace and log rank 0's summary."""
        if not self._profile:
            return
        self._part.close()
        with heartbeat.during("profile"):
            self._profile.stop()
            folder = self._run.path / "profile" / f"steps-{self._steps[0]}-{self._steps[-1]}"
            landmark.make_folder(folder)
            self._profile.export_chrome_trace(str(folder / f"rank-{self._group.rank}.json.gz"))
            if self._group.rank == 0:
                self._run.log_event("profile", folder=str(folder), **self._summary(self._profile))
            # Wait here for the slowest rank. In the next step, that wait would look like a hang.
            self._group.gather(None)
        self._profile = None

    def _start(self) -> None:
        activities = [ProfilerActivity.CPU]
        if self._on_gpu:
            activities.append(ProfilerActivity.CUDA)
        with heartbeat.during("profile"):
            self._profile = profile(activities=activities)
            self._profile.start()
            self._group.gather(None)  # so that no rank's trace begins with a wait for the others

    def _add_time(self, part: str, began: float) -> None:
        self._seconds_by_part[part] += time.perf_counter() - began

    def _summary(self, traced: profile) -> dict[str, Any]:
        """The host's seconds in each part of a step, and the device's in each operator."""
        seconds_by_operator = {}
        for event in traced.key_averages():
            if event.is_user_annotation:
                continue
            if not self._on_gpu:
                seconds_by_operator[event.key] = event.self_cpu_time_total / 1e6
            elif event.device_type == DeviceType.CUDA:
                seconds_by_operator[event.key] = event.self_device_time_total / 1e6
        slowest = collections.Counter(seconds_by_operator).most_common(_OPERATORS_IN_SUMMARY)
        count = len(self._steps)
        return {
            "first": self._steps[0],
            "last": self._steps[-1],
            "parts": {part: seconds / count for part, seconds in self._seconds_by_part.items()},
            "operators": {name: seconds / count for name, seconds in slowest},
            "operators_s": sum(seconds_by_operator.values()) / count,
        }
