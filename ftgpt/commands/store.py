"""`ftgpt store`: serves the TCP store in which launchers meet.

When no launcher serves the store, the job can survive the loss of any node.
"""

import argparse
import signal

from ft import InputError
from ft.entry import config_checks
from ft.entry.entry import status_of
from ft.launcher.cluster import network


def serve(endpoint: str) -> int:
    """Serve the store until this process is asked to stop."""
    if not config_checks.is_endpoint(endpoint):
        raise InputError(f"the endpoint must be HOST:PORT, not {endpoint!r}")
    host, port = network.split_endpoint(endpoint)
    try:
        store = network.serve_store(host, port)
    except OSError as error:
        raise InputError(f"cannot listen on {endpoint}: {error.strerror}") from error
    try:
        print(f"serving launch.endpoint={host}:{store.port}", flush=True)
        while True:
            signal.pause()
    except KeyboardInterrupt:
        return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Only a job's own launchers can steer it through this store."
    )
    parser.add_argument("endpoint", help="HOST:PORT, as the nodes' launch.endpoint has it")
    endpoint = parser.parse_args().endpoint
    return status_of(lambda: serve(endpoint))
