"""Saving and restoring, as the ranks do it together."""

import time
from dataclasses import asdict
from pathlib import Path

from ft import durable
from ft.checkpoint import shards
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.interval import best_interval
from ft.checkpoint.manifest import Manifest, ShardFile, shard_name
from ft.checkpoint.state import Parts, State
from ft.checkpoint.storage import Storage
from ft.errors import Fatal, InputError
from ft.group import Group
from ft.inject import Injector
from ft.timeline import Generation


class Checkpointer:
    def __init__(
        self, config: CheckpointConfig, generation: Generation, group: Group, faults: Injector
    ) -> None:
        self._config = config
        self._generation = generation
        self._run = generation.run
        self._group = group
        self._faults = faults
        self._storage = Storage(config, self._run)
        self._whole: list[Manifest] = []  # newest first
        self._cost_s = 0.0  # so `auto` saves after the first step, and learns the true cost
        self._saved_at = time.monotonic()

    def find(self) -> int | None:
        """Agree on the newest step that is whole, and return it. None means a fresh start."""

        def survey() -> tuple[list[str], list[str]]:
            manifests, problems = self._storage.survey(self._generation.timeline)
            return [manifest.to_json() for manifest in manifests], problems

        texts, problems = self._group.lead(survey)
        self._whole = [Manifest.from_json(text) for text in texts]
        while self._whole and (found := self._verify(self._whole[0])):
            problems += found
            del self._whole[0]
        if problems and not self._whole:
            raise Fatal(
                f"no checkpoint is usable: {'; '.join(problems)}. "
                f"To start again from step 0, move {self._storage.path} away"
            )
        if self._group.rank == 0:
            for problem in problems:
                self._run.warn(f"passing over a damaged checkpoint: {problem}")
            if not self._whole and self._run.events("checkpoint"):
                self._run.warn(f"{self._storage.path} has no checkpoint left; starting at step 0")
        return self._whole[0].step if self._whole else None

    def _verify(self, manifest: Manifest) -> list[str]:
        folder = self._storage.folder(manifest.step)
        mine = [f.problem(folder) for f in manifest.files[self._group.rank :: self._group.size]]
        # Every rank hears of every problem, so that all fall back to the same step.
        return [problem for found in self._group.gather(mine) for problem in found if problem]

    def restore(self, parts: Parts) -> None:
        """Load the newest whole checkpoint into `parts`."""
        manifest, state = self._whole[0], State(parts)
        self._faults.reach("restore", manifest.step)
        saved = manifest.tensors | dict.fromkeys(manifest.values, "a value")
        wanted = state.describe() | dict.fromkeys(state.values, "a value")
        for name in sorted(saved | wanted):
            if saved.get(name) != wanted.get(name):
                raise InputError(
                    f"{self._storage.folder(manifest.step)} does not fit this code: {name} is "
                    f"{saved.get(name, 'absent')} there, and {wanted.get(name, 'absent')} here"
                )
        shards.read(self._files(manifest), state.tensors)
        state.apply(manifest.values)
        if self._group.rank == 0:
            self._run.log_event("restore", step=manifest.step, source="disk")

    def due(self, step: int) -> bool:
        """This rank's vote. Clocks differ, so the ranks must exchange it before they act on it."""
        if isinstance(every := self._config.every, int):
            return every > 0 and step % every == 0
        return time.monotonic() - self._saved_at >= best_interval(self._cost_s, self._config.mtbf)

    def save(self, step: int, parts: Parts, *, required: bool = False) -> None:
        """Write a checkpoint. If that fails, training goes on, unless it is `required`."""
        began, state = time.monotonic(), State(parts)
        path = self._storage.folder(step) / shard_name(self._group.rank, self._generation.number)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            shards.write(path, state.tensors, self._group.rank)
            written = asdict(ShardFile.of(path))
        except Exception as error:  # safetensors wraps a full disk in an error of its own
            written = {"error": f"{path}: {error}"}
        self._faults.reach("save", step)
        # The manifest may be written only when every rank's file is on the device.
        files = self._group.gather(written)
        manifest = Manifest(
            run_id=self._run.environment()["run_id"],
            generation=self._generation.number,
            step=step,
            decisions=self._generation.timeline.in_force(step),
            values=state.values,
            tensors=state.describe(),
            files=[ShardFile(**file) for file in files if "error" not in file],
        )
        problem = next((file["error"] for file in files if "error" in file), None)
        problem = self._group.lead(lambda: self._commit(manifest, problem))
        if not problem:
            self._whole = [manifest, *self._whole][: self._config.keep]
        elif required:
            raise Fatal(f"cannot save step {step}: {problem}")
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - began

    def _commit(self, manifest: Manifest, problem: str | None) -> str | None:
        self._generation.check()
        try:
            if not problem:
                if self._run.has_begun():
                    durable.sync(self._run.metrics_file)  # these steps will not be logged again
                self._storage.commit(manifest)
        except OSError as error:
            problem = str(error)
        if problem:
            self._storage.delete(manifest.step)
            self._run.warn(f"step {manifest.step} was not saved: {problem}")
            return problem
        self._faults.reach("commit", manifest.step)
        self._run.log_event("checkpoint", step=manifest.step, tier="disk")
        # By what is known to be whole, not by number: a higher one may be damaged or abandoned.
        keep = [m.step for m in [manifest, *self._whole][: self._config.keep]]
        for step in self._storage.steps():
            if step not in keep:
                self._storage.delete(step)
        return None

    def digest(self) -> str:
        """A hash of the newest checkpoint's tensors that is the same however they are sharded."""
        return shards.digest(self._files(self._whole[0]))

    def _files(self, manifest: Manifest) -> list[Path]:
        return [self._storage.folder(manifest.step) / file.name for file in manifest.files]
