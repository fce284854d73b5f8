"""From a command's arguments to a checked `Config`, and from a refusal to an exit status."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Sequence

from configs.schema import Config
from ft import Exit, InputError, RunDir
from ft.base import streams
from ft.entry import entry
from ft.entry.entry import status_of
from ftgpt import composing, init_from, resolve, sweep
from ftgpt.resolve import Request
from ftgpt.stored_run import StoredRun


def run(command: Callable[[Request], int], *, resumes: bool = True) -> int:
    """Call `command` for each run that `sys.argv` describes, and return the exit status.

    With `resumes`, a run that has begun keeps the settings that the command leaves out.
    """

    def run_one(request: Request) -> int:
        for note in request.notes:
            print(note, file=sys.stderr)
        return command(request)

    def run_all() -> int:
        requests = parse_all(sys.argv[1:], resumes)
        if len(requests) > 1:
            points = [request.config for request in requests]
            return sweep.run(points, lambda index: status_of(lambda: run_one(requests[index])))
        return run_one(requests[0]) if requests else Exit.FINISHED

    return launch_status(run_all)


@streams.never_fail_or_block()
def launch_status(launch: Callable[[], int]) -> int:
    """`status_of` for a command that may prepare data and train. It shows the preparation."""
    for name in "data", "ft.base.lease":
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).handlers = [logging.StreamHandler()]
    status = status_of(launch)
    if status == Exit.STOPPED:
        print(entry.STOPPED_MESSAGE, file=sys.stderr)
    return status


def parse(arguments: Sequence[str]) -> Config:
    """The config of one new run. Whatever is in its `run.dir` does not count."""
    requests = parse_all(arguments, resumes=False)
    if len(requests) != 1:
        raise InputError("this command takes overrides for one run, and none of Hydra's flags")
    return requests[0].config


def parse_all(arguments: Sequence[str], resumes: bool = True) -> list[Request]:
    """A request for each point of a sweep. There is none if Hydra only printed, as for `--cfg`."""
    points = composing.compose(arguments)
    if len(points) > 1:
        sweep.separate([point.values for point in points], [point.overrides for point in points])
    return [_request_for(point, resumes) for point in points]


def _request_for(point: composing.Composed, resumes: bool) -> Request:
    begun = StoredRun.if_begun(RunDir(point.values["run"]["dir"])) if resumes else None
    notes = init_from.adopt(point, begun)
    request = resolve.for_train(point, begun)
    return dataclasses.replace(request, notes=[*notes, *request.notes])
