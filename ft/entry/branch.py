"""Makes a new run from one step of another. The new run needs nothing from its parent afterwards.

The branch gets the parent's config, its decisions, the checkpoint, and the metrics up to that step.
All of them are rewritten as the work of the branch's generation 1, under a run id of its own.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import shutil
import sys
import uuid
from pathlib import Path

from ft.base import checksums, credentials, durable
from ft.base.errors import InputError
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Damaged, Manifest, ShardFile
from ft.checkpoint.ownership import Owner
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.weights import Weights
from ft.records import backlog, jsonl
from ft.records.claims import Progress
from ft.records.decisions import read_history
from ft.records.generations import Generation
from ft.records.history import INHERITED, History
from ft.records.place import Place
from ft.records.run_dir import RunDir
from ft.session import provenance


def create(parent: RunDir, new: RunDir, step: int | None, storage: str | None = None) -> int:
    """Write the branch, and return its step. If this fails, no folder is left.

    Args:
        parent: The run to copy from. It is not changed, and it may be training.
        new: The branch's folder, which must not exist.
        step: A step that the parent has in storage, or 0. By default, its newest audited one.
        storage: The branch's `checkpoint.dir`, if it is not to keep its checkpoints inside.
    """
    parent.environment()  # refuses a folder that is not a run's
    if new.path.exists() or new.path.is_symlink():
        raise InputError(f"{new.path} exists; name a new folder for the branch")
    if new.path.resolve().is_relative_to(parent.path.resolve()):
        raise InputError(f"{new.path} is inside {parent.path}, so it could not outlive it")
    if step == 0:
        return _create(parent, new, None, storage)
    copy = functools.partial(_create, parent, new, storage=storage)
    return Weights.use(parent, step, copy, audited=True)


def _create(parent: RunDir, new: RunDir, weights: Weights | None, storage: str | None) -> int:
    # The folder gets its name last, so a kill cannot leave a part of a run under that name.
    partial = RunDir(new.path.with_name(f".{new.path.name}.{uuid.uuid4().hex}.partial"))
    try:
        with contextlib.ExitStack() as undo:
            partial.path.mkdir(parents=True)
            undo.callback(shutil.rmtree, partial.path, ignore_errors=True)
            _fill(partial, parent, new, weights, storage, undo)
            partial.path.rename(new.path)
            undo.pop_all()
        durable.sync(new.path.parent)
    except Damaged as error:
        raise InputError(f"cannot branch from {parent.path}: {error}") from error
    except Unreachable:
        raise
    except OSError as error:
        raise InputError(f"cannot write the branch {new.path}: {error}") from error
    return weights.step if weights else 0


def _fill(
    branch: RunDir,
    parent: RunDir,
    final: RunDir,
    weights: Weights | None,
    storage_dir: str | None,
    undo: contextlib.ExitStack,
) -> None:
    step = weights.step if weights else 0
    storage = Storage.of(CheckpointConfig(dir=storage_dir), branch)
    if any(storage.entries()):
        raise InputError(f"{storage.root} holds checkpoints; name another place for the branch's")
    if storage_dir:
        storage_dir = storage.root  # it is absolute

    # The parent may be training. So copy the shards early, before the parent deletes them, and read
    # its decisions last, when they include the checkpoint's.
    manifest = weights.manifest() if weights else None
    origin = {"step": step, "reached": _last_step_made(parent)}
    _write_identity(branch, parent, final, origin, storage_dir)
    if storage_dir:
        place = Place.of(branch)._replace(folder=str(final.path.resolve()))
        owner = Owner.of(branch, storage)._replace(place=place)
        try:
            storage.set_owner(owner.text(), is_first=True)
        except FileExistsError:
            raise InputError(f"{storage.root} is another run's; name another place") from None
        undo.callback(_clear, storage)
    files = _copy_shards(manifest, Storage(weights.root), storage) if weights and manifest else []

    _copy_metrics(parent, branch, step)
    decisions = read_history(parent)
    if manifest and not decisions.is_valid_checkpoint(step, manifest.decisions, parent.path):
        raise InputError(f"{parent.path} has just gone back to before step {step}; try again")
    generation = _write_decisions(branch, decisions, step)
    generation.note(Progress.note_step)
    branch.log_event("branch", step=step, parent=str(parent.path.resolve()))
    if manifest:
        storage.commit(_as_the_branchs(manifest, files, branch))
        generation.note(lambda progress: progress.note_commit(step, storage_dir))
        where = {"dir": storage_dir} if storage_dir else {}
        branch.log_event(
            "checkpoint", step=step, tier="disk", milestone=manifest.milestone, **where
        )
    if branch.events_file in backlog.flush():
        raise OSError(f"cannot write to {branch.events_file}")


def _copy_metrics(parent: RunDir, branch: RunDir, step: int) -> None:
    with branch.metrics_file.open("w") as file:
        for row in itertools.takewhile(lambda row: row["step"] <= step, parent.iter_steps()):
            print(json.dumps(row | {"generation": INHERITED}), file=file)
    durable.sync(branch.metrics_file)


def _last_step_made(run: RunDir) -> int:
    """Return how far the run is known to have got, itself or by the parent that it follows."""
    history = read_history(run)
    parents = history.parent_reached if history.may_follow_parent() else None
    return max(run.progress().stored_step, parents or 0, *run.steps(since=sys.maxsize))


def _clear(storage: Storage) -> None:
    with contextlib.suppress(OSError):  # the error that has led here says more
        for entry in storage.entries():
            storage.delete(entry, INHERITED)
        storage.release()


def _write_identity(
    branch: RunDir, parent: RunDir, final: RunDir, origin: jsonl.Row, storage_dir: str | None
) -> None:
    """Write the files that say what the run trains, and how it was last launched."""

    def for_branch(config: jsonl.Row) -> jsonl.Row:
        run = config.get("run", {}) | {"dir": str(final.path)}
        checkpoint = config.get("checkpoint", {}) | {"dir": storage_dir}
        launch = {
            k: v for k, v in config.get("launch", {}).items() if k not in credentials.COMMANDS
        }
        return config | {"run": run, "checkpoint": checkpoint, "launch": launch}

    environment = dict(parent.environment())
    origin = {"run_id": environment["run_id"], "folder": str(parent.path.resolve())} | origin
    for name in "run_id", "config_sha256", "first_generation":
        environment.pop(name, None)
    environment["folder"] = str(final.path.resolve())
    environment["stack"] = provenance.last_launchs_stack(parent)
    branch.create(for_branch(parent.first_config()), environment | {"parent": origin})

    if launch := parent.last_launch():
        working_directory = Path(launch["working_directory"])
        config = for_branch(launch["config"])
        branch.record_last_launch(config, working_directory, launch.get("named"))
    for file in parent.tokenizer_file, parent.chat_template_file, parent.code_file:
        if file.exists():
            durable.write(branch.path / file.name, file.read_bytes())
    if parent.sources_file.exists():
        try:
            sources = checksums.read(parent.sources_file)
        except ValueError as error:
            raise InputError(f"{parent.sources_file} is damaged: {error}") from error
        # An earlier release has stored the credentials in the sources' URLs.
        checksums.write(branch.sources_file, credentials.hide(sources))


def _write_decisions(branch: RunDir, decisions: History, step: int) -> Generation:
    """Copy all decisions. With the later ones, an unchanged branch ends as its parent does."""
    generation = Generation.claim(branch)
    for row in decisions.decisions:
        generation.record(**row | {"generation": INHERITED})
    if triage := decisions.open_triage():  # only the parent can finish that
        first_step = max(triage["step"], step + 1)
        generation.record(kind="discard", step=first_step, spike=triage["spike"])
    return generation


def _copy_shards(manifest: Manifest, source: Storage, target: Storage) -> list[ShardFile]:
    """Copy one shard at a time. Each is verified as it is read."""
    files = []
    for rank, file in enumerate(manifest.files):
        content = source.read(manifest.step, file)
        files.append(ShardFile.of(content, rank, INHERITED))
        target.write(manifest.step, files[-1], content)
    return files


def _as_the_branchs(manifest: Manifest, files: list[ShardFile], branch: RunDir) -> Manifest:
    return dataclasses.replace(
        manifest,
        run_id=branch.environment()["run_id"],
        generation=INHERITED,
        decisions=read_history(branch).in_force(manifest.step),
        files=files,
    )
