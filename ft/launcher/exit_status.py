"""How a launch ends: the status or the error that its last restart plan stands for."""

import contextlib
from pathlib import Path

from ft.base.errors import Exit, Fatal, InputError
from ft.launcher.attribution import RestartPlan
from ft.launcher.config import LaunchConfig
from ft.launcher.local import out_of_memory, worker
from ft.records import backlog
from ft.records.run_dir import RunDir

NO_LAST_SAVE = "stopped without a last save. If the save needs more time, raise launch.grace"


def exit_status(plan: RestartPlan, config: LaunchConfig, run: RunDir) -> Exit:
    """Turn the plan that ended the launch into an exit status, or raise its error."""
    if plan.status == Exit.BAD_INPUT:
        raise InputError(plan.message)
    if plan.status == Exit.GAVE_UP:
        gave_up = f"gave up after {config.max_restarts} restarts with no progress"
        if not plan.message and plan.events and plan.events[0].get("out_of_memory"):
            rank, cause = plan.events[0]["rank"], plan.events[0]["cause"]
            raise InputError(f"{gave_up}: rank {rank} {cause}. {out_of_memory.ADVICE}")
        raise Fatal(plan.message or f"{gave_up}: {_describe_failure(plan)}")
    if plan.message or plan.failed:
        run.warn(plan.message or NO_LAST_SAVE)
        run.log_event("quit", message=plan.message or NO_LAST_SAVE)
        if run.events_file in backlog.flush():  # so the console cannot show it
            backlog.warn(plan.message or NO_LAST_SAVE)
    return Exit(plan.status or 0)


def _describe_failure(plan: RestartPlan) -> str:
    """Name the rank that failed, and quote what it has printed since it last started."""
    if not plan.events:
        return "the nodes keep losing one another. Check the network between them"
    event = plan.events[0]
    text = f"rank {event['rank']} {event['cause']}"
    if "log" in event:  # a node that was lost has none
        with contextlib.suppress(OSError):
            text += f" (see {event['log']})\n{worker.last_output(Path(event['log']))}"
    return text.rstrip()
