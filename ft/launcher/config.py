"""The launcher's settings: the `launch.*` keys."""

from dataclasses import dataclass


@dataclass
class LaunchConfig:
    """How many nodes a job has, how they meet, and when they give up. Times are in seconds.

    Args:
        nproc: The number of ranks on this node. By default one for each GPU, or two on the CPU.
        nnodes: The number of nodes, as "N" or "MIN:MAX".
        node: This node's name in the logs. By default the host name.
        addr: Where other nodes reach this one: an address, a host name or the name of a network
            interface. By default the host name's address.
        endpoint: The HOST:PORT of a TCP store in which the nodes meet. By default they meet in the
            run folder.
        last_call: How long to wait for more nodes once there are MIN.
        timeout: How long to wait while there are fewer than MIN, or the run folder cannot be used.
        max_restarts: Give up after this many restarts with no new step or checkpoint between them.
        max_node_failures: Leave a node out after it has failed this often in an hour, if the other
            nodes are enough.
        time_limit: This node asks to stop after this long.
        grace: How long a job that is stopping gets to save.
        standby: Whether to keep a warmed-up process waiting for each rank of this node, where there
            is room for it. `auto` does if the model is compiled.
        on_event: A shell command that gets each incident, milestone and end, as JSON on its input.
        on_event_timeout: How long that command may take.
        health_check: A shell command that must pass before this node joins, and after it is blamed.
        health_check_timeout: How long that command may take.
    """

    nproc: int | None = None
    nnodes: str = "1"
    node: str | None = None
    addr: str | None = None
    endpoint: str | None = None
    last_call: float = 5.0
    timeout: float = 600.0
    max_restarts: int = 8
    max_node_failures: int = 3
    time_limit: float | None = None
    grace: float = 60.0
    standby: bool | str = "auto"
    on_event: str | None = None
    on_event_timeout: float = 60.0
    health_check: str | None = None
    health_check_timeout: float = 300.0

    def node_range(self) -> tuple[int, int]:
        """The smallest and the largest number of nodes."""
        min_nodes, _, max_nodes = self.nnodes.partition(":")
        return int(min_nodes), int(max_nodes or min_nodes)
