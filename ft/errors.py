"""How a run ends. Any exception not named here is a failure, and a restart is the answer to it."""

from enum import IntEnum

# What is wrong with a file, where other OSErrors may be a shared folder's passing trouble.
LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


class Exit(IntEnum):
    FINISHED = 0
    GAVE_UP = 1
    BAD_INPUT = 2
    STOPPED = 75  # EX_TEMPFAIL: the same command carries on
    REGROUP = 76  # only ever from a worker to its launcher: the state is ready for the next group


class Fatal(Exception):
    """No restart can help. The message is all that the user needs."""

    status = Exit.GAVE_UP


class InputError(Fatal):
    """The config or a file that it names is at fault."""

    status = Exit.BAD_INPUT


class Stopped(Fatal):
    """Not now, but the same command may work later."""

    status = Exit.STOPPED
