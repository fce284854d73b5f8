"""`audited.json`: how far the run has passed its audits. Only rank 0 reads and writes it."""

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
    """

    trusted_step: int
    failed_step: int | None = None
    culprit: str | None = None
    earlier_failures: int = 0
    unfinished: int = 0

    def save(self, run: RunDir) -> None:
        checksums.write(_path(run), asdict(self))

    @classmethod
    def load(cls, run: RunDir) -> "AuditRecord | None":
        """Read the record. Returns None if there is none, and warns if there should be one."""
        try:
            return cls(**checksums.read(_path(run)))
        except FileNotFoundError:
            problem = "is missing" if run.key_events("audit", "corruption") else None
        except (ValueError, TypeError) as error:
            problem = f"is damaged ({error})"
        if problem:
            run.warn(f"{_path(run)} {problem}, so the restored step is trusted without an audit")
        return None

    @staticmethod
    def exists(run: RunDir) -> bool:
        return _path(run).exists()

    @staticmethod
    def delete(run: RunDir) -> None:
        _path(run).unlink(missing_ok=True)


def _path(run: RunDir) -> Path:
    return run.path / "audited.json"
