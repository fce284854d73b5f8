from dataclasses import dataclass


@dataclass
class LaunchConfig:
    nproc: int | None = None  # ranks on this node; by default one for each GPU, or two on the CPU
    nnodes: str = "1"  # N, or MIN:MAX
    node: str | None = None  # this node's name in the logs; by default the host name
    addr: str | None = None  # where other nodes reach this one; by default the host name's address
    max_restarts: int = 8  # in a row, with no new step or checkpoint between them
    timeout: float = 600.0  # seconds to wait in a collective, or for enough nodes
    grace: float = 60.0  # seconds that a stopping job gets to save

    def node_range(self) -> tuple[int, int]:
        least, _, most = self.nnodes.partition(":")
        return int(least), int(most or least)
