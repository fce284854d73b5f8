"""Picks the first of the launchers that share a run folder. That one prepares the folder.

The election needs no lock, so it holds where `flock` is local to a node, and a launcher that
freezes cannot hold up the others. Each attempt has a number, its *term*. Only the highest counts:

    election/N/first      the launcher that prepares the folder
    election/N/staging/   where that launcher's files lie until they get their names
    election/N/launch     what it has prepared, or `ABANDONED`
    election/N/members/   an empty file for each launcher that has joined this launch
    election/N/refusal    why a launcher could not join, if the members must change launch.addr

The first value that is written to a key stays. A launcher begins the next term if the first one has
died or frozen before it was done, or if no member is alive. `presence` tells which are.
"""

import contextlib
import functools
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ft.base import durable
from ft.base.errors import InputError, Stopped
from ft.launcher.cluster import addresses
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import NotSigned, Store
from ft.launcher.config import LaunchConfig
from ft.records import landmark, presence, run_lock
from ft.records.presence import Presence
from ft.records.run_dir import RunDir

# Raise this when the keys in `rounds` or their values change. Launchers that differ in it would not
# understand each other, so it is compared like a setting.
_PROTOCOL = {"the launcher's protocol version": 7}
ABANDONED = "abandoned"


class _Term:
    """The files of one term."""

    def __init__(self, run: RunDir, number: int) -> None:
        self.number = number
        self.folder = run.path / "election" / str(number)
        self.launch_id = ""  # once this launcher is a member
        self._run = run

    @functools.cached_property
    def keys(self) -> Store:
        return Store(FolderStore(self.folder), Signer(self._run.path), f"election {self.number}")

    @classmethod
    def all(cls, run: RunDir) -> list["_Term"]:
        """The terms that have a folder, oldest first, or else the first term."""
        numbers = [int(path.name) for path in run.path.glob("election/*") if path.name.isdigit()]
        return [cls(run, number) for number in sorted(numbers or [1])]

    def is_current(self) -> bool:
        return self.all(self._run)[-1].number == self.number

    def is_foreign(self) -> bool:
        """Whether a launcher of an earlier release, or with another secret, has begun this term."""
        has_begun = (self.folder / "staging").exists()  # it is made after the key `first`
        try:
            return self.keys.read("first") is None and has_begun
        except NotSigned:
            return True

    def add_member(self, me: Presence) -> None:
        landmark.make_folder(self.folder / "members")
        (self.folder / "members" / me.name).touch()

    def remove_member(self, me: Presence) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "members" / me.name).unlink()

    def has_live_member(self, me: Presence) -> bool:
        members = [me.other(file.name) for file in self.folder.glob("members/*")]
        return presence.find_alive(members) is not None


_joined: dict[RunDir, _Term] = {}


@contextlib.contextmanager
def elect_first_node(
    config: LaunchConfig, run: RunDir, settings: dict[str, Any], until: contextlib.ExitStack
) -> Iterator[bool]:
    """Yield whether this launcher is the first. The others wait while the first is in the block.

    Args:
        config: The number of nodes, and how long to wait for the first.
        run: The run folder that the launchers share.
        settings: What must be the same on all nodes, or their ranks would compute different things.
        until: This launcher counts as alive until this stack closes.

    Raises:
        InputError: The first launcher has other settings, or cannot be reached on loopback.
        Stopped: This launcher was the first, but froze, and another has taken its place.
    """
    if config.node_range()[1] == 1:
        yield True
        return
    if not run_lock.presence_in(run):
        until.enter_context(run_lock.hold(run, shared=True))
    me = run_lock.presence_in(run)
    assert me
    settings = _PROTOCOL | settings
    host = addresses.host(config)
    ours: dict[str, Any] = {"id": uuid.uuid4().hex, "settings": settings, "host": host}

    term, theirs = _find_term(run, me, config.timeout)
    until.callback(term.remove_member, me)
    if theirs:
        _check_same_settings(settings, theirs["settings"], run)
        _check_reachable(host, addresses.Host(*theirs["host"]), term, run)
    term.launch_id = (theirs or ours)["id"]
    _joined[run] = term
    until.callback(_joined.pop, run, None)
    if theirs:
        yield False
    else:
        with _preparing(term, ours, run):
            yield True


