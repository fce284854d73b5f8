"""The store that the launchers share, in a folder and on a TCP server."""

import functools
import subprocess
import sys
import threading

import pytest
from support import private_namespace

from ft.launcher.cluster import network, tcp_store
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import Store
from ft.launcher.cluster.tcp_store import TcpStore, in_background


@pytest.fixture(params=["folder", "tcp"])
def open_store(request, tmp_path):
    """Each call opens the same store, as another node with that run folder would."""
    server = network.serve_store("127.0.0.1")

    def open_store(run_folder=tmp_path):
        backend = FolderStore(tmp_path / "store")
        if request.param == "tcp":
            backend = TcpStore(f"127.0.0.1:{server.port}", "launch")
        return Store(backend, Signer(run_folder), "launch")

    return open_store


def at_the_same_time(calls):
    futures = [in_background(call) for call in calls]
    return [future.result() for future in futures]


def test_of_many_equal_writes_just_one_is_the_first(open_store):
    stores = [open_store() for _ in range(4)]
    assert stores[0].read("0/plan") is None
    writes = [functools.partial(store.write_once, "0/plan", []) for store in stores]
    assert sorted(at_the_same_time(writes)) == [False, False, False, True]
    assert [store.read("0/plan") for store in stores] == [[]] * 4


def test_values_that_many_add_at_once_are_all_read(open_store):
    stores = [open_store() for _ in range(8)]
    assert stores[0].read_added("0/reports") == []
    at_the_same_time(
        functools.partial(store.add, "0/reports", [n, "a\nb"]) for n, store in enumerate(stores)
    )
    assert sorted(stores[0].read_added("0/reports")) == [[n, "a\nb"] for n in range(8)]
    assert stores[0].read_added("1/reports") == []


def test_an_overwritten_key_has_its_last_value_and_adds_no_files(open_store, tmp_path):
    writer = open_store()
    reader = open_store()
    for number in range(20):
        writer.overwrite("heartbeat", number)
        assert reader.read("heartbeat") == number
    assert len(list(tmp_path.glob("store/*"))) <= 1


def test_a_process_without_the_run_folder_can_neither_join_nor_steer(open_store, tmp_path):
    (tmp_path / "other").mkdir()
    ours, stranger = open_store(), open_store(tmp_path / "other")
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0
    ours.add("0/arrived", "a")
    stranger.add("0/arrived", "x")
    assert ours.read_added("0/arrived") == ["a"]

    ours.write_once("0/ended", True)
    stranger.write_once("0/plan", {})
    stranger._backend.write_once("1/ended", stranger._backend.read("0/ended"))
    for key in "0/plan", "1/ended":
        with pytest.raises(OSError, match="not written by a launcher of this job"):
            ours.read(key)


def test_a_call_to_a_frozen_server_times_out(monkeypatch):
    monkeypatch.setattr(tcp_store, "CALL_TIMEOUT_S", 0.1)
    thaw = threading.Event()
    monkeypatch.setattr(TcpStore, "connect", lambda _: thaw.wait())
    with pytest.raises(OSError, match="frozen:1: it does not answer"):
        TcpStore("frozen:1", "launch").read("key")
    thaw.set()


CONNECT_WITH_A_SILENT_NAME_SERVER = """
import multiprocessing, socket
from ft.launcher.cluster import network, tcp_store

def connect(ports):
    tcp_store.CALL_TIMEOUT_S = 0.5
    tcp_store.TcpStore(f"127.0.0.1:{ports.get()}", "launch").connect()

name_server = socket.socket(type=socket.SOCK_DGRAM)
name_server.bind(("127.0.0.1", 53))
ports = multiprocessing.SimpleQueue()
client = multiprocessing.Process(target=connect, args=[ports])
client.start()  # first, since a process looks no name up again once a lookup has failed
server = network.serve_store("127.0.0.1")
ports.put(server.port)
client.join()
raise SystemExit(client.exitcode)
"""


@pytest.mark.job
def test_a_lost_dns_answer_does_not_fail_a_connection(tmp_path):
    settings = tmp_path / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    own_network = private_namespace("--net", "ip link set lo up")
    own_resolver = private_namespace("--mount", f"mount --bind {settings} /etc/resolv.conf")
    program = [sys.executable, "-c", CONNECT_WITH_A_SILENT_NAME_SERVER]
    result = subprocess.run([*own_network, *own_resolver, *program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
