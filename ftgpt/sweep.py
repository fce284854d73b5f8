"""`--multirun`: trains one run for each point of a sweep, one after another.

A point is one combination of the swept values. Each has its own run folder, and resumes on its own.
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from configs.schema import Config
from ft import Exit, InputError
from ft.base import credentials
from ft.launcher.local.worker import torchrun_rank


def separate(points: Sequence[dict[str, Any]], overrides: Sequence[Sequence[str]]) -> None:
    """Give each point its own `run.dir` and `checkpoint.dir`, such as `DIR/optim.lr=0.001`.

    The folders are named for the swept values. Numbers would not do: if the user added a value to
    the sweep, a point could get another point's folder.

    Args:
        points: Each point's config as nested dicts. They are changed in place.
        overrides: Each point's overrides.
    """
    if torchrun_rank() is not None:
        raise InputError("--multirun needs ftgpt's own launcher; under torchrun, loop in the shell")
    shared = set(overrides[0]).intersection(*overrides)
    names = [_folder_name(own, shared) for own in overrides]
    if len(set(names)) < len(names):
        raise InputError("the sweep has the same point twice")
    for group in "run", "checkpoint":
        folders = [point[group]["dir"] for point in points]
        if len(set(folders)) == len(points):
            continue  # the user has already given each point its own folder
        for point, folder, name in zip(points, folders, names, strict=True):
            if folder:  # with no checkpoint.dir, the checkpoints are inside run.dir
                point[group]["dir"] = f"{folder.rstrip('/')}/{name}"


def _folder_name(overrides: Sequence[str], shared: set[str]) -> str:
    """Join the overrides that are not shared by all points into a safe name for a folder."""
    swept = [override for override in overrides if override not in shared]
    plain = [credentials.hide(override.lstrip("+").replace("'", "")) for override in swept]
    return quote(",".join(sorted(plain)), safe="=,+")


def run(points: Sequence[Config], command: Callable[[int], int]) -> int:
    """Call `command` with the index of each point, and return the highest exit status.

    After a point that fails, the sweep goes on. A point that is asked to stop ends the sweep.
    """
    began = time.monotonic()
    worst_status = 0
    for index, point in enumerate(points):
        print(f"point {index + 1} of {len(points)}: {point.run.dir}", file=sys.stderr)
        if point.launch.time_limit:
            # The limit is the scheduler's, for the whole sweep, so this point gets what is left.
            point.launch.time_limit -= time.monotonic() - began
            if point.launch.time_limit <= 0:
                return Exit.STOPPED
        status = command(index)
        if status == Exit.STOPPED:
            return status
        worst_status = max(worst_status, status)
    return worst_status
