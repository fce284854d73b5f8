"""Starting workers, and starting them again. Start with `agent`."""

from ft.launcher.agent import launch
from ft.launcher.child import preload
from ft.launcher.config import LaunchConfig
from ft.launcher.rendezvous import roll_call
from ft.launcher.worker import exit_at_once, torchrun_rank

__all__ = ["LaunchConfig", "exit_at_once", "launch", "preload", "roll_call", "torchrun_rank"]
