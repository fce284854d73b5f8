"""The figures of known jobs, which are the defaults of `ftgpt plan`."""

from dataclasses import dataclass

from ft.planner.scenario import Hardware, Scenario
from ft.planner.traffic import Cluster

# The mean time between failures of one GPU. Llama 3 had 419 failures in 54 days on 16,384 GPUs.
LLAMA3_GPU_MTBF_S = 54 * 86400 / 419 * 16384


@dataclass(frozen=True)
class Job:
    """A job, in the units of the command line. Each field has a flag with the same name."""

    gpus: float
    params: float
    host: float  # GB/s from one GPU to its node's RAM
    network: float  # GB/s for one GPU's shard to the next node
    storage: float  # GB/s for the whole job
    restart: float  # seconds from a failure until the restore begins
    node_loss: float  # as in `Scenario`
    job_loss: float  # as in `Scenario`
    node_gpus: float = 8

    def cluster(self) -> Cluster:
        node_gpus = round(min(self.node_gpus, self.gpus))
        return Cluster(round(self.gpus), node_gpus, self.params, self.network * 1e9)

    def scenario(self, mtbf_s: float | None) -> Scenario:
        """Return the job's scenario. Without `mtbf_s`, each GPU fails as often as Llama 3's did."""
        hardware = Hardware(
            gpus=round(self.gpus),
            parameters=self.params,
            host=self.host * 1e9,
            network=self.network * 1e9,
            storage=self.storage * 1e9,
        )
        return Scenario(
            mtbf_s=mtbf_s or LLAMA3_GPU_MTBF_S / self.gpus,
            restart_s=self.restart,
            node_loss=self.node_loss,
            job_loss=self.job_loss,
            tiers=hardware.tiers(),
        )

    def describe(self) -> str:
        return (
            f"{self.gpus:,.0f} GPUs, {self.params / 1e9:,g}B parameters; "
            f"{self.host:g} GB/s to RAM and {self.network:g} to a peer for each GPU, "
            f"{self.storage:,g} to storage"
        )


PRESETS = {
    # Meta has published the GPUs, the parameters and the storage. The rest is our assumption.
    "llama3": Job(
        gpus=16384,
        params=405e9,
        host=10,
        network=5,
        storage=2000,
        restart=600,
        node_loss=0.7,
        job_loss=0.05,
    ),
}
