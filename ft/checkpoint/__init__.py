"""One snapshot, three places: this node's RAM, another node's RAM, and storage.

Saving:     checkpointer, which drives memory, peer and storage; interval says when
Restoring:  restore picks the step and the place; reshard deals the rows out
The bytes:  state, shards, manifest
"""

from ft.checkpoint.checkpointer import Checkpointer
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.restore import Checkpoint, find_checkpoint, load_weights
from ft.checkpoint.state import Parts

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "Checkpointer",
    "Parts",
    "find_checkpoint",
    "load_weights",
]
