"""Fault tolerance for a PyTorch training loop. It knows nothing of GPTs, text or Hydra.

A loop needs `run`, `Session` and `Step`, and the config classes. The other exported names are the
parts that a session is made of.

entry, session  from a function to running ranks, and what the function calls
step            what it calls within a step; step_means has the step's loss and metrics
standby         what a waiting worker runs, so that a restart need not compile
parallel        the same bits on any number of ranks
optim           AdamW, Muon, the schedule, and the state of stock optimizers
checkpoint      saving to RAM, a peer and storage, and restoring
launcher        starting workers, and starting them again
watchdog        noticing a hung or slow rank
spike           undoing a loss spike, and catching a rank that miscalculates
records         what a run keeps in its folder
testing         injected faults, and chaos trials
goodput         what failures cost

The exported names are in `exports`, which is imported on first use. It imports torch, which takes
seconds, and a command that only reads a run's logs should not wait for that.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ft.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Python calls this for a name that the package does not have yet (PEP 562)."""
        if name.isidentifier() and importlib.util.find_spec(f"ft.{name}"):
            return importlib.import_module(f"ft.{name}")
        exports = importlib.import_module("ft.exports")
        if name != "__all__" and name not in exports.__all__:
            raise AttributeError(f"module 'ft' has no attribute {name!r}")
        globals()[name] = getattr(exports, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*importlib.import_module("ft.exports").__all__, *globals()})
