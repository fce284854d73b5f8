"""Who gets a run folder, also where `flock` is local to a node. A launcher is a `RunDir` here."""

import contextlib
import errno
import fcntl
import os
import shutil
import threading

import pytest

import ft
from ft.base import durable
from ft.base.errors import Stopped
from ft.launcher.cluster import addresses, election
from ft.launcher.cluster.election import elect_first_node
from ft.launcher.cluster.tcp_store import in_background
from ft.parallel.group import interface_variables
from ft.records import presence, run_lock

CONFIG = ft.LaunchConfig(nnodes="1:4", addr="127.0.0.1")


@pytest.fixture
def apart(monkeypatch):
    """Each launcher is on a machine of its own, and sees no other's lock. Time runs faster."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(presence, "_mount_id", lambda _: os.urandom(8).hex())
    monkeypatch.setattr(presence, "_is_same_file", lambda *_: False)
    monkeypatch.setattr(presence, "_FIRST_PAUSES_S", [])
    monkeypatch.setattr(presence, "TOUCH_EVERY_S", 0.01)
    monkeypatch.setattr(presence, "LOOK_EVERY_S", 0.01)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def join(folder, stack, config=CONFIG, **settings):
    """Returns whether this launcher is the first, and its `RunDir`."""
    run = ft.RunDir(folder)
    with elect_first_node(config, run, settings, stack) as is_first:
        return is_first, run


def freeze(run):
    """Stop the touches of a launcher's file. Returns a function that lets them go on."""
    own = run_lock.presence_in(run)
    own._closed.set()

    def thaw():
        own._closed = threading.Event()
        in_background(own._keep_touching)

    return thaw


def kill(run):
    freeze(run)
    run_lock.presence_in(run)._file.close()


def test_of_launchers_that_start_together_just_one_is_the_first(apart, tmp_path, stack):
    futures = [in_background(lambda: join(tmp_path, stack, seed=0)) for _ in range(4)]
    firsts, runs = zip(*(future.result() for future in futures), strict=True)
    assert sorted(firsts) == [False, False, False, True]
    assert len({election.launch_id(run) for run in runs}) == 1
    with pytest.raises(ft.InputError, match="seed is 1 here, and 0"):
        join(tmp_path, stack, seed=1)


@pytest.mark.parametrize(("one", "other"), [(False, False), (False, True), (True, False)])
def test_a_second_job_is_refused(apart, tmp_path, stack, one, other):
    stack.enter_context(run_lock.hold(ft.RunDir(tmp_path), shared=one))
    with pytest.raises(ft.InputError, match=rf"already running \(process {os.getpid()} on"):
        stack.enter_context(run_lock.hold(ft.RunDir(tmp_path), shared=other))
    assert len(list(tmp_path.glob("launchers/*"))) == 1


def test_a_job_that_was_taken_for_dead_stops_when_it_wakes_up(apart, tmp_path, stack):
    _, sleeper = join(tmp_path, stack)
    thaw = freeze(sleeper)
    is_first, successor = join(tmp_path, stack)
    assert is_first
    assert election.launch_id(successor) != election.launch_id(sleeper)
    thaw()
    with pytest.raises(Stopped, match="another launch has taken over"):
        while True:
            run_lock.check_not_replaced(sleeper)
    run_lock.check_not_replaced(successor)


def test_a_launcher_that_was_killed_on_this_machine_is_not_waited_for(tmp_path, stack, monkeypatch):
    _, killed = join(tmp_path, stack)
    kill(killed)
    monkeypatch.setattr(presence.time, "sleep", lambda _: pytest.fail("it waited"))
    is_first, _ = join(tmp_path, stack)
    assert is_first
    assert len(list(tmp_path.glob("launchers/*"))) == 1


def test_a_first_launcher_that_freezes_is_replaced_and_can_write_no_more(
    tmp_path, stack, monkeypatch
):
    monkeypatch.setattr(presence, "LOOK_EVERY_S", 0.001)
    frozen = ft.RunDir(tmp_path)

    def take_over():
        with elect_first_node(CONFIG, ft.RunDir(tmp_path), {}, stack) as is_first:
            assert is_first
            durable.write(frozen.config_file, b"the successor's")

    with pytest.raises(Stopped, match="this one was frozen"):  # noqa: SIM117
        with elect_first_node(CONFIG, frozen, {}, stack):
            freeze(frozen)
            in_background(take_over).result()
            durable.write(frozen.config_file, b"too late")
    assert frozen.config_file.read_bytes() == b"the successor's"


@pytest.mark.parametrize(
    ("module", "call", "action"),
    [(os, "link", "make hard links"), (os, "replace", "rename"), (fcntl, "flock", "lock")],
)
def test_a_run_dir_that_lacks_a_call_is_refused_by_name(run, monkeypatch, module, call, action):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(module, call, unsupported)
    outcome = run(status=2)
    assert f"run.dir={outcome.run.path} cannot {action}" in outcome.output
    assert [path.name for path in outcome.run.path.iterdir()] == ["logs"]


def test_a_checkpoint_dir_without_hard_links_is_refused_by_name(run, tmp_path, monkeypatch):
    def link(source, target, link=os.link):
        if "bucket" in str(target):
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        link(source, target)

    (bucket := tmp_path / "bucket").mkdir()
    monkeypatch.setattr(os, "link", link)
    output = run(f"checkpoint.dir={bucket}", status=2).output
    assert f"checkpoint.dir={bucket} cannot make hard links" in output
    assert not list(bucket.iterdir())


def test_the_host_names_loopback_address_is_refused_only_across_machines(
    tmp_path, stack, monkeypatch
):
    monkeypatch.setattr(addresses.socket, "gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr(addresses, "_own_addresses", lambda: {"10.0.0.2": "eth1"})
    _, first = join(tmp_path, stack, ft.LaunchConfig(nnodes="3", node="a"))
    join(tmp_path, stack, ft.LaunchConfig(nnodes="3", node="b"))
    election.check_nobody_was_refused(first)

    monkeypatch.setattr(addresses, "machine_id", lambda: "another machine")
    message = r"a listens on 127.0.1.1, the address of its host name.*node c.*launch.addr=eth1"
    with pytest.raises(ft.InputError, match=message):
        join(tmp_path, stack, ft.LaunchConfig(nnodes="3", node="c"))
    with pytest.raises(ft.InputError, match=message):
        election.check_nobody_was_refused(first)
    assert addresses.address(ft.LaunchConfig(nnodes="3", addr="eth1")) == ("10.0.0.2", "eth1")


def test_nccl_gets_the_interfaces_exact_name_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    expected = {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "=eth1"}
    assert interface_variables("eth1") == expected


@pytest.mark.parametrize("began", ["with another secret", "under the last release"])
def test_a_term_that_others_began_is_passed_over_once_they_have_ended(tmp_path, stack, began):
    with contextlib.ExitStack() as theirs:
        join(tmp_path, theirs)
        if began == "with another secret":
            shutil.rmtree(tmp_path / "secret")
        else:
            (tmp_path / "election/1/first").rename(tmp_path / "election/1/first@1")
        with pytest.raises(ft.InputError, match="Stop them first"):
            join(tmp_path, theirs)
    assert [join(tmp_path, stack)[0] for _ in "ab"] == [True, False]
