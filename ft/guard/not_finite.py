"""Going back after a rank has refused to save a state that is not finite.

A plain restart is not enough. The last snapshot can be finite and still hold the cause, such as a
negative second moment, and every restart from it would fail in the same way. So the rank leaves a
file as it fails, and the next workers go back to an earlier checkpoint.
"""

from pathlib import Path

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.rollback_target import rollback_target
from ft.parallel.group import Group
from ft.records.audit_record import AuditRecord
from ft.records.generations import Generation
from ft.records.run_dir import RunDir

_PREFIX = "not-finite-"  # the step follows. The file is empty, so any rank may create it.


def leave_marker(run: RunDir, step: int) -> None:
    """Tell the next workers that the state was not finite after `step`."""
    (run.path / f"{_PREFIX}{step}").touch()


def go_back_if_marked(config: CheckpointConfig, generation: Generation, group: Group) -> None:
    """Invalidate the checkpoints that may hold the cause. Every rank must call this."""
    run = generation.run

    def read() -> tuple[int, int] | None:
        steps = [int(marker.name.removeprefix(_PREFIX)) for marker in _markers(run)]
        if not steps:
            return None
        failed = min(steps)
        wanted = max(failed - 2, 0)  # the step before the failed one may hold the cause
        if audited := AuditRecord.read(run):
            wanted = min(wanted, audited.trusted_step)
        return failed, wanted

    found = group.lead(read)
    if found is None:
        return
    failed, wanted = found
    if not generation.history.open_triage():  # a triage has gone back already
        back_to = rollback_target(config, generation, group, wanted)
        generation.decide(group, kind="not_finite", step=back_to + 1, failed=failed, corrupt=True)
    if group.rank == 0:
        for marker in _markers(run):
            marker.unlink()


def _markers(run: RunDir) -> list[Path]:
    return [path for path in run.path.glob(f"{_PREFIX}*") if path.name[len(_PREFIX) :].isdecimal()]
