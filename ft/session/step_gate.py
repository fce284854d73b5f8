"""The step gate: a file with which a test holds the ranks before a step, and gives them faults.

The test writes the file, and the ranks read it before each step (`Injector.wait_at_gate`). Without
the gate, a small model would finish its run before a new node had even imported torch.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from ft.base import durable
from ft.records.run_dir import RunDir


@dataclass
class StepGate:
    """The content of the gate's file. Deleting the file lets the ranks run freely.

    Args:
        until: The last step that the ranks may begin.
        faults: Every `Fault` that the test has given to the ranks so far, as dicts.
        serial: Counts the writes. The ranks copy it into their `held` event, so the test knows
            which write they have read.
        pid: The process of the test. The ranks ignore the gate if that process has died.
    """

    until: int = 0
    faults: list[dict[str, Any]] = field(default_factory=list)
    serial: int = 0
    pid: int = field(default_factory=os.getpid)

    @staticmethod
    def path(run: RunDir) -> Path:
        return run.path / "injected" / "step-gate.json"

    def write(self, run: RunDir) -> None:
        """Show the present values to the ranks, under the next serial number."""
        self.serial += 1
        self.path(run).parent.mkdir(parents=True, exist_ok=True)
        durable.write(self.path(run), json.dumps(asdict(self)).encode(), flush=False)

    @classmethod
    def read(cls, run: RunDir) -> Self | None:
        """Return the run's gate, or None if there is no file or its writer has died."""
        try:
            gate = cls(**json.loads(cls.path(run).read_bytes()))
        except FileNotFoundError:
            return None
        return gate if psutil.pid_exists(gate.pid) else None
