"""Real launchers that come and go, while the run goes on."""

import shutil
import signal
import socket
import subprocess

import pytest
from node_jobs import RUNNING, causes, stop, training_on
from support import FTGPT, field, inject, saves

from ft import harness
from ft.records import jsonl

pytestmark = pytest.mark.job


def test_three_nodes_then_two_then_one_then_three(nodes, ends_as_if_undisturbed, tmp_path):
    settings = [*RUNNING, "launch.nnodes=1:3"]
    (a,) = nodes("a", *settings)
    training_on(a, "a")
    b, c = nodes("bc", *settings)
    training_on(c, "abc")
    for lost, name, rest in (a, "a", "bc"), (b, "b", "c"):
        lost.kill_all()
        shutil.rmtree(tmp_path / "ram" / name)
        training_on(c, rest)
        assert c.events("restore")[-1]["source"] == "peer"
    alone = c.events("start")[-1]["generation"]
    d, e = nodes("de", *settings)
    training_on(c, "cde")
    stop(c, d, e)

    assert causes(c.run) == ["was lost with node a", "was lost with node b"]
    steps = [row["step"] for row in jsonl.read(c.run.metrics_file) if row["generation"] >= alone]
    assert steps == list(range(steps[0], steps[-1] + 1))  # growing repeated no step
    assert not list(tmp_path.glob("ram/*/*"))
    ends_as_if_undisturbed(c.run)


def test_a_spare_stands_in_for_a_frozen_node_and_for_one_that_leaves(nodes, ends_as_if_undisturbed):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    settings = [*RUNNING, "launch.nnodes=2", f"launch.endpoint={endpoint}"]
    with subprocess.Popen([FTGPT, "store", endpoint], stdout=subprocess.PIPE) as store:
        try:
            assert endpoint.encode() in store.stdout.readline()
            a, b = nodes("ab", *settings)
            training_on(b, "ab")
            (s,) = nodes("s", *settings)
            s.wait_for("waiting", node="s", reason="spare")
            assert len(b.events("start")) == 1

            a.signal_all(signal.SIGSTOP)
            training_on(s, "bs")
            a.signal_all(signal.SIGCONT)
            a.wait_for("waiting", node="a", reason="spare")
            stop(b)
            training_on(s, "as")
            stop(s)
            assert a.wait() == 75, a.output()  # one is too few
        finally:
            store.terminate()
    assert causes(a.run) == ["was lost with node a"]
    assert field(a.run, "restore", "source") == ["peer", "peer"]
    assert field(a.run, "restore")[1] == field(a.run, "stop")[0]
    assert field(a.run, "stop") == saves(a.run, "disk")
    assert not list(a.run.path.glob("rendezvous/*"))
    ends_as_if_undisturbed(a.run)


def test_a_node_that_keeps_failing_and_then_a_straggler_are_left_out(nodes, run, tmp_path):
    settings = ["launch.nnodes=1:3", "launch.last_call=500", "launch.max_node_failures=2"]
    settings += ["watchdog.evict=true", "train.steps=60", "checkpoint.every=0"]
    settings += ["watchdog.timeout=auto"]

    def on_any_rank(*faults):  # a node's ranks change from group to group
        return inject(*[(kind, rank, step) for kind, step in faults for rank in range(3)])

    (a,) = nodes("a", *settings)
    (b,) = nodes("b", *settings, on_any_rank(("hang", 4), ("exception", 7)))
    (c,) = nodes("c", *settings, on_any_rank(("slow", 20)))
    for job in a, b, c:
        assert job.wait() == 0, job.output()
    undisturbed = run("train.steps=60", "launch.nproc=1", name="undisturbed").run
    assert harness.first_difference(undisturbed.path, a.run.path) is None
    assert [row["node"] for row in a.events("hang") + a.events("failure")] == ["b", "b"]
    assert field(a.run, "straggler", "node") == ["c"]
    groups = ["".join(sorted(w["node"] for w in row["workers"])) for row in a.events("start")]
    assert groups == ["abc", "abc", "ac", "a"]
    assert len(list(a.run.path.glob("logs/hang-*/*-stack.txt"))) == 3
    assert not list(tmp_path.glob("ram/*/*"))
