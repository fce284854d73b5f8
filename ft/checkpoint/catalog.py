"""Which checkpoints a run has, and the order in which a restore tries them.

A `Candidate` is small: it has no manifest. So a restart sends only a line about each snapshot to
the other ranks, and the one manifest that it restores.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ft.checkpoint.format.manifest import SnapshotManifest
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.memory import Memory, is_replica
from ft.checkpoint.tiers.storage import Storage
from ft.records.generations import Generation


class SlotLine(NamedTuple):
    """What one node says of one complete slot in its RAM."""

    step: int
    generation: int
    shard: int
    shards: int
    slot: str


class Copy(NamedTuple):
    """Where one copy of a shard is, in RAM."""

    node: int
    slot: str


class Candidate(NamedTuple):
    """A checkpoint that is valid under the run's history, but has not been read yet."""

    step: int
    generation: int = 0  # of a snapshot
    copies: Sequence[Sequence[Copy]] = ()  # of each shard of a snapshot; none if it is in storage
    problem: str | None = None  # why it cannot be whole


def list_node(memory: Memory, generation: Generation) -> tuple[list[SlotLine], list[str]]:
    """Return this node's valid slots, and a problem for each manifest that is damaged."""
    manifests, problems = memory.manifests()

    def is_valid(slot: str, manifest: SnapshotManifest) -> bool:
        if not generation.descends_from(manifest.generation, manifest.token):
            return False  # a copy of this run folder made it
        where = memory.path / slot
        return generation.history.is_valid_checkpoint(manifest.step, manifest.decisions, where)

    lines = [
        SlotLine(manifest.step, manifest.generation, manifest.rank, manifest.world_size, slot)
        for slot, manifest in manifests.items()
        if is_valid(slot, manifest)
    ]
    return lines, problems


def snapshots_in(lines: Iterable[tuple[int, SlotLine]]) -> list[Candidate]:
    """Put the nodes' slots together into snapshots. A shard's own copy comes before its replica."""
    copies: dict[tuple[int, int, int], dict[int, list[Copy]]]
    copies = collections.defaultdict(lambda: collections.defaultdict(list))
    for node, line in sorted(lines, key=lambda pair: is_replica(pair[1].slot)):
        copies[line.step, line.generation, line.shards][line.shard].append(Copy(node, line.slot))
    return [
        Candidate(step, generation, [by_shard[shard] for shard in range(shards)])
        for (step, generation, shards), by_shard in copies.items()
    ]


def list_storage(storage: Storage, generation: Generation, is_outside: bool) -> list[Candidate]:
    """Return the valid checkpoints in storage, and those that are damaged or lost.

    Args:
        storage: Where to look.
        generation: Has the run and its history.
        is_outside: Whether the storage is a `checkpoint.dir`, which may be unmounted.
    """
    run = generation.run
    last_stored = run.progress().stored_step
    try:
        entries = storage.survey(run, generation.history)
        if last_stored and not entries and not any(e.manifest for e in storage.entries()):
            if is_outside:
                storage.check_identity(run.environment()["run_id"])
            last_used = Storage.last_used_by(run).root
            problem = f"{storage.root} has none, but step {last_stored} was saved in {last_used}"
            return [Candidate(last_stored, problem=problem)]
    except Unreachable:
        raise
    except OSError as error:
        problem = f"cannot list {storage.root}: {error}"
        return [Candidate(last_stored, problem=problem)] if last_stored else []
    return [Candidate(entry.step, problem=entry.problem) for entry in entries]


def choose(candidates: Iterable[Candidate], at_most: float = math.inf) -> list[Candidate]:
    """Return the order in which to try them: the newest first, and of one step, RAM first.

    A snapshot that lacks a shard is left out.
    """
    usable = [each for each in candidates if each.step <= at_most and all(each.copies)]
    return sorted(usable, key=lambda each: (each.step, each.generation), reverse=True)


def needs_storage(order: Sequence[Candidate], last_stored: int) -> bool:
    """Return whether storage may have a later step than the first of these snapshots.

    If not, it is left alone. It may be slow or down, or be overloaded by all the other jobs that
    the same outage has restarted.
    """
    return not order or order[0].step < last_stored
