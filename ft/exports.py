"""The names that `ft` exports. `ft/__init__.py` imports this module when one is first used."""

from ft import harness, pulse
from ft.base.errors import Exit, Fatal, InputError
from ft.base.faults import Fault
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.weights import Weights
from ft.entry.own_loop import run
from ft.guard.config import AuditConfig, SpikeConfig
from ft.launcher.config import LaunchConfig
from ft.optim.optimizer import Optimizer
from ft.optim.schedule import OptimConfig, learning_rate
from ft.parallel.config import ParallelConfig
from ft.parallel.rng import seed_all
from ft.records.run_dir import RunDir
from ft.records.wandb_config import WandbConfig
from ft.session.batches import Batches
from ft.session.elastic import ElasticConfig
from ft.session.session import Session
from ft.session.standby import Standby
from ft.session.step import Step
from ft.watchdog.config import WatchdogConfig

__all__ = [
    "AuditConfig",
    "Batches",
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
