"""The store that the launchers share, in a folder and on a TCP server."""

import functools
import subprocess
import sys
import threading

import pytest
from support import private_namespace

from ft.launcher.cluster import network
from ft.launcher.cluster import store as store_module
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.store import Store, in_background


@pytest.fixture(params=["folder", "tcp"])
def open_store(request, tmp_path):
    """Each call opens the same store, as another node would."""
    if request.param == "folder":
        yield lambda: Store.in_folder(tmp_path)
    else:
        server = network.serve_store("127.0.0.1")
        yield lambda: Store.at_endpoint(f"127.0.0.1:{server.port}", "launch")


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
    assert len(list(tmp_path.iterdir())) <= 1


def test_of_many_that_replace_one_value_just_one_succeeds(tmp_path):
    FolderStore(tmp_path, 60).set("a/key", "old")
    attempts = [
        functools.partial(FolderStore(tmp_path, 60).compare_set, "a/key", "old", new)
        for new in "1234"
    ]
    found = set(at_the_same_time(attempts))
    assert found == {FolderStore(tmp_path, 60).get("a/key")} != {b"old"}


def test_a_call_to_a_frozen_server_times_out(monkeypatch):
    monkeypatch.setattr(store_module, "STORE_TIMEOUT_S", 0.1)
    thaw = threading.Event()
    store = Store(lambda prefix: thaw.wait(), endpoint="frozen:1")
    with pytest.raises(OSError, match="frozen:1: it does not answer"):
        store.read("key")
    thaw.set()


CONNECT_WITH_A_SILENT_NAME_SERVER = """
import multiprocessing, socket
from ft.launcher.cluster import network, store

def connect(ports):
    store.STORE_TIMEOUT_S = 0.5
    store.Store.at_endpoint(f"127.0.0.1:{ports.get()}", "launch").connect("0/store")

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


def test_a_lost_dns_answer_does_not_fail_a_connection(tmp_path):
    settings = tmp_path / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    own_network = private_namespace("--net", "ip link set lo up")
    own_resolver = private_namespace("--mount", f"mount --bind {settings} /etc/resolv.conf")
    program = [sys.executable, "-c", CONNECT_WITH_A_SILENT_NAME_SERVER]
    result = subprocess.run([*own_network, *own_resolver, *program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
