"""The c10d servers that this node runs."""

import socket

import torch.distributed as dist

from ft.parallel.group import allow_many_connections


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Split HOST:PORT."""
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def serve_store(addr: str, port: int = 0) -> dist.TCPStore:
    """Start a TCP store that listens only on `addr`. With port 0, the system picks a free port."""
    allow_many_connections()  # every rank, or every launcher, connects to it
    # We open the socket ourselves, because torch would listen on every interface.
    listener = socket.create_server((addr, port), backlog=socket.SOMAXCONN)
    addr, port = listener.getsockname()
    return dist.TCPStore(
        addr, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
