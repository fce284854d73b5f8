"""Which checkpoints a run has, and the order in which a restore tries them.

A `Candidate` is small: it has no manifest. So a restart sends only a line about each snapshot to
the other ranks, and the one manifest that it restores.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ft.checkpoint.format.manifest import SnapshotManifest
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.memory import Memory, is_peers_copy
from ft.checkpoint.tiers.storage import Storage
from ft.records.generations import Generation

STEPS_TO_REPEAT = 2
# For the second of those, a restart goes back to the snapshot before the newest, or by so many
# steps. A slot that a slow save to storage has held may be much older.
_NEAR_STEPS = 20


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


class Proof(NamedTuple):
    """How a restore can prove itself: by steps after it that were made before, and are repeated.

    The first of them shows a rank that had been miscalculating. The second shows a wrong update.
    """

    last_step: int  # the last that has a fingerprint
    audited_step: int  # the last that has passed an audit, even if that came before its update
    # If set, repeat the two steps up to this one, even from storage, however far back that is.
    must_reach: int | None = None

    @property
    def in_any_tier(self) -> bool:
        return self.must_reach is not None

    def is_too_new(self, candidate: Candidate) -> bool:
        last = self.last_step if self.must_reach is None else self.must_reach
        return candidate.step > last - STEPS_TO_REPEAT

    def is_unproven(self, candidate: Candidate) -> bool:
        """Whether neither an audit nor a repeated step would show that it is corrupt."""
        return self.audited_step < candidate.step == self.last_step and not candidate.problem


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
    """Put the nodes' slots together into snapshots."""
    copies: dict[tuple[int, int, int], dict[int, list[Copy]]]
    copies = collections.defaultdict(lambda: collections.defaultdict(list))
    for node, line in lines:
        copies[line.step, line.generation, line.shards][line.shard].append(Copy(node, line.slot))
    return [
        Candidate(step, generation, [by_shard[shard] for shard in range(shards)])
        for (step, generation, shards), by_shard in copies.items()
    ]


def take_copies(untried: list[Copy]) -> list[Copy]:
    """Take a shard's next copies to read: one from each node that made it, or else a peer's."""
    own = {copy.node: copy for copy in untried if not is_peers_copy(copy.slot)}
    taken = list(own.values()) or untried[:1]
    untried[:] = sorted(set(untried) - set(taken))
    return taken


def list_storage(storage: Storage, generation: Generation, is_outside: bool) -> Iterator[Candidate]:
    """Yield the valid checkpoints in storage, and those that are damaged or lost, newest first.

    Args:
        storage: Where to look.
        generation: Has the run and its history.
        is_outside: Whether the storage is a `checkpoint.dir`, which may be unmounted.
    """
    run = generation.run
    last_stored = run.progress().stored_step
    problem = None
    try:
        has_any = False
        for entry in storage.survey(run, generation.history):
            has_any = True
            yield Candidate(entry.step, problem=entry.problem)
        if last_stored and not has_any and not any(e.manifest for e in storage.entries()):
            if is_outside:
                storage.check_identity(run.environment()["run_id"])
            last_used = Storage.last_used_by(run).root
            problem = f"{storage.root} has none, but step {last_stored} was saved in {last_used}"
    except Unreachable:
        raise
    except OSError as error:
        problem = f"cannot list {storage.root}: {error}"
    if problem and last_stored:
        yield Candidate(last_stored, problem=problem)


def ends_the_listing(candidate: Candidate, at_most: float, proof: Proof | None) -> bool:
    """Return whether `choose` prefers this stored checkpoint to all older ones."""
    if candidate.copies or candidate.step > at_most:
        return False
    return not (proof and (proof.is_too_new(candidate) or proof.is_unproven(candidate)))


def choose(
    candidates: Iterable[Candidate], at_most: float = math.inf, proof: Proof | None = None
) -> list[Candidate]:
    """Return the order in which to try them: the newest first, and of one step, RAM first.

    A snapshot that lacks a shard is left out. With a `proof`, the newest may give way to an older
    one. On average that costs two steps for each failure, whatever the interval between saves.
    """
    usable = [each for each in candidates if each.step <= at_most and all(each.copies)]
    order = sorted(usable, key=lambda each: (each.step, each.generation), reverse=True)
    if not proof or any(each.step > proof.last_step for each in order):
        return order
    snapshots = [each for each in order if each.copies]
    recent = [each for each in snapshots if each.step >= proof.last_step - _NEAR_STEPS]
    near = order if proof.in_any_tier else snapshots[:2] + recent
    if not all(map(proof.is_too_new, near)):
        order.sort(key=proof.is_too_new)
    return sorted(order, key=proof.is_unproven)


def needs_storage(order: Sequence[Candidate], last_stored: int, proof: Proof | None = None) -> bool:
    """Return whether storage may have a better checkpoint than the first of these snapshots.

    If not, it is left alone. It may be slow or down, or be overloaded by all the other jobs that
    the same outage has restarted.
    """
    if not order or max(each.step for each in order) < last_stored:
        return True
    if not proof:
        return False
    return proof.is_unproven(order[0]) or (proof.in_any_tier and proof.is_too_new(order[0]))
