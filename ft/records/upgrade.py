"""Works out what earlier releases did not record, for the runs that they began."""

from pathlib import Path

from ft.records import key_events
from ft.records.claims import Progress


def progress_from_logs(folder: Path, has_claims: bool) -> Progress:
    """Return the progress of the run in `folder`, by its logs. Its next claim then keeps it."""
    progress = Progress()
    has_first_event = False
    for row in key_events.read(folder / "events.jsonl"):
        match row:
            case {"event": "start", "generation": 1} | {"event": "branch"}:
                has_first_event = True
            case {"event": "checkpoint", "tier": "disk", "step": step}:
                progress.note_commit(step, row.get("dir"))
            case {"event": "decision", "step": int(step)}:
                progress.note_decision(step)
            case {"event": "stop" | "finish", "step": int(step)}:
                progress.note_halt(step)
        progress.has_begun |= row["event"] == "checkpoint"
        if row["event"] in ("start", "finish"):
            progress.digest = row.get("digest")
            progress.finished_step = row.get("step") if progress.digest else None

    # Without the first events, we cannot tell what the run has saved in RAM or in another folder.
    progress.has_begun |= has_claims and not has_first_event
    progress.has_begun |= (folder / "metrics.jsonl").exists()
    progress.has_begun |= any(folder.glob("checkpoints/step-*/manifest.json"))
    return progress
