"""A worker's heartbeat: which phase it is in, and a counter that goes up as it makes progress.

The heartbeat is a small struct in memory that the worker shares with its launcher. An update is a
few writes to memory, with no system call and no thread. The launcher can read the struct even if
the worker is frozen or dead, and writes its orders into it. Each process has one: `current`.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

# The phase in which each checkpoint tier saves.
TIER_PHASES = {"memory": "snapshot", "peer": "send", "disk": "save"}
BACKGROUND = tuple(TIER_PHASES.values())
PHASES = (
    "start",
    "restore",
    "compile",  # the first step after a start, whether or not the model is compiled
    "data",
    "step",
    "evaluation",
    "profile",  # starting the profiler, or writing its trace
    "finish",
    *BACKGROUND,
)

# Section 0 belongs to the training thread. Saves run beside training, so each background phase has
# a section of its own after that.
TRAINING_SECTION = 0


class Order(IntEnum):
    """What the launcher asks its workers to do at the end of the step."""

    NONE = 0
    REGROUP = 1  # take a snapshot and halt, so that a new group can go on from it
    STOP = 2  # also save to storage, because this node is leaving


class Section(ctypes.Structure):
    """One thread's progress. A background section is at work while its counter is odd."""

    _fields_ = (("phase", ctypes.c_int), ("counter", ctypes.c_int64))


class ActiveSection(NamedTuple):
    """One reading of a section that is at work."""

    section: int
    phase: str
    counter: int


class Heartbeat(ctypes.Structure):
    """Everything that a worker and its launcher share."""

    _fields_ = (
        ("sections", Section * (1 + len(BACKGROUND))),
        ("completed", ctypes.c_int64 * len(PHASES)),  # how often each phase has run to its end
        ("step", ctypes.c_int64),
        ("copying", ctypes.c_bool),  # in this step, some rank may have to wait for its snapshot
        ("compiling", ctypes.c_bool),  # this step may run torch.compile with a cold cache
        ("straggling", ctypes.c_bool),  # this rank has been slower than the others for a while
        ("miscalculated", ctypes.c_bool),  # an audit has named this rank as its culprit
        ("is_settled", ctypes.c_bool),  # it has made its first steps, which allocate its memory
        ("leaves_room", ctypes.c_bool),  # its device then had room for a standby
        ("order", ctypes.c_int),  # an `Order`; the only field that the launcher writes
    )

    def phase(self) -> str:
        """The phase that the training thread is in."""
        return PHASES[self.sections[TRAINING_SECTION].phase]

    def counter(self) -> int:
        """The training thread's progress counter."""
        return self.sections[TRAINING_SECTION].counter

    def active_sections(self) -> list[ActiveSection]:
        """The training thread's section, and the section of each save that is under way."""
        active = [ActiveSection(TRAINING_SECTION, self.phase(), self.counter())]
        for phase in BACKGROUND:
            section = _section_of(phase)
            counter = self.sections[section].counter
            if counter % 2 == 1:
                active.append(ActiveSection(section, phase, counter))
        return active


current = Heartbeat()  # under the launcher, this is replaced by one in shared memory


def enter(phase: str, step: int | None = None) -> None:
    """Record that the training thread has completed its current phase, and begins `phase`."""
    if step is not None:
        current.step = step
    previous = _switch_to(PHASES.index(phase))
    _count_completion(previous)


@contextlib.contextmanager
def during(phase: str) -> Iterator[None]:
    """Put the training thread in `phase` for this block, and then back in the phase that it was in.

    If the block makes other ranks wait, all ranks must enter it, so that all get its timeout.
    """
    outer = _switch_to(PHASES.index(phase))
    yield
    inner = _switch_to(outer)
    _count_completion(inner)


def tick(phase: str | None = None) -> None:
    """Record progress of the training thread, or of a background `phase`. Its timeout restarts."""
    section = _section_of(phase) if phase else TRAINING_SECTION
    current.sections[section].counter += 2  # by two, so that an odd counter stays odd


@contextlib.contextmanager
def background(phase: str) -> Iterator[None]:
    """Record that a background thread is at work in `phase` for this block."""
    section = current.sections[_section_of(phase)]
    section.counter += 1
    try:
        yield
    finally:
        section.counter += 1
    current.completed[PHASES.index(phase)] += 1


def _section_of(background_phase: str) -> int:
    return 1 + BACKGROUND.index(background_phase)


def _switch_to(phase_index: int) -> int:
    """Change the training thread's phase, and return the index of the one that it was in."""
    section = current.sections[TRAINING_SECTION]
    # The counter changes first. Otherwise a reader could hold the time spent in the old phase
    # against the timeout of the new one.
    section.counter += 1
    previous = section.phase
    section.phase = phase_index
    return previous


def _count_completion(phase_index: int) -> None:
    # The training thread is in a background phase only while it waits for the rest of a save. That
    # wait says little about how long a whole save takes, so it does not count.
    if PHASES[phase_index] not in BACKGROUND:
        current.completed[phase_index] += 1
