"""Fault tolerance for a PyTorch training loop. It knows nothing of GPTs, text or Hydra.

A loop needs `run`, `Session`, `Step` and the config classes. Each package below imports only those
on later lines:

chaos, planner           trials under random faults; what failures will cost
harness                  starting and comparing runs, for tests
report                   where a run is, and what its failures have cost
entry                    from a training function to running ranks
session                  what that function calls
launcher, guard, optim   starting workers again; undoing spikes and miscalculations; optimizers
checkpoint               saving to RAM, a peer and storage, and restoring
parallel, watchdog       the same bits on any number of ranks; noticing a hung rank
records                  what a run keeps in its folder
base                     errors, files and retries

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
