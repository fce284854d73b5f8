"""Finding the newest checkpoint that is complete in some tier, and loading it.

The search has two parts:

1. Look in the RAM of every node for the newest snapshot that has all of its shards. Each shard may
   come from the node that made it, or from its replica on a peer.
2. Try the later checkpoints in storage, newest first, unless the events show that it has none.

All ranks must choose the same step. So they share every listing and every read error, and when a
file is damaged they all fall back together. Storage that cannot be reached is not damaged: it stops
the run, since the checkpoint that we would pass over may be whole.

Each shard is read and verified by one rank, its *holder*. The holder keeps the bytes until they are
loaded, so what is loaded is exactly what passed the checksum.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ft.base.checksums import checksum
from ft.base.errors import Fatal, InputError
from ft.checkpoint import reshard
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Damaged, Manifest, SnapshotManifest
from ft.checkpoint.format.shards import Buffer
from ft.checkpoint.format.state import Parts, State
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.memory import Memory, is_replica
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import gather_slowly, lead_slowly
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.run_dir import RunDir


@dataclass
class Checkpoint:
    """What `find_checkpoint` found: a checkpoint that is read and verified, but not yet loaded.

    If `step` is 0 there was none, and the run starts from the beginning.

    Args:
        manifest: The checkpoint's manifest, or None if there was no checkpoint.
        source: The slowest tier that any shard came from: `memory`, `peer` or `disk`.
        holders: For each shard, the rank that has read it.
        held: The bytes of the shards that this rank has read, by shard number.
        slots: The names of the slots, on any node, that hold this snapshot in RAM.
        damaged: The steps in storage that were tried, and could not be read.
    """

    manifest: Manifest | SnapshotManifest | None = None
    source: str = ""
    holders: list[int] = field(default_factory=list)
    held: dict[int, Buffer] = field(default_factory=dict)
    slots: set[str] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)

    @property
    def step(self) -> int:
        """The step after which the checkpoint was taken, or 0 if there was none."""
        return self.manifest.step if self.manifest else 0

    def load(self, parts: Parts, group: Group, optional: Collection[str] = ()) -> None:
        """Fill `parts` from the checkpoint. Every rank must call this, once, and not at step 0.

        Args:
            parts: The objects to fill, under the names with which they were saved.
            group: The ranks. Their number may differ from that of the ranks that saved.
            optional: The names of parts that are left unchanged if the checkpoint lacks them.
                Such a part must have no tensors.
        """
        assert self.manifest
        saved_parts = {name.partition(".")[0] for name in self.manifest.values}
        missing = set(optional) - saved_parts
        state = State({name: part for name, part in parts.items() if name not in missing})
        _check_state_fits(self.manifest, state)
        reshard.load(state.tensors, self.holders, self.held, group, self.manifest.replicas)
        state.apply(self.manifest.values)
        self.held.clear()


def find_checkpoint(
    config: CheckpointConfig, generation: Generation, group: Group, at_most: float = math.inf
) -> Checkpoint:
    """Find the newest valid checkpoint in any tier, and read it. Every rank must call this.

    Raises Fatal if there were checkpoints but none is usable, unless `config.start_over` is set.
    Raises Unreachable if storage may have a later checkpoint than RAM, and does not answer.

    Args:
        config: Where the checkpoints are.
        generation: Its decision log says which checkpoints are still valid.
        group: The ranks.
        at_most: Ignore the checkpoints of later steps than this.
    """
    search = _Search(config, generation, group, at_most)
    found = Checkpoint()
    if config.memory_every:
        found = search.newest_in_ram() or found
    found = search.newest_in_storage(after=found.step) or found

    if search.problems and not found.step and not config.start_over:
        raise Fatal(
            f"no checkpoint is usable: {'; '.join(search.problems)}. "
            "To give the run's progress up, add checkpoint.start_over=true"
        )
    if group.rank == 0:
        _warn_of_losses(generation.run, search.problems, found.step)
    found.damaged = search.damaged_steps
    return found


def _warn_of_losses(run: RunDir, problems: Sequence[str], found_step: int) -> None:
    for problem in problems:
        run.warn(f"passing over a checkpoint: {problem}")
    saved_step = run.saved_step()
    if saved_step > found_step and _was_trained(run, saved_step):
        run.warn(
            f"step {saved_step} was saved, but is not whole in storage or in these nodes' memory; "
            f"starting again from step {found_step}"
        )


def _was_trained(run: RunDir, step: int) -> bool:
    """Return False if the metrics never reached `step`, so that an event about it is damaged."""
    logged = run.steps(since=step)
    return not logged or step in logged


class _Copy(NamedTuple):
    """One copy of one shard, in some node's RAM."""

    node: int
    slot: str
    manifest: SnapshotManifest


