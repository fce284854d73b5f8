"""`ftgpt status RUN...`: says where runs are now. It imports no torch, so it answers at once."""

import argparse
import json
import sys
import time
from typing import Any

from ft.base.errors import Exit, InputError
from ft.records.run_dir import RunDir
from ft.report import status
from ft.report.units import duration, printable

_NODES_LISTED = 8


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Says where runs are now. It reads only the ends of the logs."
    )
    parser.add_argument("runs", nargs="+", metavar="run", help="a run's folder")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each run")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if a run has failed or gone silent"
    )
    args = parser.parse_args()
    worst = Exit.FINISHED
    for run in map(RunDir, args.runs):
        try:
            fields = status.read(run)
        except (InputError, OSError) as error:  # the other runs are still shown
            print(f"error: {error}", file=sys.stderr)
            worst = Exit.BAD_INPUT
            continue
        print(json.dumps(fields) if args.json else _text(run, fields))
        if args.check and fields["state"] in ("failed", "silent"):
            worst = max(worst, Exit.GAVE_UP)
    return worst


def _text(run: RunDir, fields: dict[str, Any]) -> str:
    """Return a headline, and a line for each thing that is known."""
    rows = {
        "error": fields["error"],
        "stopped by": fields["stopped_by"],
        "branch of": _parent(fields["parent"]),
        "loss": _loss(fields),
        "speed": _speed(fields),
        "time left": duration(fields["left_s"]) if fields["left_s"] else "",
        "nodes": _nodes(fields),
        "checkpoints": _checkpoints(fields["checkpoints"]),
        "audited": _audited(fields["audited_step"]),
        "last incident": _last_incident(fields),
        "digest": fields["digest"],
    }
    lines = [f"{run.path}: {headline(fields)}"]
    lines += [f"  {label:15}{text}" for label, text in rows.items() if text]
    return "\n".join(map(printable, lines))


def headline(fields: dict[str, Any]) -> str:
    text = fields["state"]
    if fields["step"] is not None:
        text += f" at step {fields['step']:,}"
        if fields["last_step"] is not None:
            text += f" of {fields['last_step']:,}"
    if fields["quiet_s"] is not None:
        text += f", last heard from {duration(fields['quiet_s'])} ago"
    return text


def _parent(parent: dict[str, Any] | None) -> str:
    return f"{parent['folder']}, at step {parent['step']:,}" if parent else ""


def _loss(fields: dict[str, Any]) -> str:
    parts = []
    if fields["loss"] is not None:
        parts.append(f"{fields['loss']:.4f}")
    if fields["val_loss"] is not None:
        parts.append(f"last validation {fields['val_loss']:.4f}")
    return ", ".join(parts)


def _speed(fields: dict[str, Any]) -> str:
    parts = []
    if fields["step_s"] is not None:
        parts.append(f"{duration(fields['step_s'])} a step")
    if fields["tokens_per_s"] is not None:
        parts.append(f"{fields['tokens_per_s']:,.0f} tokens/s")
    return ", ".join(parts)


def _nodes(fields: dict[str, Any]) -> str:
    if fields["world_size"] is None:
        return ""
    ranks = "1 rank" if fields["world_size"] == 1 else f"{fields['world_size']:,} ranks"
    nodes = fields["nodes"]
    if not nodes:
        return ranks
    more = f" and {len(nodes) - _NODES_LISTED:,} more" if len(nodes) > _NODES_LISTED else ""
    return f"{ranks} on {', '.join(nodes[:_NODES_LISTED])}{more}"


def _checkpoints(saves: dict[str, Any]) -> str:
    return "; ".join(
        f"{tier}: step {save['step']:,}, {_ago(save['time'])}"
        for tier, save in saves.items()
        if save
    )


def _audited(step: int | None) -> str:
    if step is None:
        return ""
    return f"up to step {step:,}" if step else "no step yet"


def _last_incident(fields: dict[str, Any]) -> str:
    if incident := fields["last_incident"]:
        return f"{incident['event']}, {_ago(incident['time'])}: {incident['text']}"
    if fields["events_since"]:
        return f"none since {_ago(fields['events_since'])}; `ftgpt report` lists older ones"
    return "none logged"


def _ago(unix_time: float) -> str:
    return f"{duration(max(time.time() - unix_time, 0))} ago"
