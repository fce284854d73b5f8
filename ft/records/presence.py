"""Shows which launchers are alive, on any machine that shares a folder.

`flock` alone cannot show that. On GPFS, on BeeGFS and on Lustre with `localflock`, a lock is seen
only on the machine that took it. So each launcher keeps a file, which it both locks and touches:

- If we can see its lock, the launcher is alive, though it may be frozen.
- If it is not locked, and its launcher used this machine and this mount, the launcher is dead.
- Otherwise we watch the file. The launcher counts as dead if it stops touching it.

Only changes of the file's time count, so the machines' clocks need not agree. A launcher that was
taken for dead may wake up. It then finds that its file was moved to `replaced/`, and must stop.

`ftgpt stop` writes the names of these files into the file `stop`. So its request is for just the
launchers that are alive, and a later launch has nothing to clear.
"""

import contextlib
import fcntl
import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from ft.base import durable

TOUCH_EVERY_S = 3.0
# The first touches come faster, because nodes that start together wait to see each other's.
_FIRST_PAUSES_S = [0.5] * 10
LOOK_EVERY_S = 0.1
# A launcher is silent after this many looks without a touch, which take 12 s. We count looks and
# not seconds, so that a machine that was paused does not blame the others when it wakes up.
SILENT_LOOKS = 120
_REPLACED = "replaced"
_STOP = "stop"


class Presence:
    """This process's file. It exists until `close`.

    Args:
        folder: Where all launchers keep their files.
        kind: The suffix of the file's name, by which `others` selects.
        on_stop_request: Called once, on any thread, if this launcher is asked to stop.
    """

    def __init__(
        self, folder: Path, kind: str, on_stop_request: Callable[[], None] = lambda: None
    ) -> None:
        self.name = f"{uuid.uuid4().hex}.{kind}"
        self.was_replaced = False
        self.is_asked_to_stop = False
        self._on_stop_request = on_stop_request
        self._folder = folder.absolute()
        self._path = self._folder / self.name
        self._folder.mkdir(exist_ok=True)
        self._file = self._path.open("x")
        # Nobody else has the lock, because the others try it only once the record is there.
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record = {"format": 1, "host": socket.gethostname(), "pid": os.getpid()}
        record |= {"descriptor": self._file.fileno(), "mount": _mount_id(self._file)}
        self._file.write(json.dumps(record))
        self._file.flush()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_touching, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.look_for_stop_request()
        with contextlib.suppress(OSError):
            self._file.close()
        for path in self._path, self._folder / _REPLACED / self.name:
            with contextlib.suppress(OSError):
                path.unlink()

    def look_for_stop_request(self) -> None:
        with contextlib.suppress(OSError):
            if (
                not self.is_asked_to_stop
                and self.name.encode() in (self._folder / _STOP).read_bytes()
            ):
                self.is_asked_to_stop = True
                if not self._closed.is_set():
                    self._on_stop_request()

    def others(self, kind: str = "") -> list["OtherLauncher"]:
        """The other launchers of one kind, or of any, that have a file. Some may be dead."""
        return [each for each in _launchers_in(self._folder, kind) if each.name != self.name]

    def other(self, name: str) -> "OtherLauncher":
        return OtherLauncher(self._folder / name)

    def _keep_touching(self) -> None:
        for pause_s in itertools.chain(_FIRST_PAUSES_S, itertools.repeat(TOUCH_EVERY_S)):
            if self._closed.wait(pause_s):
                return
            self.look_for_stop_request()
            try:
                os.utime(self._path)
            except OSError:
                # That proves nothing yet: the whole folder may be away for a moment.
                with contextlib.suppress(OSError):
                    names = [file.name for file in (self._folder / _REPLACED).iterdir()]
                    self.was_replaced = self.name in names


class OtherLauncher:
    """What we know about the launcher of one file. Call `look` every `LOOK_EVERY_S`."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.description = "just starting"
        self.is_dead = False  # for certain
        self.is_alive = False  # for certain, but it may be frozen
        self._path = path
        self._touched_at: int | None = None
        self._looks_since_touch = 0

    @property
    def is_silent(self) -> bool:
        """Whether it has stopped touching its file, because it is either dead or frozen."""
        return self._looks_since_touch >= SILENT_LOOKS

    def look(self) -> None:
        try:
            # We open the file each time, because only that makes NFS fetch its time anew.
            with self._path.open() as file:
                self._look_at_time(file)
                self._look_at_lock(file)
        except FileNotFoundError:
            self.is_dead = True
            self.is_alive = False

    def remove(self) -> None:
        """Take its file away. If it is alive after all, it learns from this that it must stop."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_dead:
                self._path.unlink()
            else:
                (self._path.parent / _REPLACED).mkdir(exist_ok=True)
                self._path.rename(self._path.parent / _REPLACED / self.name)

    def _look_at_time(self, file: IO[str]) -> None:
        touched_at = os.fstat(file.fileno()).st_mtime_ns
        if self._touched_at in (None, touched_at):
            self._looks_since_touch += 1
        else:
            self._looks_since_touch = 0
            self.is_alive = True
        self._touched_at = touched_at

    def _look_at_lock(self, file: IO[str]) -> None:
        try:
            record = json.load(file)
            self.description = f"process {record['pid']} on {record['host']}"
            open_file = Path(f"/proc/{record['pid']}/fd/{record['descriptor']}")
            is_on_this_mount = record["mount"] == _mount_id(file)
        except (ValueError, KeyError, TypeError):
            return  # it is being written, or is damaged
        if _is_locked(file) or _is_same_file(open_file, self._path):
            self.is_alive = True
        elif is_on_this_mount:
            self.is_dead = True
            self.is_alive = False


def find_alive(launchers: Sequence[OtherLauncher]) -> OtherLauncher | None:
    """Return one of these launchers that is alive, or else remove them all."""
    unsure = launchers
    while unsure:
        for launcher in unsure:
            launcher.look()
            if launcher.is_alive:
                return launcher
        unsure = [launcher for launcher in unsure if not (launcher.is_dead or launcher.is_silent)]
        if unsure:
            time.sleep(LOOK_EVERY_S)
    for launcher in launchers:
        launcher.remove()
    return None


def ask_to_stop(folder: Path) -> list[OtherLauncher]:
    """Ask the launchers with a file in `folder` to stop, and return those that may be alive."""
    launchers = _launchers_in(folder)
    for launcher in launchers:
        launcher.look()
    launchers = [launcher for launcher in launchers if not launcher.is_dead]
    if launchers:
        durable.write(folder / _STOP, "".join(f"{launcher.name}\n" for launcher in launchers))
    return launchers


def machine_id() -> str:
    """Identifies the running kernel. Host names do not: containers have their own, or share one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _mount_id(file: IO[str]) -> str:
    """Two processes with the same value see each other's locks, on any file system."""
    return f"{machine_id()}:{os.fstat(file.fileno()).st_dev}"


def _launchers_in(folder: Path, kind: str = "") -> list[OtherLauncher]:
    # NFS and FUSE give a hidden name to a file that is deleted while it is open.
    files = folder.glob(f"*.{kind or '*'}")
    return [OtherLauncher(file) for file in files if not file.name.startswith(".")]


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
