"""The names that `ft` exports. `ft/__init__.py` imports this module when one is first used."""

from ft import harness, pulse
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.weights import Weights
from ft.entry import run
from ft.errors import Exit, Fatal, InputError
from ft.launcher.config import LaunchConfig
from ft.optim.optimizer import Optimizer
from ft.optim.schedule import OptimConfig, learning_rate
from ft.parallel.elastic import ElasticConfig
from ft.parallel.rng import seed_all
from ft.parallel.sharding import ParallelConfig
from ft.records.run_dir import RunDir
from ft.records.wandb_mirror import WandbConfig
from ft.session import Session
from ft.spike.config import AuditConfig, SpikeConfig
from ft.standby import Standby
from ft.step import Step
from ft.testing.inject import Fault
from ft.watchdog.config import WatchdogConfig

__all__ = [
    "AuditConfig",
    "CheckpointConfig",
    "ElasticConfig",
    "Exit",
    "Fatal",
    "Fault",
    "InputError",
    "LaunchConfig",
    "OptimConfig",
    "Optimizer",
    "ParallelConfig",
    "RunDir",
    "Session",
    "SpikeConfig",
    "Standby",
    "Step",
    "WandbConfig",
    "WatchdogConfig",
    "Weights",
    "harness",
    "learning_rate",
    "pulse",
    "run",
    "seed_all",
]
