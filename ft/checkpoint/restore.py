"""Finding the newest checkpoint that is complete in some tier, and loading it.

Rank 0 chooses from the `catalog`, and tells the others one candidate at a time. All ranks share
every read error, so when a file is damaged they all fall back together. Storage that cannot be
reached is not damaged: it stops the run, since the checkpoint that we would pass over may be whole.

Each shard is read and verified by one rank, its *holder*, or under HSDP by one in each replica. The
holder keeps the bytes until they are loaded, so what is loaded is exactly what passed the checksum.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ft.base.checksums import checksum
from ft.base.errors import Fatal, InputError
from ft.checkpoint import catalog, reshard
from ft.checkpoint.catalog import Candidate, Copy, Proof, SlotLine
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Damaged, Manifest, SnapshotManifest
from ft.checkpoint.format.shards import Buffer
from ft.checkpoint.format.state import Parts, State
from ft.checkpoint.tiers.memory import Memory, is_peers_copy
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import gather_slowly, lead_slowly
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.run_dir import RunDir

_UNDO = "Undo that change, or start a new run"


@dataclass
class Checkpoint:
    """What `find_checkpoint` found: a checkpoint that is read and verified, but not yet loaded.

    If `step` is 0 there was none, and the run starts from the beginning.

    Args:
        manifest: The checkpoint's manifest, or None if there was no checkpoint.
        source: The slowest tier that any shard came from: `memory`, `peer` or `disk`.
        holders: For each shard, the ranks that have read it.
        held: The bytes of the shards that this rank has read, by shard number.
        slots: The names of the slots, on any node, that hold this snapshot in RAM.
        damaged: The steps in storage that were tried, and could not be read.
        passed_over: The newest step that gave way to this one for the sake of a `Proof`, or 0.
    """

    manifest: Manifest | SnapshotManifest | None = None
    source: str = ""
    holders: list[list[int]] = field(default_factory=list)
    held: dict[int, Buffer] = field(default_factory=dict)
    slots: set[str] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)
    passed_over: int = 0

    @property
    def step(self) -> int:
        """The step after which the checkpoint was taken, or 0 if there was none."""
        return self.manifest.step if self.manifest else 0

    def value(self, name: str, default: Any) -> Any:
        """Return one of the saved values that are not tensors, such as `stream.position`."""
        return self.manifest.values.get(name, default) if self.manifest else default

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
        reshard.load(state.tensors, self.holders, self.held, group)
        state.apply(self.manifest.values)
        self.held.clear()


def find_checkpoint(
    config: CheckpointConfig,
    generation: Generation,
    group: Group,
    at_most: float = math.inf,
    proof: Proof | None = None,
) -> Checkpoint:
    """Find the newest valid checkpoint in any tier, and read it. Every rank must call this.

    Raises Fatal if there were checkpoints but none is usable, unless `config.start_over` is set.
    Raises Unreachable if storage may have a later checkpoint than RAM, and does not answer.

    Args:
        config: Where the checkpoints are.
        generation: Its decision log says which checkpoints are still valid.
        group: The ranks.
        at_most: Ignore the checkpoints of later steps than this.
        proof: If given, prefer a checkpoint after which some steps are repeated.
    """
    search = Search(config, generation, group)
    snapshots = search.snapshots() if config.memory_every else []
    found = search.first_whole(snapshots, at_most, proof) or Checkpoint()
    if search.problems and not found.step and not config.start_over:
        raise Fatal(
            f"no checkpoint is usable: {'; '.join(search.problems)}. "
            "To give the run's progress up, add checkpoint.start_over=true"
        )
    found.damaged = search.damaged_steps
    if proof:
        found.passed_over = group.lead(lambda: search.newest_untried(after=found.step))
    if group.rank == 0:
        _warn_of_losses(generation.run, search.problems, found)
    return found


def _warn_of_losses(run: RunDir, problems: Sequence[str], found: Checkpoint) -> None:
    for problem in problems:
        run.warn(f"passing over a checkpoint: {problem}")
    saved_step = run.saved_step()
    if saved_step > max(found.step, found.passed_over) and _was_trained(run, saved_step):
        run.warn(
            f"step {saved_step} was saved, but is not whole in storage or in these nodes' memory; "
            f"starting again from step {found.step}"
        )


def _was_trained(run: RunDir, step: int) -> bool:
    """Return False if the metrics never reached `step`, so that an event about it is damaged."""
    logged = run.steps(since=step)
    return not logged or step in logged


class Search:
    """One search through the tiers. `problems` and `damaged_steps` are the same on every rank."""

    def __init__(self, config: CheckpointConfig, generation: Generation, group: Group) -> None:
        self._config = config
        self._generation = generation
        self._group = group
        self._memory = Memory(config, generation.run)
        self._storage = Storage.of(config, generation.run)
        self._listing: Iterator[Candidate] | None = None  # on rank 0, once it needs storage
        self.stored: list[Candidate] = []  # those that the listing has given so far
        self._untried: list[Candidate] = []  # on rank 0
        self.problems: list[str] = []
        self.damaged_steps: set[int] = set()

    def snapshots(self) -> list[Candidate]:
        """Return the valid snapshots in the RAM of all nodes."""

        def list_ours() -> tuple[list[SlotLine], list[str]]:
            # A rank sees only its own node's RAM. One rank on each node lists it.
            is_listing = self._group.leads_node
            return catalog.list_node(self._memory, self._generation) if is_listing else ([], [])

        lines = []
        listings = gather_slowly(self._group, list_ours)
        for node, (own_lines, problems) in zip(self._group.nodes, listings, strict=True):
            lines += [(node, SlotLine(*line)) for line in own_lines]
            self.problems += problems
        return catalog.snapshots_in(lines)

    def first_whole(
        self, snapshots: list[Candidate], at_most: float, proof: Proof | None = None
    ) -> Checkpoint | None:
        """Read the best whole checkpoint up to step `at_most`, of these or from storage."""
        self._untried = snapshots
        # Only rank 0 lists storage, since ranks that each did could see different files.
        while chosen := lead_slowly(self._group, lambda: self._take_next(at_most, proof)):
            candidate, manifest_json = Candidate(*chosen[0]), chosen[1]
            if found := self._open(candidate, manifest_json):
                return found
        return None

    def newest_untried(self, after: int) -> int:
        return max((each.step for each in self._untried if each.step > after), default=0)

    def _take_next(
        self, at_most: float, proof: Proof | None
    ) -> tuple[Candidate, str | None] | None:
        order = catalog.choose(self._untried, at_most, proof)
        last_stored = self._generation.run.progress().stored_step
        if not self._listing and catalog.needs_storage(order, last_stored, proof):
            is_outside = bool(self._config.dir)
            self._listing = catalog.list_storage(self._storage, self._generation, is_outside)
        if self._listing and not any(catalog.ends_the_listing(c, at_most, proof) for c in order):
            for candidate in self._listing:
                self.stored.append(candidate)
                order.append(candidate)
                if catalog.ends_the_listing(candidate, at_most, proof):
                    break
            order = catalog.choose(order, at_most, proof)
        self._untried = order
        if not order:
            return None
        if proof and proof.is_unproven(order[0]) and not proof.audited_step and not self.problems:
            return None  # the run has not had its first audit, so step 0 is near
        return self._with_manifest(order.pop(0))

    def _with_manifest(self, candidate: Candidate) -> tuple[Candidate, str | None]:
        if candidate.copies or candidate.problem:
            return candidate, None
        try:
            return candidate, self._storage.manifest(candidate.step).to_json()
        except Damaged as error:
            return candidate._replace(problem=str(error)), None

    def _open(self, candidate: Candidate, manifest_json: str | None) -> Checkpoint | None:
        if candidate.copies:
            return self._open_snapshot([[Copy(*copy) for copy in own] for own in candidate.copies])
        found = None
        if manifest_json:
            manifest = Manifest.from_json(manifest_json)
            found = open_stored(manifest, self._storage, self._group, self.problems)
        elif candidate.problem:
            self.problems.append(candidate.problem)
        if not found:
            self.damaged_steps.add(candidate.step)
        return found

    def _open_snapshot(self, untried: list[list[Copy]]) -> Checkpoint | None:
        """Read each shard on the nodes that made it, and try a peer's copy only if that fails."""
        group = self._group
        slots = {copy.slot for copies in untried for copy in copies}
        found = Checkpoint(source="memory", holders=[[] for _ in untried], slots=slots)
        ranks_by_node = collections.defaultdict(list)
        for rank, node in enumerate(group.nodes):
            ranks_by_node[node].append(rank)

        our_slots: dict[int, str] = {}  # by shard, those that this rank is to read
        manifests = {}

        def read(shard: int) -> Buffer:
            manifests[shard], content = self._memory.read(our_slots[shard])
            return content

        while missing := [shard for shard, holders in enumerate(found.holders) if not holders]:
            if any(not untried[shard] for shard in missing):
                return None
            readers = collections.defaultdict(list)
            for shard in missing:
                for copy in catalog.take_copies(untried[shard]):
                    # Spread a node's shards over its ranks. If the group is unchanged, each rank
                    # gets the shard that it made, and nothing has to be sent.
                    ranks = ranks_by_node[copy.node]
                    readers[shard].append(ranks[(shard - ranks[0]) % len(ranks)])
                    if readers[shard][-1] == group.rank:
                        our_slots[shard] = copy.slot
                    if is_peers_copy(copy.slot):
                        found.source = "peer"
            _read_shards(found, readers, read, group, self.problems)

        # All ranks take the values that the first shard's rank has saved.
        holder = found.holders[0][0]
        ours = manifests[0].to_json() if group.rank == holder else None
        found.manifest = SnapshotManifest.from_json(group.broadcast(ours, holder))
        return found


