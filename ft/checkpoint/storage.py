"""The folder of a run's checkpoints: what is in it, adding to it, and deleting from it."""

import contextlib
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

from ft import durable
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.manifest import NAME, SHARD_NAME, Damaged, Manifest
from ft.errors import InputError
from ft.rundir import RunDir
from ft.timeline import Timeline


class Storage:
    def __init__(self, config: CheckpointConfig, run: RunDir) -> None:
        self.path = Path(config.dir).expanduser() if config.dir else run.path / "checkpoints"
        self._run = run

    def check_writable(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            problem = f"cannot write to checkpoint.dir={self.path}: {error.strerror}"
            raise InputError(problem) from error

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Every step that has a folder, whole or not, newest first."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def manifest(self, step: int) -> Manifest:
        path = self.folder(step) / NAME
        try:
            manifest = Manifest.from_json(path.read_bytes(), path)
        except OSError as error:
            raise Damaged(f"{path}: {error.strerror}") from error
        if manifest.step != step:
            raise Damaged(f"{path} is that of step {manifest.step}")
        return manifest

    def survey(self, timeline: Timeline) -> tuple[list[Manifest], list[str]]:
        """The manifests of the current timeline, newest first, and what is wrong with others."""
        run_id = self._run.environment()["run_id"]
        once_whole = {event["step"] for event in self._run.events("checkpoint")}
        manifests, problems = [], []
        for step in self.steps():
            if not (self.folder(step) / NAME).exists() and step not in once_whole:
                continue  # a save that was cut short
            try:
                manifest = self.manifest(step)
            except Damaged as error:
                problems.append(str(error))
                continue
            if manifest.run_id != run_id:
                raise InputError(
                    f"{self.folder(step)} belongs to another run; choose another checkpoint.dir"
                )
            if any(row not in timeline.decisions + timeline.ignored for row in manifest.decisions):
                raise InputError(
                    f"{self.folder(step)} embodies a decision that {self._run.decisions_file} "
                    "lacks. Its manifest has the rows to put back"
                )
            if manifest.decisions == timeline.in_force(step):
                manifests.append(manifest)
        return manifests, problems

    def problem(self, manifest: Manifest) -> str | None:
        problems = (file.problem(self.folder(manifest.step)) for file in manifest.files)
        return next(filter(None, problems), None)

    def commit(self, manifest: Manifest) -> None:
        """Make a checkpoint of shards that are already on the device."""
        folder = self.folder(manifest.step)
        # This step is being made again, so an earlier attempt at it was cut short, damaged or
        # abandoned. Its shards must go: DCP's reader would take them for part of ours.
        self._delete_files(folder, but={file.name for file in manifest.files})
        durable.sync(folder)
        durable.sync(self.path)
        durable.write(folder / NAME, manifest.to_json().encode(), exclusive=True)

    def delete(self, step: int) -> None:
        # The folder may hold something of the user's, or be stuck. Neither should end the run.
        with contextlib.suppress(OSError):
            self._delete_files(self.folder(step))
            self.folder(step).rmdir()

    def _delete_files(self, folder: Path, but: Collection[str] = ()) -> None:
        (folder / NAME).unlink(missing_ok=True)  # first, so that it never lists what is gone
        for path in folder.glob("*"):
            ours = SHARD_NAME.fullmatch(path.name) or path.name.startswith(f".{NAME}.")
            if ours and path.name not in but:
                path.unlink()