_RamSnapshot = list[list[_Copy]]  # for each shard of a snapshot, the copies that exist


class _Stored(NamedTuple):
    """A checkpoint in storage, in a form that can be sent to other ranks as JSON."""

    step: int
    manifest_json: str = ""
    problem: str = ""  # set if there is no readable manifest


class _Search:
    """One search through the tiers. `problems` and `damaged_steps` are the same on every rank."""

    def __init__(
        self, config: CheckpointConfig, generation: Generation, group: Group, at_most: float
    ) -> None:
        self._generation = generation
        self._group = group
        self._at_most = at_most
        self._memory = Memory(config, generation.run)
        self._storage = Storage.of(config, generation.run)
        self._has_own_storage = bool(config.dir)
        self.problems: list[str] = []
        self.damaged_steps: set[int] = set()

    def newest_in_ram(self) -> Checkpoint | None:
        """Read the newest snapshot that has a good copy of every shard."""
        snapshots = self._list_ram()
        for step, generation in sorted(snapshots, reverse=True):
            snapshot = snapshots[step, generation]
            has_every_shard = all(snapshot)
            if step <= self._at_most and has_every_shard:
                found = self._open_snapshot(snapshot)
                if found:
                    return found
        return None

    def _list_ram(self) -> dict[tuple[int, int], _RamSnapshot]:
        """Return the valid snapshots in the RAM of all nodes, by step and generation."""
        # A rank sees only its own node's RAM. One rank on each node lists it, and tells all.
        ours = self._memory.manifests() if self._group.leads_node else ({}, [])
        listings = self._group.gather(ours)

        snapshots: dict[tuple[int, int], _RamSnapshot] = {}
        for node, (manifests, problems) in zip(self._group.nodes, listings, strict=True):
            self.problems += problems
            for slot, text in manifests.items():
                manifest = SnapshotManifest.from_json(text)
                if not self._is_valid(manifest, slot):
                    continue
                key = (manifest.step, manifest.generation)
                if key not in snapshots:
                    snapshots[key] = [[] for _ in range(manifest.world_size)]
                snapshots[key][manifest.rank].append(_Copy(node, slot, manifest))
        return snapshots

    def _is_valid(self, manifest: SnapshotManifest, slot: str) -> bool:
        if not self._generation.descends_from(manifest.generation, manifest.token):
            return False  # a copy of this run folder made it
        decisions = self._generation.history
        where = self._memory.path / slot
        return decisions.is_valid_checkpoint(manifest.step, manifest.decisions, where)

    def _open_snapshot(self, snapshot: _RamSnapshot) -> Checkpoint | None:
        """Read each shard on the node that made it, and try its replica only if that fails."""
        found = Checkpoint(
            manifest=snapshot[0][0].manifest,
            source="memory",
            holders=[0] * len(snapshot),
            slots={copy.slot for copies in snapshot for copy in copies},
        )
        ranks_by_node = collections.defaultdict(list)
        for rank, node in enumerate(self._group.nodes):
            ranks_by_node[node].append(rank)

        untried = [sorted(copies, key=lambda copy: is_replica(copy.slot)) for copies in snapshot]
        missing = list(range(len(snapshot)))
        while missing:
            if any(not untried[shard] for shard in missing):
                return None
            readers = {}
            for shard in missing:
                copy = untried[shard].pop(0)
                # Spread a node's shards over its ranks. If the group is unchanged, each rank gets
                # the shard that it made, and nothing has to be sent.
                ranks = ranks_by_node[copy.node]
                found.holders[shard] = ranks[(shard - ranks[0]) % len(ranks)]
                readers[shard] = functools.partial(self._memory.read, copy.slot, copy.manifest)
                if is_replica(copy.slot):
                    found.source = "peer"
            missing = _read_shards(found, readers, self._group, self.problems)
        return found

    def newest_in_storage(self, after: int) -> Checkpoint | None:
        """Read the newest undamaged checkpoint in storage whose step is later than `after`."""
        # Rank 0 lists for all, since ranks that each listed storage could see different files.
        listing = lead_slowly(self._group, lambda: self._list_storage(after))
        for step, manifest_json, problem in listing:
            if step > self._at_most:
                continue
            if problem:
                self.problems.append(problem)
            else:
                manifest = Manifest.from_json(manifest_json)
                found = open_stored(manifest, self._storage, self._group, self.problems)
                if found:
                    return found
            self.damaged_steps.add(step)
        return None

    def _list_storage(self, after: int) -> list[_Stored]:
        """Return the valid or damaged checkpoints that are later than `after`, newest first."""
        run = self._generation.run
        storage = self._storage
        last_saved = max((event["step"] for event in run.key_disk_saves()), default=0)
        if after and after >= last_saved and not run.has_lost_events():
            # RAM has a step that is at least as new, so leave storage alone. It may be slow or
            # down, or overloaded by all the other jobs that the same outage restarted.
            return []

        try:
            entries = storage.survey(run, self._generation.history)
            if last_saved and not entries and not any(e.manifest for e in storage.entries()):
                if self._has_own_storage:
                    storage.check_identity(run.environment()["run_id"])
                # The checkpoints were deleted, or `checkpoint.dir` now points somewhere else.
                last_used = Storage.last_used_by(run).root
                problem = f"{storage.root} has none, but step {last_saved} was saved in {last_used}"
                return [_Stored(last_saved, problem=problem)]
        except Unreachable:
            raise
        except OSError as error:
            if not last_saved:
                return []
            return [_Stored(last_saved, problem=f"cannot list {storage.root}: {error}")]

        listing = []
        for entry in entries:
            if entry.step > after:
                manifest_json = entry.manifest.to_json() if entry.manifest else ""
                listing.append(_Stored(entry.step, manifest_json, entry.problem or ""))
        return listing


