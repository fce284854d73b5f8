"""`audited.json`: how far the run has passed its audits. Only rank 0 writes it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ft.base import checksums
from ft.records.run_dir import RunDir


@dataclass
class AuditRecord:
    """What the audits know about the run's checkpoints.

    Args:
        trusted_step: The checkpoints up to this step have passed an audit.
        failed_step: An audit that has just failed. The decision to go back comes later, because it
            verifies a checkpoint first. If the workers die meanwhile, the next ones must make it.
        culprit: The process that this audit has named, if any.
        earlier_failures: How many `audit` decisions there were when it failed.
        unfinished: How often the next audit has begun, and has ended in a crash or a hang.
        passed_step: The last step whose own audit has passed, or 0. Earlier releases have None.
        is_unrehearsed: The run is new, and has yet to rehearse a restore.
        cleared_mismatches: How many of the `mismatch` decisions a rehearsal has followed.
    """

    trusted_step: int
    failed_step: int | None = None
    culprit: str | None = None
    earlier_failures: int = 0
    unfinished: int = 0
    passed_step: int | None = None
    is_unrehearsed: bool = False
    cleared_mismatches: int = 0

    def save(self, run: RunDir) -> None:
        checksums.write(_path(run), asdict(self))

    @classmethod
    def read(cls, run: RunDir) -> "AuditRecord | None":
        """Return the record, or None if it is missing or damaged."""
        try:
            return cls(**checksums.read(_path(run)))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    @classmethod
    def load(cls, run: RunDir) -> "AuditRecord | None":
        """Like `read`, but warn the run if it should have a record and has none."""
        record = cls.read(run)
        if not record and (cls.exists(run) or run.key_events("audit", "corruption")):
            problem = "is damaged" if cls.exists(run) else "is missing"
            run.warn(f"{_path(run)} {problem}, so the restored step is trusted without an audit")
        return record

    @staticmethod
    def exists(run: RunDir) -> bool:
        return _path(run).exists()

    @staticmethod
    def delete(run: RunDir) -> None:
        _path(run).unlink(missing_ok=True)


def audited_step(run: RunDir) -> int | None:
    """Return the last step whose checkpoint counts as audited, or None if the run has no audits.

    An audit comes before its step's update, so it vouches for the steps before its own. Its own
    step counts too if the run has halted right after it.
    """
    record = AuditRecord.read(run)
    if record is None:
        return None
    own_step = record.trusted_step + 1
    has_passed = record.passed_step in (own_step, None)
    return (
        own_step if has_passed and own_step == run.progress().halted_step else record.trusted_step
    )


def _path(run: RunDir) -> Path:
    return run.path / "audited.json"
