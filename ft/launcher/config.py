from dataclasses import dataclass


@dataclass
class LaunchConfig:
    nproc: int | None = None  # ranks on this node; by default one for each GPU, or two on the CPU
    nnodes: str = "1"  # N, or MIN:MAX
    node: str | None = None  # this node's name in the logs; by default the host name
    addr: str | None = None  # where other nodes reach this one; by default the host name's address
    endpoint: str | None = None  # HOST:PORT of a TCP store to meet in; by default, run.dir
    last_call: float = 5.0  # seconds to wait for more nodes, once there are MIN
    timeout: float = 600.0  # seconds to wait while there are fewer
    max_restarts: int = 8  # in a row, with no new step or checkpoint between them
    max_node_failures: int = 3  # in an hour; then a node is left out, where the rest suffice
    time_limit: float | None = None  # seconds after which this node asks to stop
    grace: float = 60.0  # seconds that a stopping job gets to save

    def node_range(self) -> tuple[int, int]:
        least, _, most = self.nnodes.partition(":")
        return int(least), int(most or least)
