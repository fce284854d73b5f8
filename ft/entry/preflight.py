"""What the first launcher checks and records in the run folder, before any worker starts."""

import contextlib
import time
from pathlib import Path

import psutil

from ft.base import credentials
from ft.base.errors import InputError
from ft.checkpoint import ownership
from ft.checkpoint.tiers.memory import Memory
from ft.checkpoint.tiers.storage import Storage
from ft.entry.run_spec import RunSpec
from ft.records import file_system
from ft.records.decisions import check_old_claims, read_history
from ft.records.run_dir import RunDir
from ft.session import provenance


def record_launch(spec: RunSpec, run: RunDir, world_size: int) -> None:
    """Check the storage, and record a new run, or what has changed around one that resumes."""
    storage = Storage.of(spec.checkpoint, run)
    if not storage.root.startswith("s3://"):
        with contextlib.suppress(OSError):  # storage may be down, and the run may not need it
            _check_file_system(Path(storage.root))
    if run.has_begun():
        _check_records(spec, storage, run)
        if storage.root != Storage.last_used_by(run).root:
            _check_new_storage(spec, storage, run)
    else:
        _check_first_launch(spec, storage, run, world_size)
        environment = provenance.describe(spec.device_type, spec.libraries)
        environment["folder"] = str(run.path.resolve())
        spec.record_first_launch(run, environment)
    if spec.checkpoint.dir:
        may_be_lost = spec.checkpoint.start_over or not run.has_begun()
        ownership.take(storage, run, may_be_lost=may_be_lost)
    provenance.record(run, spec.device_type, spec.libraries)
    for warning in spec.warnings(run, world_size):
        run.warn(warning)
    _warn_of_missing_commands(spec, run)
    spec.record_launch(run)
    run.log_event("launch", began=_process_start_time())


def _warn_of_missing_commands(spec: RunSpec, run: RunDir) -> None:
    last_launch = run.last_launch() if run.has_begun() else None
    before = last_launch["config"]["launch"] if last_launch else {}
    for name in credentials.COMMANDS:
        if before.get(name) and not getattr(spec.launch, name):
            run.warn(
                f"the last launch had launch.{name}, and this one has none. A run's folder keeps "
                "no command, so give it with each launch"
            )


def _check_file_system(root: Path) -> None:
    """Try `root`, or the folder in which it will be made. A refused launch then leaves no trace."""
    file_system.check_checkpoint_dir(next(path for path in (root, *root.parents) if path.is_dir()))


def _check_records(spec: RunSpec, storage: Storage, run: RunDir) -> None:
    """Refuse damaged claims and decisions now, before any worker can write to the run."""
    decisions = read_history(run)
    newest = run.claims.latest()
    if not newest or run.claims.read(newest).copies is not None:
        return
    # Claims of format 1 have no checksums and no copies of the decisions. The next claim will copy
    # the decisions as they are, so first compare them with those that the checkpoints list.
    with contextlib.suppress(OSError):  # storage may be down, and the run may not need it
        for _ in storage.survey(run, decisions):
            pass
    memory = Memory(spec.checkpoint, run)
    tokens = [claim.token for claim in run.claims.read_all()]
    manifests, _ = memory.manifests()
    for slot, snapshot in manifests.items():
        if snapshot.token in tokens:  # otherwise a copy of this run folder made it
            check_old_claims(run, decisions, snapshot.decisions, memory.path / slot)
            decisions.is_valid_checkpoint(snapshot.step, snapshot.decisions, memory.path / slot)


def _check_first_launch(spec: RunSpec, storage: Storage, run: RunDir, world_size: int) -> None:
    storage.check_writable()
    for fault in spec.inject:
        if fault.rank >= world_size:
            raise InputError(f"inject: rank {fault.rank} would never fire, with {world_size} ranks")
    if any(storage.entries()):
        raise InputError(
            f"{storage.root} holds checkpoints, and {run.path} has no record of any. "
            "If they are another run's, choose another checkpoint.dir"
        )


def _check_new_storage(spec: RunSpec, storage: Storage, run: RunDir) -> None:
    """Refuse a new `checkpoint.dir` that leaves nothing to resume from, before it is recorded."""
    has_checkpoints = any(storage.survey(run, read_history(run)))  # this refuses another run's
    has_snapshots = Memory(spec.checkpoint, run).slots()
    last_step = run.progress().stored_step
    if last_step and not (has_checkpoints or has_snapshots or spec.checkpoint.start_over):
        raise InputError(
            f"{storage.root} has no checkpoint, and step {last_step} was saved in "
            f"{Storage.last_used_by(run).root}. Copy that, or put checkpoint.dir back. To go on "
            "without those checkpoints, add checkpoint.start_over=true"
        )
    storage.check_writable()


def _process_start_time() -> float:
    """In Unix seconds. psutil's own figure is up to a second out, as it rounds the time of boot."""
    started_after_boot = psutil.Process().create_time() - psutil.boot_time()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started_after_boot
    return time.time() - age
