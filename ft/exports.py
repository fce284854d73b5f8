"""The names that `ft` exports. `ft/__init__.py` imports this module when one is first used."""

from ft import console, harness, launcher, pulse
from ft.checkpoint import (
    Checkpoint,
    CheckpointConfig,
    Checkpointer,
    Parts,
    Weights,
    find_checkpoint,
)
from ft.entry import run
from ft.errors import Exit, Fatal, InputError
from ft.launcher import LaunchConfig, launch
from ft.launcher.stop import StopRequest
from ft.optim.optimizer import Optimizer
from ft.optim.schedule import OptimConfig, learning_rate
from ft.parallel.elastic import ElasticConfig
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.parallel.rng import seed_all
from ft.parallel.sharding import ParallelConfig, inference, initialise, shard
from ft.records.generations import Generation
from ft.records.provenance import Code
from ft.records.run_dir import RunDir
from ft.records.wandb_mirror import WandbConfig
from ft.session import Session
from ft.spike import AuditConfig, Guard, SpikeConfig
from ft.standby import Standby
from ft.step import Step
from ft.testing.inject import Fault, Injector
from ft.watchdog import Stragglers, WatchdogConfig

__all__ = [
    "AuditConfig",
    "Checkpoint",
    "CheckpointConfig",
    "Checkpointer",
    "Code",
    "ElasticConfig",
    "Exit",
    "Fatal",
    "Fault",
    "Generation",
    "Gradients",
    "Group",
    "Guard",
    "Injector",
    "InputError",
    "LaunchConfig",
    "OptimConfig",
    "Optimizer",
    "ParallelConfig",
    "Parts",
    "RunDir",
    "Session",
    "SpikeConfig",
    "Standby",
    "Step",
    "StopRequest",
    "Stragglers",
    "WandbConfig",
    "WatchdogConfig",
    "Weights",
    "console",
    "find_checkpoint",
    "harness",
    "inference",
    "initialise",
    "launch",
    "launcher",
    "learning_rate",
    "pulse",
    "run",
    "seed_all",
    "shard",
]