def open_stored(
    manifest: Manifest, storage: Storage, group: Group, problems: list[str]
) -> Checkpoint | None:
    """Read a stored checkpoint's shards, spread over each replica. Every rank must call this.

    If any shard is damaged, this adds the reason to `problems` and returns None.
    """
    count = len(manifest.files)
    found = Checkpoint(manifest=manifest, source="disk", holders=[[] for _ in range(count)])
    # Each shard is read by a rank that needs rows from it, so that few rows have to be sent.
    readers = {
        shard: range(shard * group.shards // count, group.size, group.shards)
        for shard in range(count)
    }

    def read(shard: int) -> Buffer:
        return storage.read(manifest.step, manifest.files[shard])

    _read_shards(found, readers, read, group, problems)
    return found if all(found.holders) else None


def _read_shards(
    found: Checkpoint,
    readers: Mapping[int, Collection[int]],
    read: Callable[[int], Buffer],
    group: Group,
    problems: list[str],
) -> None:
    """Let the `readers` of each shard read it. Those that succeed become its holders."""

    def read_ours() -> list[tuple[int, str]]:
        our_failures = []
        for shard, ranks in readers.items():
            if group.rank in ranks:
                try:
                    found.held[shard] = read(shard)
                except Damaged as error:
                    our_failures.append((shard, str(error)))
        return our_failures

    # Every rank must learn of every failure, so that all fall back together.
    failures = {
        (shard, rank): problem
        for rank, of_one_rank in enumerate(gather_slowly(group, read_ours))
        for shard, problem in of_one_rank
    }
    problems += dict.fromkeys(failures.values())
    for shard, ranks in readers.items():
        found.holders[shard] = sorted(rank for rank in ranks if (shard, rank) not in failures)


def _check_state_fits(manifest: Manifest | SnapshotManifest, state: State) -> None:
    """Raise InputError unless the checkpoint has just the tensors and values that `state` has."""
    what = f"the checkpoint of step {manifest.step}"
    if isinstance(manifest, Manifest):
        check_fit(manifest.tensors, state.describe(), what)
    elif manifest.layout != checksum(state.describe()):
        raise InputError(f"{what} does not fit this model: it has other tensors. {_UNDO}")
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


def check_fit(
    saved: Mapping[str, Any], wanted: Mapping[str, Any], what: str, advice: str = _UNDO
) -> None:
    """Raise an InputError that names the first entry in which `saved` and `wanted` differ."""
    for name in sorted({*saved, *wanted}):
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"{what} does not fit this model: {name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here. {advice}"
            )