def launch_id(run: RunDir) -> str:
    """The id that all live launchers share. It keeps their keys apart from an earlier launch's."""
    return _joined[run].launch_id


def check_still_current(run: RunDir) -> None:
    """Raise Stopped if a later launch has begun, because it missed that this launcher is alive."""
    if _Term.all(run)[-1].number > _joined[run].number:
        raise Stopped(f"another launch has taken over {run.path}")


def check_nobody_was_refused(run: RunDir) -> None:
    """Raise InputError if a node could not join because this launch listens on loopback."""
    if refusal := _joined[run].keys.read("refusal"):
        raise InputError(refusal)


def _find_term(run: RunDir, me: Presence, timeout_s: float) -> tuple[_Term, dict[str, Any] | None]:
    """Become a member of a term. Returns it, and its launch, or None if we must prepare that."""
    deadline = time.monotonic() + timeout_s
    while True:
        term = _Term.all(run)[-1]
        launch = None
        # A file vanishes if the first launcher of a later term removes this one. We look again.
        with contextlib.suppress(FileNotFoundError):
            if term.is_foreign():
                if term.has_live_member(me):
                    raise InputError(
                        f"the launchers of {run.path} have another release of ftgpt, or its "
                        "secret/ was replaced. Stop them first"
                    )
                term = _Term(run, term.number + 1)
            if not term.keys.write_once("first", me.name):
                launch = _wait_for_launch(term, me, deadline)
                if launch == ABANDONED or not term.has_live_member(me):
                    launch = None
                    term = _Term(run, term.number + 1)
                    if not term.keys.write_once("first", me.name):
                        continue
            if not launch:
                (term.folder / "staging").mkdir()
            term.add_member(me)
            if term.is_current():
                return term, launch


def _wait_for_launch(term: _Term, me: Presence, deadline: float) -> Any:
    """Wait while the term's first launcher prepares the folder. Give it up if it falls silent."""
    first = me.other(term.keys.read("first") or "gone")
    while (launch := term.keys.read("launch")) is None:
        first.look()
        if first.is_dead or first.is_silent or not term.is_current():
            term.keys.write_once("launch", ABANDONED)
        elif time.monotonic() > deadline:
            raise Stopped(f"{first.description} is still preparing the run. Raise launch.timeout")
        else:
            time.sleep(presence.LOOK_EVERY_S)
    return launch


@contextlib.contextmanager
def _preparing(term: _Term, launch: dict[str, Any], run: RunDir) -> Iterator[None]:
    """Let the block prepare the folder, and then let the other launchers in."""
    # This removes the earlier `staging` too. So if a launcher has frozen there, it cannot replace
    # our config.yaml when it wakes up.
    for earlier in _Term.all(run):
        if earlier.number < term.number:
            _remove(earlier.folder)
    for leftover in run.path.glob("rendezvous/*"):
        if term.is_current():  # checked after the listing, so this is no later launch's
            shutil.rmtree(leftover, ignore_errors=True)

    replaced = Stopped(f"another node has prepared {run.path}, because this one was frozen")
    try:
        with durable.staging(run.path, term.folder / "staging"):
            yield
    except Exception as error:
        if not term.is_current():
            raise replaced from error
        with contextlib.suppress(OSError):
            term.keys.write_once("launch", ABANDONED)
        raise
    if not (term.keys.write_once("launch", launch) and term.is_current()):
        raise replaced


def _remove(term_folder: Path) -> None:
    shutil.rmtree(term_folder, ignore_errors=True)
    if (term_folder / "staging").exists():  # its launcher has just added a file
        shutil.rmtree(term_folder / "staging")


def _check_same_settings(ours: dict[str, Any], theirs: dict[str, Any], run: RunDir) -> None:
    for key, value in theirs.items():
        if ours.get(key) != value:
            raise InputError(
                f"{key} is {ours.get(key)} here, and {value} on the nodes that "
                f"are running {run.path}"
            )


def _check_reachable(ours: addresses.Host, first: addresses.Host, term: _Term, run: RunDir) -> None:
    problem = addresses.loopback_problem(ours, first)
    if not problem:
        return
    if addresses.is_loopback(first.addr):  # then the running nodes must hear of it too
        run.warn(problem)
        term.keys.write_once("refusal", problem)
    raise InputError(problem)
