"""Describes how often a job fails and what its saves cost, from its hardware or a run's logs.

A tier is a place where checkpoints are kept. The nearest is the node's own RAM (`memory`), then
comes the next node's RAM (`peer`), and the farthest is storage (`disk`).
"""

import statistics
from dataclasses import dataclass, replace

from ft.base.errors import InputError
from ft.checkpoint.interval import TIERS
from ft.records.run_dir import RunDir
from ft.report.ledger import Ledger, Use
from ft.report.run_events import has_number

BYTES_PER_PARAMETER = 12  # the weight and Adam's two moments, in fp32


@dataclass(frozen=True)
class Tier:
    """What it costs to save to one tier, and to restore from it."""

    name: str
    stall_s: float  # how long each save stops training
    lag_s: float  # how long the save then goes on in the background, before it can be restored
    restore_s: float
    share: float = 1.0  # the share of failures after which this is the nearest tier that is left


@dataclass(frozen=True)
class Scenario:
    """Everything that the planner needs to know about a job."""

    mtbf_s: float  # the mean time between failures, of the whole job
    restart_s: float  # from a failure until the restore begins
    node_loss: float  # the share of failures that lose a node's RAM
    job_loss: float  # the share that also lose its peer's RAM; these count in `node_loss` too
    tiers: dict[str, Tier]

    def strategies(self) -> dict[str, list[Tier]]:
        """Return the tiers that each way of saving uses, nearest first.

        A strategy is left out if the scenario does not know the costs of all its tiers.
        """
        disk = self.tiers["disk"]
        # A blocking save stops training until the write has finished.
        strategies = {"blocking": [replace(disk, stall_s=disk.stall_s + disk.lag_s, lag_s=0)]}
        shares_by_strategy = {
            "async": {"disk": 1.0},
            "memory": {"memory": 1 - self.node_loss, "disk": self.node_loss},
            "peer": {
                "memory": 1 - self.node_loss,
                "peer": self.node_loss - self.job_loss,
                "disk": self.job_loss,
            },
        }
        for strategy, shares in shares_by_strategy.items():
            if all(name in self.tiers for name in shares):
                strategies[strategy] = self._tiers_with(shares)
        return strategies

    def _tiers_with(self, shares: dict[str, float]) -> list[Tier]:
        """Return the tiers that some failures need, each with its share of the failures."""
        needed = [replace(self.tiers[name], share=share) for name, share in shares.items() if share]
        nearest, *farther = needed
        # All tiers save the same snapshot, so the stall for taking it is counted only once.
        farther = [
            replace(tier, stall_s=max(tier.stall_s - nearest.stall_s, 0)) for tier in farther
        ]
        return [nearest, *farther]


@dataclass(frozen=True)
class Hardware:
    """A job's size and its bandwidths in bytes a second. The state is sharded over all the GPUs."""

    gpus: int
    parameters: float
    host: float  # between one GPU and its node's RAM
    network: float  # for one GPU's shard, to the next node
    storage: float  # for the whole job

    def tiers(self) -> dict[str, Tier]:
        """Estimate each tier's costs. Only the copy from the GPU into RAM stops training."""
        state_bytes = self.parameters * BYTES_PER_PARAMETER
        shard_bytes = state_bytes / self.gpus
        copy_s = shard_bytes / self.host
        lags = {"memory": 0, "peer": shard_bytes / self.network, "disk": state_bytes / self.storage}
        return {
            name: Tier(name, stall_s=copy_s, lag_s=lag_s, restore_s=copy_s + lag_s)
            for name, lag_s in lags.items()
        }


def measure(run: RunDir, mtbf_s: float | None, restart_s: float | None) -> Scenario:
    """Return the scenario that a run's logs show. `mtbf_s` and `restart_s` override the logs.

    The logs time each recovery as a whole. So the result's `restart_s` includes the restore, and
    each tier's `restore_s` is 0.
    """
    ledger = Ledger.of(run)
    tiers = _measure_tiers(ledger)
    if "disk" not in tiers:
        raise InputError(
            f"{run.path} has no save to storage yet, so its cost is unknown. "
            "The plan needs a checkpoint event of the tier disk, with cost_s and flush_s"
        )

    recoveries = ledger.recoveries()
    if not recoveries and (not mtbf_s or restart_s is None):
        raise InputError(f"{run.path} has recovered from no failure, so give --mtbf and --restart")
    failures = max(len(recoveries), 1)
    if not mtbf_s:
        running_s = ledger.wall_s - ledger.seconds[Use.DOWN] - ledger.seconds[Use.START_UP]
        mtbf_s = running_s / failures
    if restart_s is None:
        restart_s = statistics.fmean(recovery.seconds for recovery in recoveries)
    return Scenario(
        mtbf_s=mtbf_s,
        restart_s=restart_s,
        node_loss=sum(recovery.tier != "memory" for recovery in recoveries) / failures,
        job_loss=sum(recovery.tier == "disk" for recovery in recoveries) / failures,
        tiers=tiers,
    )


def _measure_tiers(ledger: Ledger) -> dict[str, Tier]:
    """Return the median costs of each tier that the run has saved to."""
    timed_saves = [
        row
        for row in ledger.events("checkpoint")
        if has_number(row, "cost_s") and has_number(row, "flush_s")
    ]
    tiers = {}
    for name in TIERS:
        saves = [row for row in timed_saves if row.get("tier") == name]
        if saves:
            stall_s = statistics.median(row["cost_s"] for row in saves)
            lag_s = statistics.median(row["flush_s"] for row in saves)
            tiers[name] = Tier(name, stall_s, lag_s, restore_s=0)
    return tiers
