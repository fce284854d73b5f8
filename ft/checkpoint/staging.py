"""Staging: copying a rank's state into a slot, on a background thread, while training goes on."""

import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.base.errors import InputError
from ft.base.faults import FaultHook
from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import ShardFile, SnapshotManifest, checksum
from ft.checkpoint.format.state import Description, Parts, State
from ft.checkpoint.tiers.memory import Slot
from ft.parallel import device, foreach
from ft.parallel.group import Group
from ft.parallel.sharding import rows_of
from ft.records.generations import Generation


class NotFiniteError(FloatingPointError):
    """A weight or a moment is NaN or infinite, so the state must not be saved."""

    def __init__(self, name: str, step: int) -> None:
        super().__init__(f"{name} is not finite after step {step}")
        self.step = step


@dataclass(eq=False)
class Snapshot:
    """This rank's shard of the state after one step."""

    step: int
    slot: Slot
    tensors: Description
    copied: threading.Event  # set once the tensors are copied, and training may change them again
    # The staging thread sets these two, after the copy and its checksum:
    content: mmap.mmap | None = None
    manifest: SnapshotManifest | None = None


class Stager:
    """Copies this rank's shard of `parts` into slots.

    The shard's layout is fixed when this is created, so other tensors need another Stager.
    """

    def __init__(
        self, parts: Parts, generation: Generation, group: Group, faults: FaultHook
    ) -> None:
        self._parts = parts
        self._generation = generation
        self._group = group
        self._faults = faults
        state = State(parts)
        self.tensors: Description = state.describe()
        # These must be finite. A buffer may rightly hold an infinity, as an attention mask does.
        self._trained = {
            name
            for name, tensor in state.tensors.items()
            if isinstance(tensor, DTensor) and tensor.is_floating_point()
        }
        self._layout_checksum = checksum(self.tensors)
        for name, tensor in state.tensors.items():
            _check_rows(name, tensor, group.shard, group.shards)
        self._header, self.shard_size = shards.lay_out(self.tensors, group.shard, group.shards)
        self._views: dict[Slot, tuple[mmap.mmap, dict[str, Tensor]]] = {}
        self._copier = device.Copier(group.device)

    def stage(self, step: int, slot: Slot) -> tuple[Snapshot, Callable[[], str | None]]:
        """Begin a snapshot of the state after `step`. Call this on the training thread.

        Returns the snapshot, and the function that fills it. Run that on a background thread, and
        make no optimizer update until `snapshot.copied` is set. It returns the problem, if any.
        """
        state = State(self._parts)
        if state.tensors.keys() != self.tensors.keys():
            changed = ", ".join(sorted(state.tensors.keys() ^ self.tensors.keys()))
            raise InputError(f"a checkpoint's tensors must all exist from the start: {changed}")
        snapshot = Snapshot(step, slot, self.tensors, threading.Event())
        sources = self._tensors_to_copy(state)
        values = state.frozen_values()
        sources_ready = self._copier.mark()

        def copy_to_slot() -> str | None:
            try:
                content = slot.reopen()
                targets = self._views_of(slot, content)
                in_order = [sources[name] for name in targets]
                trained = [name for name in targets if name in self._trained]
                self._check_finite(step, {name: sources[name] for name in trained}, sources_ready)
                self._copier.copy(list(targets.values()), in_order, sources_ready)
            finally:
                snapshot.copied.set()  # also after an error, or training would wait for ever
            self._faults.reach("snapshot", step)
            snapshot.content = content
            snapshot.manifest = self._manifest(step, values, content)
            slot.seal(snapshot.manifest.to_json())
            return slot.problem

        return snapshot, copy_to_slot

    def prepare(self, slot: Slot) -> None:
        """Allocate and pin a slot that has never been used. Run this on the staging thread."""
        self._views_of(slot, slot.reopen())

    @torch.no_grad()
    def _tensors_to_copy(self, state: State) -> dict[str, Tensor]:
        """Return this rank's tensors, in a form that stays unchanged until the next update.

        Sharded tensors change only in the update, so the thread can read them in place. Any other
        tensor, such as a buffer, may change in the next forward pass, so it is cloned now. Those
        are the same on every rank, and only the first shard has them.
        """
        sharded = {}
        unsharded = {}
        for name, tensor in state.tensors.items():
            if isinstance(tensor, DTensor):
                sharded[name] = tensor.to_local()
            elif self._group.shard == 0:
                unsharded[name] = tensor
        clones = foreach.clone(list(unsharded.values()))
        return sharded | dict(zip(unsharded, clones, strict=True))

    def _check_finite(self, step: int, tensors: dict[str, Tensor], ready: Any) -> None:
        """Fail before a NaN reaches any tier. `guard/not_finite.py` has what happens next."""
        with self._copier.stream_after(ready):
            names = foreach.not_finite(tensors)
        if names:
            raise NotFiniteError(names[0], step)

    def _views_of(self, slot: Slot, content: mmap.mmap) -> dict[str, Tensor]:
        """Return the tensors inside a slot's buffer. A new buffer gets its header and is pinned."""
        # A slot gets a new buffer if its file was deleted.
        if slot not in self._views or self._views[slot][0] is not content:
            content[: len(self._header)] = self._header
            self._copier.pin(torch.frombuffer(content, dtype=torch.uint8))
            self._views[slot] = content, shards.views(content)
        return self._views[slot][1]

    def _manifest(self, step: int, values: dict[str, Any], content: mmap.mmap) -> SnapshotManifest:
        """Describe a filled slot. This computes the checksum of all its bytes."""
        return SnapshotManifest(
            generation=self._generation.number,
            step=step,
            decisions=self._generation.history.in_force(step),
            values=values,
            files=[ShardFile.of(content, self._group.shard, self._generation.number)],
            token=self._generation.token,
            rank=self._group.shard,
            world_size=self._group.shards,
            layout=self._layout_checksum,
        )

    def close(self) -> None:
        self._copier.close()


def _check_rows(name: str, tensor: Tensor, rank: int, ranks: int) -> None:
    """Refuse a DTensor whose rows are not split as FSDP splits them, which a shard file assumes."""
    if not isinstance(tensor, DTensor):
        return
    held = len(tensor.to_local())
    expected = len(rows_of(len(tensor), rank, ranks))
    if held != expected:
        raise InputError(
            f"cannot save {name}: this rank holds {held} of its rows, and FSDP would give it "
            f"{expected}. Shard it with distribute_tensor, on the mesh of the model's parameters"
        )
