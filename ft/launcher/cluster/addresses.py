"""The address on which this node listens, and whether the other nodes can use it."""

import contextlib
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from ft.base.errors import InputError
from ft.launcher.config import LaunchConfig
from ft.records.presence import machine_id

LOOPBACK = "127.0.0.1"


class Host(NamedTuple):
    """Where a launcher listens."""

    node: str  # its name, for messages
    addr: str
    is_default: bool  # the address is that of the host name, as `launch.addr` is not set
    network: str  # two launchers share their loopback interface only if this is the same


def address(config: LaunchConfig) -> tuple[str, str]:
    """The address at which other nodes reach this one, and the interface that has it."""
    own = _own_addresses()
    for addr, interface in own.items():
        if interface == config.addr:
            return addr, interface
    default = LOOPBACK if config.node_range()[1] == 1 else socket.gethostname()
    name = config.addr or default
    try:
        addr = socket.gethostbyname(name)
    except OSError as error:
        raise InputError(f"cannot resolve {name}. {_advice()}") from error
    if is_loopback(addr):
        return addr, socket.if_indextoname(1)  # interface 1 is the loopback interface
    if addr not in own:
        raise InputError(f"launch.addr: {addr} is not an address of this node. {_advice()}")
    return addr, own[addr]


def is_loopback(addr: str) -> bool:
    return addr.startswith("127.")


def host(config: LaunchConfig) -> Host:
    network = machine_id()
    with contextlib.suppress(OSError):
        network += str(Path("/proc/self/ns/net").readlink())
    return Host(config.node or socket.gethostname(), address(config)[0], not config.addr, network)


def loopback_problem(ours: Host, theirs: Host) -> str | None:
    """Why these two launchers cannot reach each other, if one of them listens on loopback.

    Debian gives the host name the address 127.0.1.1. That is fine while all launchers are on one
    machine, so we can refuse it only once a launcher from another machine has come.
    """
    if ours.network == theirs.network:
        return None
    for listener, other in (theirs, ours), (ours, theirs):
        if is_loopback(listener.addr):
            source = "the address of its host name" if listener.is_default else "its launch.addr"
            return (
                f"node {listener.node} listens on {listener.addr}, {source}. That is a loopback "
                f"address, which node {other.node} cannot reach. {_advice(ours.node)}"
            )
    return None


def _advice(node: str = "") -> str:
    """Lists this node's interfaces. Give its name if other nodes will show the text too."""
    where = f"On node {node}" if node else "Here"
    choices = [
        f"launch.addr={interface} ({addr})"
        for addr, interface in _own_addresses().items()
        if not is_loopback(addr)
    ]
    return (
        "Set launch.addr on every node, to its address or to the name of the interface that "
        f"joins the nodes. {where} that can be: {', '.join(choices) or 'nothing but loopback'}"
    )


def _own_addresses() -> dict[str, str]:
    """The interface of each of this node's IPv4 addresses."""
    return {
        entry.address: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
