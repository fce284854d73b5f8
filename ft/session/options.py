"""The settings of a run that `ft` itself reads: the arguments of `ft.run`, as plain data."""

import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import xxhash

from ft.base import credentials
from ft.base.faults import Fault
from ft.checkpoint.config import CheckpointConfig
from ft.guard.config import AuditConfig, SpikeConfig
from ft.launcher.config import LaunchConfig
from ft.parallel.config import ParallelConfig
from ft.records.history import Decision, History, Settings, Wish, flatten
from ft.records.wandb_config import WandbConfig
from ft.session.elastic import ElasticConfig
from ft.watchdog.config import WatchdogConfig

# The groups of settings, by the name that they have in config.yaml and in `Options`.
GROUPS: dict[str, type] = {
    "parallel": ParallelConfig,
    "launch": LaunchConfig,
    "watchdog": WatchdogConfig,
    "spike": SpikeConfig,
    "audit": AuditConfig,
    "checkpoint": CheckpointConfig,
    "wandb": WandbConfig,
}
_NO_DECISIONS = ("parallel.zero", "parallel.transport", "parallel.replicas")
_DECIDE_A_STEPS_TIME = ("train.threads", "parallel.", "checkpoint.dir", "settings.")


def replicas_as_decision(config: dict[str, Any]) -> Settings:
    """Only under FSDP's own sum do the replicas change the bits."""
    parallel = config["parallel"]
    is_native = parallel["reduce"] == "native"
    return {"parallel.replicas": parallel.get("replicas", 1)} if is_native else {}


@dataclass
class Options:
    """One launch's settings. A copy goes to every worker."""

    run_dir: str
    seed: int
    device: str
    threads: int
    profile: list[int] | None
    parallel: ParallelConfig
    launch: LaunchConfig
    watchdog: WatchdogConfig
    spike: SpikeConfig
    audit: AuditConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    inject: list[Fault]
    settings: Settings = field(default_factory=dict)
    stop_at: int | None = None  # the last step of this launch
    libraries: tuple[str, ...] = ()  # besides torch and NumPy, whose versions decide the bits
    elastic: ElasticConfig = field(default_factory=ElasticConfig)
    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    device_type: str = field(init=False)  # `cpu` or `cuda`: what the launcher has made of `device`

    def config(self) -> dict[str, Any]:
        """The content of config.yaml. It has no credentials."""
        return {
            "seed": self.seed,
            "run": {"dir": self.run_dir},
            "train": {"device": self.device, "threads": self.threads, "profile": self.profile},
            **{name: asdict(getattr(self, name)) for name in GROUPS},
            "inject": [asdict(fault) for fault in self.inject],
            "settings": credentials.hide(self.settings),
        }

    def decision_settings(self, config: dict[str, Any]) -> Settings:
        """The settings in `config` that change the bits, and may change when the run resumes."""
        # An older config.yaml lacks the newer keys. These values keep the old behaviour.
        parallel = flatten({"parallel": asdict(ParallelConfig(sum_group=1)) | config["parallel"]})
        return {
            "train.threads": config["train"]["threads"],
            **{k: value for k, value in parallel.items() if k not in _NO_DECISIONS},
            **replicas_as_decision(config),
            **config["settings"],
        }

    def planned_changes(self, history: History, first: Settings) -> list[Decision]:
        """The changes of settings that the run has planned. A loop of one's own needs none."""
        return []

    def workload(self, processor: str) -> str:
        """A hash of what decides a step's duration. The watchdog learns timeouts for each one."""
        timed = {k: value for k, value in flatten(self.config()).items() if self.affects_time(k)}
        return xxhash.xxh3_64_hexdigest(repr((timed, processor)).encode())

    def affects_time(self, key: str) -> bool:
        return key.startswith(_DECIDE_A_STEPS_TIME)

    def compiles(self) -> bool:
        return self.parallel.compiles_blocks(torch.device(self.device_type))

    def wish(self, world_size: int) -> Wish:
        """What this launch asks of the run's history, if it has `world_size` ranks."""
        batch_follows = world_size if self.elastic.batch == "per_rank" else None
        settings = self.decision_settings(self.config())
        return Wish(settings, None, batch_follows, self.elastic.ranks, self.spike.rule())

    def wants_standbys(self) -> bool:
        if self.launch.standby == "auto":
            return self.parallel.compiles(torch.device(self.device_type))
        return bool(self.launch.standby)
