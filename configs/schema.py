"""The config's keys, types and defaults. Each package defines its own part."""

from dataclasses import dataclass, field
from typing import Any

from data import DataConfig
from ft import (
    AuditConfig,
    CheckpointConfig,
    ElasticConfig,
    Fault,
    InputError,
    LaunchConfig,
    OptimConfig,
    ParallelConfig,
    SpikeConfig,
    WandbConfig,
    WatchdogConfig,
)
from ft.parallel.config import NEW_RUNS_SUM_GROUP
from gpt import GPTConfig, ModelConfig, architectures


@dataclass
class RunConfig:
    dir: str = "runs/default"
    init_from: str | None = None  # the initial weights: a run, one of its checkpoints, or hf:NAME
    keep_optimizer: bool = False  # whether to take that run's moments too


@dataclass
class TrainConfig:
    steps: int = 1000
    global_batch: int = 16  # sequences in a step
    micro_batch: int = 8  # sequences in one pass on one rank
    threads: int = 1  # for each rank
    device: str = "auto"  # or cpu, or cuda
    profile: list[int] | None = None  # the first and the last step to trace
    stop_at: int | None = None  # the last step of this launch
    z_loss: float = 0.0  # the weight of the squared log-sum-exp of the logits


@dataclass
class EvalConfig:
    every: int = 250  # steps; the last step is evaluated too; 0 turns evaluation off
    sequences: int = 256
    sample_tokens: int = 200  # of the text that is sampled at the end


@dataclass
class Config:
    """The whole config of `ftgpt train`. docs/configuration.md explains every key."""

    seed: int = 0
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=GPTConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    parallel: ParallelConfig = field(
        default_factory=lambda: ParallelConfig(sum_group=NEW_RUNS_SUM_GROUP)
    )
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    watchdog: WatchdogConfig = field(default_factory=WatchdogConfig)
    elastic: ElasticConfig = field(default_factory=ElasticConfig)
    spike: SpikeConfig = field(default_factory=SpikeConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    inject: list[Fault] = field(default_factory=list)
    audit: AuditConfig = field(default_factory=AuditConfig)
    stages: list[Any] = field(default_factory=list)  # see ft/records/stages.py


def defaults_for(values: dict[str, Any]) -> Config:
    """The defaults, with the model keys of the architecture that these values name."""
    arch = str(values.get("model", {}).get("arch", ModelConfig.arch))
    known = architectures()
    if arch not in known:
        raise InputError(f"model.arch must be one of {', '.join(known)}, not {arch!r}")
    return Config(model=known[arch]())