def open_stored(
    manifest: Manifest, storage: Storage, group: Group, problems: list[str]
) -> Checkpoint | None:
    """Read a stored checkpoint's shards, spread over the ranks. Every rank must call this.

    If any shard is damaged, this adds the reason to `problems` and returns None.
    """
    count = len(manifest.files)
    # Each shard is read by a rank that needs rows from it, so that few rows have to be sent.
    holders = [shard * group.size // count for shard in range(count)]
    found = Checkpoint(manifest=manifest, source="disk", holders=holders)
    readers = {
        shard: functools.partial(storage.read, manifest.step, file)
        for shard, file in enumerate(manifest.files)
    }
    failed = _read_shards(found, readers, group, problems)
    return None if failed else found


def _read_shards(
    found: Checkpoint,
    readers: Mapping[int, Callable[[], Buffer]],
    group: Group,
    problems: list[str],
) -> list[int]:
    """Read this rank's shards into `found.held`. Returns the shards that failed, on any rank."""

    def read_ours() -> list[tuple[int, str]]:
        our_failures = []
        for shard, read in readers.items():
            if found.holders[shard] == group.rank:
                try:
                    found.held[shard] = read()
                except Damaged as error:
                    our_failures.append((shard, str(error)))
        return our_failures

    failed = []
    # Every rank must learn of every failure, so that all fall back together.
    for failures in gather_slowly(group, read_ours):
        for shard, problem in failures:
            failed.append(shard)
            problems.append(problem)
    return failed


def _check_state_fits(manifest: Manifest | SnapshotManifest, state: State) -> None:
    """Raise InputError unless the checkpoint has just the tensors and values that `state` has."""
    what = f"the checkpoint of step {manifest.step}"
    if isinstance(manifest, Manifest):
        check_fit(manifest.tensors, state.describe(), what)
    elif manifest.layout != checksum(state.describe()):
        raise InputError(f"{what} does not fit this model: it has other tensors")
    saved_parts = {name.partition(".")[0] for name in manifest.values}
    parts_with_tensors = {name.partition(".")[0] for name in state.tensors}
    for part in sorted({name.partition(".")[0] for name in state.values} - saved_parts):
        if part not in parts_with_tensors:
            raise InputError(
                f"{what} does not fit this model: it has no {part}. Start a new run, or let this "
                f"one gain it: session.restore(state, optional={[part]})"
            )
    # The values are about to be replaced, so only their names must match.
    check_fit(dict.fromkeys(manifest.values, "set"), dict.fromkeys(state.values, "set"), what)


def check_fit(saved: Mapping[str, Any], wanted: Mapping[str, Any], what: str) -> None:
    """Raise an InputError that names the first entry in which `saved` and `wanted` differ."""
    for name in sorted({*saved, *wanted}):
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"{what} does not fit this model: {name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here"
            )
