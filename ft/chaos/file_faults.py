"""The faults that damage or delete a checkpoint's files, or keep a save from being written."""

import collections
import json
import math
import random
from pathlib import Path

import psutil

from ft.chaos.local_cluster import LocalCluster
from ft.chaos.outcome import FiredFault
from ft.checkpoint.catalog import STEPS_TO_REPEAT
from ft.checkpoint.storage_writer import writer_of
from ft.checkpoint.tiers.storage import Storage
from ft.records import jsonl


def _run_until_saved(cluster: LocalCluster, tier: str, times: int = 1) -> int:
    """Train until the job has saved to `tier` this many times. Return the last saved step."""
    cluster.run_until(lambda: len(cluster.recent_events("checkpoint", tier=tier)) >= times)
    return cluster.recent_events("checkpoint", tier=tier)[-1]["step"]


def _was_reported(cluster: LocalCluster, text: str) -> bool:
    """Return whether a warning or a failure has mentioned `text` since this fault began."""
    rows = cluster.recent_events("warning", "failure")
    return any(text in (row.get("message") or row["cause"]) for row in rows)


def _snapshot_to_restore(cluster: LocalCluster, tier: str, rank: int) -> list[Path]:
    """Return the manifests of a rank's shard in the snapshot that a restart would try first.

    There are several if the rank's node has several replicas.
    """
    pattern = "*/own-*.json" if tier == "memory" else "*/replica-*.json"
    paths = collections.defaultdict(list)
    for node in [cluster.node_of(rank)] if tier == "memory" else cluster.live:
        for path in cluster.ram(node).glob(pattern):
            manifest = json.loads(path.read_text())
            if manifest["rank"] == rank % manifest["world_size"]:
                paths[manifest["step"]].append(path)
    old_enough = [step for step in paths if step + STEPS_TO_REPEAT < cluster.next_step()]
    return paths[max(old_enough, default=min(paths))]


def _damage(path: Path, rng: random.Random) -> None:
    """Cut the file short, or flip one of its bits."""
    content = bytearray(path.read_bytes())
    if rng.random() < 0.5:
        del content[rng.randrange(len(content)) :]
    else:
        content[rng.randrange(len(content))] ^= 0x80
    path.write_bytes(content)


def break_file(tier: str, cluster: LocalCluster, rng: random.Random, *, delete: bool) -> FiredFault:
    """Damage or delete the file of a tier that a restore needs, and kill a rank to force a restore.

    The faster tiers are emptied, so that the restore must try the broken file. The job must then
    report that file by name.
    """
    rank = cluster.random_rank(rng)
    node = cluster.node_of(rank)
    # An intact checkpoint must remain in storage. Without one, the job is right to give up.
    step = _run_until_saved(cluster, "disk", times=2 if tier == "disk" else 1)
    if tier == "disk":
        storage = Storage.last_used_by(cluster.run)
        files = storage.manifest(step).files
        name = rng.choice([files[rank % len(files)].name, "manifest.json"])
        paths = [Path(storage.where(step, name))]
        cluster.erase_ram(*cluster.live)
    else:
        cluster.run_to(cluster.next_step())  # so that the snapshots in RAM are the newest saves
        _run_until_saved(cluster, tier, times=2)
        paths = _snapshot_to_restore(cluster, tier, rank)
        # Never delete a snapshot's manifest: the snapshot would look unfinished, not damaged.
        if delete or rng.random() < 0.7:
            paths = [path.with_suffix(".safetensors") for path in paths]
        if tier == "peer":
            for own_file in cluster.ram(node).glob("*/own-*"):
                own_file.unlink()

    for path in paths:
        if delete:
            path.unlink()
        else:
            _damage(path, rng)
    is_manifest = paths[0].name == "manifest.json"
    fired = FiredFault("the manifest" if is_manifest else f"rank {rank}'s file")
    cluster.kill_worker(rank)
    cluster.wait_until_held()
    cluster.run_until(lambda: any(_was_reported(cluster, str(path)) for path in paths))
    return fired


def fill_disk(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Limit the size of a rank's files, so that its next save fails midway, as on a full disk."""
    step = _run_until_saved(cluster, "disk")
    files = Storage.last_used_by(cluster.run).manifest(step).files
    shard = rng.randrange(len(files))
    shard_size = files[shard].size
    rank = writer_of(shard, len(files), len(cluster.workers()))
    if rank == 0 and 2 * jsonl.size(cluster.run.events_file) > shard_size:
        return _block_next_save(cluster)  # the limit would keep the events from us too
    worker = cluster.live[cluster.node_of(rank)].worker(rank)
    soft_limit, hard_limit = worker.rlimit(psutil.RLIMIT_FSIZE)
    fired = FiredFault(f"rank {rank}")
    worker.rlimit(psutil.RLIMIT_FSIZE, (shard_size - 1, hard_limit))
    cluster.run_until(lambda: _was_reported(cluster, "File too large"))
    if worker.is_running():
        worker.rlimit(psutil.RLIMIT_FSIZE, (soft_limit, hard_limit))
    return fired


def _block_next_save(cluster: LocalCluster) -> FiredFault:
    """Put a file where the folder of the next checkpoint belongs."""
    every = cluster.settings.disk_every
    step = math.ceil(cluster.next_step() / every) * every
    blocker = Path(Storage.last_used_by(cluster.run).where(step))
    blocker.touch()
    fired = FiredFault("all ranks")
    cluster.run_until(lambda: _was_reported(cluster, str(blocker)))
    blocker.unlink()
    return fired
