"""Starting workers, and starting them again. Start with `agent`.

On this node:   crew, and the worker and child that each of its ranks is, from fork_server
Between nodes:  cluster goes from round to round by notes on a board; lookout watches the others
When one ends:  verdict names the culprit, and says who goes on
"""

from ft.launcher.agent import launch
from ft.launcher.config import LaunchConfig
from ft.launcher.fork_server import fork_now, preload, run_as_module
from ft.launcher.roll_call import roll_call
from ft.launcher.worker import exit_at_once, torchrun_rank

__all__ = [
    "LaunchConfig",
    "exit_at_once",
    "fork_now",
    "launch",
    "preload",
    "roll_call",
    "run_as_module",
    "torchrun_rank",
]
