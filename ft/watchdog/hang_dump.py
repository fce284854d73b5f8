"""What a worker was doing at a hang: its stacks, and its recent collectives."""

import faulthandler
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch

from ft.base.ranks import in_shared_memory
from ft.records import landmark

_ignored_until_ns = 0


@dataclass
class HangDump:
    """Shows whether a worker is waiting for other ranks, or they are waiting for it."""

    stacks: str  # of all its threads
    flight_recorder: dict[str, Any]  # torch's record of recent collectives, by back end
    entered: int  # how many collectives it has entered; fewer than the ranks that wait for it
    waiting_in: str | None  # the collective that it is in now

    @classmethod
    def collect(cls) -> "HangDump":
        """Describe this process. Any of its threads may call this."""
        with _scratch_file() as file:  # faulthandler writes only to a real file
            faulthandler.dump_traceback(file)
            file.seek(0)
            stacks = file.read()
        records = _flight_recorder()
        # "window" is the name that the shared-memory transport has in dumps.
        entered = in_shared_memory.entered
        waiting_in = "window" if in_shared_memory.waiting else None
        for record in records.values():
            entries = [entry for entry in record.get("entries", []) if _counts(entry)]
            last_of_each_group = {entry["pg_id"]: entry["collective_seq_id"] for entry in entries}
            entered += sum(last_of_each_group.values())
            # We look at "retired", because on gloo an entry's "state" stays "scheduled".
            pending = [entry for entry in entries if not entry["retired"]]
            if _records_starts(entries):
                # The host runs ahead, so all ranks have enqueued the same collectives. A GPU that
                # hangs never starts its next one, while the other GPUs start it and wait.
                entered -= sum(entry["state"] == "scheduled" for entry in pending)
                pending = [entry for entry in pending if entry["state"] == "started"]
            if pending and not waiting_in:
                waiting_in = pending[0]["profiling_name"]
        records["window"] = asdict(in_shared_memory)
        return cls(stacks, records, entered, waiting_in)

    def save(self, folder: Path, rank: int) -> None:
        """Write the stacks and the flight recorder into `folder`, as two files."""
        stack_file(folder, rank).write_text(self.stacks)
        (folder / f"rank-{rank}-flight-recorder.json").write_text(json.dumps(self.flight_recorder))


def ignore_collectives_so_far() -> None:
    """Leave a warm-up's collectives out of the counts, as a rank that started cold has none."""
    global _ignored_until_ns
    entries = _flight_recorder().get("gloo", {}).get("entries", [])
    _ignored_until_ns = max((entry["time_created_ns"] + 1 for entry in entries), default=0)


def stack_file(folder: Path, rank: int) -> Path:
    """The file for a rank's stacks. This creates `folder`."""
    landmark.make_folder(folder)
    return folder / f"rank-{rank}-stack.txt"


def _records_starts(entries: list[dict[str, Any]]) -> bool:
    """Whether the back end notes when a collective starts. Only NCCL does, with timing enabled."""
    return any(entry.get("time_discovered_started_ns") for entry in entries)


def _scratch_file() -> IO[str]:
    if hasattr(os, "memfd_create"):  # TMPDIR may be full, or gone
        return os.fdopen(os.memfd_create("stacks"), "w+")
    return tempfile.TemporaryFile("w+")


def _counts(entry: dict[str, Any]) -> bool:
    """Whether this is a collective of training, and not of a warm-up or of the peer tier."""
    if entry["time_created_ns"] < _ignored_until_ns:
        return False
    _, description = entry["process_group"]
    return description == "default_pg" or not re.search("send|recv", entry["profiling_name"])


def _flight_recorder() -> dict[str, Any]:
    """Read torch's ring buffer of recent collectives. torch has only private functions for it."""
    c10d = torch._C._distributed_c10d
    records = {}
    for backend, function in ("gloo", "_dump_fr_trace_json"), ("nccl", "_dump_nccl_trace_json"):
        if hasattr(c10d, function):
            records[backend] = json.loads(getattr(c10d, function)())
    return records
