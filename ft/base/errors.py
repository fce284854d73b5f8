"""How a run ends. Any exception that is not named here is a failure, and causes a restart."""

import errno
from collections.abc import Callable
from enum import IntEnum
from typing import Any

# These errors mean that a file is wrong. Other OSErrors may be a shared folder's brief outage.
LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
# What a shared file system answers while its server is away.
SERVER_IS_AWAY = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)


class Exit(IntEnum):
    """What a training function returns. The first four are also the command's exit statuses."""

    FINISHED = 0
    GAVE_UP = 1
    BAD_INPUT = 2
    STOPPED = 75  # EX_TEMPFAIL: the step is saved, and the same command resumes the run
    REGROUP = 76  # from a worker to its launcher: the state is saved for the next group of ranks
    CALL_AGAIN = 77  # from a training function to `ft.run`: restore, and call the function again


class Fatal(Exception):
    """Ends the run with status 1, without a restart. The user sees the message and no traceback."""

    status = Exit.GAVE_UP


class InputError(Fatal):
    """Ends the run with status 2: the config, the user's code or an input file is at fault."""

    status = Exit.BAD_INPUT


class Stopped(Fatal):
    """Ends the run with status 75: it cannot go on now, but the same command may work later."""

    status = Exit.STOPPED


def error_with(status: int, message: str) -> Fatal:
    """Return the error that ends a run with `status`."""
    kinds: dict[int, type[Fatal]] = {Exit.BAD_INPUT: InputError, Exit.STOPPED: Stopped}
    return kinds.get(status, Fatal)(message)


def outcome_of(action: Callable[[], object]) -> dict[str, Any]:
    """Return the result of `action`, or its `Fatal` error, in a form that can go to other ranks."""
    try:
        return {"value": action()}
    except Fatal as error:
        return {"error": str(error), "status": error.status}


def value_of(outcome: dict[str, Any]) -> Any:
    """Return the result in an `outcome_of`, or raise its error."""
    if "error" in outcome:
        raise error_with(outcome["status"], outcome["error"])
    return outcome["value"]
