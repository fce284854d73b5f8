"""Loading only the model's weights from a checkpoint, to start a new run, sample or export."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import nn

from ft.base.errors import InputError
from ft.checkpoint import reshard
from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import Damaged, Manifest
from ft.checkpoint.format.state import Description, State, Stateful
from ft.checkpoint.restore import check_fit, open_stored
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import lead_slowly
from ft.parallel.group import Group
from ft.records.audit_record import audited_step
from ft.records.decisions import read_history
from ft.records.run_dir import RunDir

T = TypeVar("T")

_TRIES_BESIDE_TRAINING = 50
_STEPS_LISTED = 20


@dataclass(frozen=True)
class Weights:
    """Points to a checkpoint in storage, and loads the part that was saved as `model`.

    Get one from `at` or `of`. Every problem with the checkpoint is raised as an InputError.
    Storage that cannot be reached raises Unreachable, which is status 75.

    Args:
        root: The folder or URL that holds the `step-*` folders.
        step: The checkpoint's step.
    """

    root: str
    step: int

    @classmethod
    def at(cls, place: str) -> Self:
        """Find the weights at a checkpoint's folder or URL, or the newest in a run's folder."""
        if folder := re.fullmatch(r"(.*/|)step-(\d{8,})/*", place):
            weights = cls(Storage(folder[1] or ".").root, int(folder[2]))
            weights.manifest()  # so that a wrong path fails now
            return weights
        run = RunDir(place)
        if not run.environment_file.exists():
            raise InputError(f"{place} is neither a run's folder nor a checkpoint's")
        return cls.of(run)

    @classmethod
    def of(cls, run: RunDir, step: int | None = None, audited: bool = False) -> Self:
        """Find the weights that a run stored at `step`, or by default its newest.

        With `audited`, the default is the newest that has passed an audit, if there is one. The
        step at which the run has stopped or finished is taken in any case.
        """
        storage = Storage.last_used_by(run)
        history = read_history(run)
        try:
            entries = storage.survey(run, history, None if step is None else [step])
            entry = next(entries, None)
            if not entry:
                newest = list(itertools.islice(storage.survey(run, history), _STEPS_LISTED + 1))
                steps = ", ".join(str(each.step) for each in reversed(newest))
                if len(newest) > _STEPS_LISTED:
                    steps = f"..., {steps}"
                which = f"of step {step} in {storage.root}, only {steps}" if steps else "in storage"
                raise InputError(f"{run.path} has no checkpoint {which}")
            last = (audited_step(run) or 0) if audited else entry.step
            if entry.step > last > 0 and entry.step != run.progress().halted_step:
                entry = next((each for each in entries if each.step <= last), entry)
        except Unreachable:
            raise
        except OSError as error:
            raise InputError(f"cannot list {storage.root}: {error}") from error
        if entry.problem:
            raise InputError(f"{entry.problem}; name an earlier checkpoint")
        return cls(storage.root, entry.step)

    @classmethod
    def use(cls, run: RunDir, step: int | None, read: Callable[[Self], T], audited: bool) -> T:
        """Return `read(Weights.of(run, step, audited))`, for a run that may be training.

        Such a run may delete its newest checkpoint during the read, once it has newer ones. If no
        step was asked for, the read then begins again.
        """
        for _ in range(_TRIES_BESIDE_TRAINING):
            progress = run.progress()
            try:
                return read(cls.of(run, step, audited))
            except InputError:
                if step is not None or run.progress() == progress:
                    raise
        raise InputError(
            f"{run.path} deletes its checkpoints faster than they can be read. "
            "Stop it, or give it a higher checkpoint.keep"
        )

    def load_sharded(
        self, model: nn.Module, group: Group, optimizer: Stateful | None = None
    ) -> None:
        """Fill a sharded model, and an optimizer from the part `optim`. Every rank calls this."""
        state = State({"model": model, "optim": optimizer} if optimizer else {"model": model})
        # Rank 0 reads the manifest for all, so that all ranks go on, or fail, together.
        manifest = Manifest.from_json(lead_slowly(group, lambda: self.manifest(state).to_json()))
        problems: list[str] = []
        found = open_stored(manifest, Storage(self.root), group, problems)
        if not found:
            raise InputError("; ".join(problems))
        reshard.load(state.tensors, found.holders, found.held, group)
        state.apply(manifest.values)

    @torch.no_grad()
    def load_whole(self, model: nn.Module, share: float = 1.0) -> None:
        """Fill an unsharded model. It needs no process group, and reads one shard at a time.

        With a `share` below 1, each weight moves only that part of the way to the stored value.
        """
        state = State({"model": model})
        manifest = self.manifest(state)
        storage = Storage(self.root)
        # The rows of each tensor that are still to be filled.
        unfilled = {name: torch.atleast_1d(tensor) for name, tensor in state.tensors.items()}
        for file in manifest.files:  # in the order of the rows
            try:
                views = shards.views(storage.read(self.step, file))
            except Damaged as error:
                raise InputError(str(error)) from error
            for name in unfilled.keys() & views.keys():
                count = len(torch.atleast_1d(views[name]))
                rows = unfilled[name][:count]
                if share < 1 and rows.is_floating_point():
                    rows.lerp_(views.pop(name).to(rows), share)
                else:
                    rows[:] = views.pop(name)
                unfilled[name] = unfilled[name][count:]
            del views  # free this shard before the next one is read
        state.apply(manifest.values)

    def manifest(self, to_fill: State | None = None) -> Manifest:
        """Read the manifest, and check that the parts of `to_fill` have the same tensors there."""
        storage = Storage(self.root)
        try:
            manifest = storage.manifest(self.step)
        except Damaged as error:
            raise InputError(str(error)) from error
        if to_fill:
            parts = {name.partition(".")[0] for name in to_fill.tensors}
            saved = _tensors_of(parts, manifest.tensors)
            wanted = _tensors_of(parts, to_fill.describe())
            advice = "Give the model and the optimizer the settings that they had there"
            check_fit(saved, wanted, storage.where(self.step), advice)
        return manifest


def _tensors_of(parts: set[str], tensors: Description) -> dict[str, str]:
    """Return the dtype and shape of each tensor of some parts. Their sharding may differ."""
    return {
        name: f"{tensor['dtype']}{tensor['shape']}"
        for name, tensor in tensors.items()
        if name.partition(".")[0] in parts
    }
