"""Sharded checkpoints that any number of ranks can restore. Start with `checkpointer`."""

from ft.checkpoint.checkpointer import Checkpointer
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.state import Parts
from ft.checkpoint.storage import Storage

__all__ = ["CheckpointConfig", "Checkpointer", "Parts", "Storage"]
