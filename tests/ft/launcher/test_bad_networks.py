"""Real launchers in network namespaces, on a network that is cut, or wrong, or half broken."""

import json
import os
import shutil
import subprocess
import uuid

import pytest
from node_jobs import RUNNING, causes, stop, training_on
from support import TRAIN, field

pytestmark = pytest.mark.job


@pytest.fixture
def network():
    """Three namespaces on a bridge in a fourth. Yields a way to run `ip`, and their prefix."""
    prefix = f"ftgpt-{uuid.uuid4().hex[:8]}-"

    def ip(space, command):
        subprocess.run(["ip", "-n", prefix + space, *command.split()], check=True)

    add = ["ip", "netns", "add"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*add, prefix + "hub"]).returncode:
        pytest.skip("needs root and `ip netns`, to make a network that can be cut")
    try:
        ip("hub", "link add switch up type bridge")
        for number, name in enumerate("abc", start=1):
            subprocess.run([*add, prefix + name], check=True)
            ip("hub", f"link add to-{name} type veth peer name eth0 netns {prefix}{name}")
            ip("hub", f"link set to-{name} master switch up")
            ip(name, f"addr add 10.0.0.{number}/24 dev eth0")
            ip(name, "link set eth0 up")
            ip(name, "link set lo up")
        yield ip, prefix
    finally:
        for name in "hub", *"abc":
            subprocess.run(["ip", "netns", "delete", prefix + name])


def test_a_node_behind_a_partition_is_left_out_until_it_heals(
    network, nodes, ends_as_if_undisturbed
):
    ip, prefix = network
    a, b, c = (
        nodes(
            name,
            *(*RUNNING, "launch.nnodes=1:3", f"launch.addr=10.0.0.{number}"),
            command=["ip", "netns", "exec", prefix + name, *TRAIN],
        )[0]
        for number, name in enumerate("abc", start=1)
    )
    training_on(c, "abc")
    for name, rest in ("a", "bc"), ("c", "b"):  # first the node of rank 0; it still sees run.dir
        ip("hub", f"link set to-{name} nomaster")
        training_on(c, rest)
        assert c.events("restore")[-1]["source"] == "peer"
        c.wait_for("waiting", node=name, reason="cut off")
    for name in "ac":
        ip("hub", f"link set to-{name} master switch")
    training_on(c, "abc")
    stop(a, b, c)
    assert causes(c.run) == ["was cut off with node a", "was cut off with node c"]
    ends_as_if_undisturbed(c.run)


def inside(prefix, name, *command):
    return ["ip", "netns", "exec", prefix + name, *command]


def test_a_node_that_drops_large_packets_is_found_even_if_its_pings_get_through(
    network, nodes, ends_as_if_undisturbed
):
    if not shutil.which("nft"):
        pytest.skip("needs nftables, to drop packets")
    _, prefix = network

    def nft(commands):
        subprocess.run(inside(prefix, "b", "nft", commands), check=True)

    # The address is given by its interface, as the advice about a loopback address says.
    settings = [*RUNNING, "launch.nnodes=2:3", "launch.addr=eth0", "launch.last_call=500"]
    settings += ["watchdog.timeout=6", "launch.max_restarts=30"]
    a, b, c = (nodes(name, *settings, command=inside(prefix, name, *TRAIN))[0] for name in "abc")
    training_on(c, "abc")
    (members,) = c.run.path.glob("rendezvous/*/0/members")
    _signature, listed = members.read_text().split(" ", 1)
    ports = ", ".join(str(node[3]) for node in json.loads(listed)["value"])

    nft("add table ip t; add chain ip t in { type filter hook input priority 0; }")
    nft("add rule ip t in iifname eth0 meta length > 1000 drop")
    c.wait_for("waiting", node="b", reason="cut off")
    training_on(c, "ac")
    assert causes(c.run) == [
        "was cut off with node b: small packets get through, but large ones do not"
    ]

    # Now only the ranks' traffic is hurt, as with a GPU or a fabric that the pings do not use.
    nft(f"insert rule ip t in tcp sport {{ {ports} }} accept")
    nft(f"insert rule ip t in tcp dport {{ {ports} }} accept")
    c.wait_for("waiting", node="b", reason="unfit")
    training_on(c, "ac")
    assert any("Trying without" in text for text in field(c.run, "warning", "message"))
    stop(a, b, c)
    ends_as_if_undisturbed(c.run)


def test_a_loopback_address_and_then_a_second_group_are_refused(
    network, nodes, ends_as_if_undisturbed
):
    _, prefix = network
    # Each node finds its own store at this endpoint, so each forms a group of its own.
    settings = [*RUNNING, "launch.nnodes=1:2", "launch.last_call=0.1", "checkpoint.every=3"]
    settings += ["launch.endpoint=127.0.0.1:29400"]
    (a,) = nodes("a", *settings, "launch.addr=eth0", command=inside(prefix, "a", *TRAIN))
    training_on(a, "a")

    (b,) = nodes("b", *settings, "launch.addr=127.0.1.1", command=inside(prefix, "b", *TRAIN))
    assert b.wait() == 2
    assert "node b listens on 127.0.1.1" in b.output()
    assert "launch.addr=eth0 (10.0.0.2)" in b.output()

    (b,) = nodes("b", *settings, "launch.addr=eth0", command=inside(prefix, "b", *TRAIN))
    a.wait_until(lambda: 2 in (a.process.poll(), b.process.poll()), "one group to give way")
    loser, winner, name = (a, b, "b") if a.process.poll() else (b, a, "a")
    assert "two groups of nodes are training" in loser.output()
    training_on(winner, name)
    stop(winner)
    ends_as_if_undisturbed(winner.run)
