"""What a run's bits depend on besides its config and data: the software, processor and code.

A run records these. It can resume after any of them has changed, but it then warns that its
bits may differ from those of an undisturbed run. The nodes of one job must have the same code and
software: otherwise a micro-batch's gradient would depend on which rank computes it.
"""

import collections
import contextlib
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from ft.base import checksums, durable
from ft.base.errors import InputError
from ft.parallel import device
from ft.parallel.group import Group
from ft.records.run_dir import RunDir

Stack = dict[str, Any]  # the software's versions, and the processor's name

_FILES_IN_A_WARNING = 5


def describe(device_type: str) -> dict[str, Any]:
    """Return the versions and the processor in use, for `environment.json`."""
    try:
        version = importlib.metadata.version("ftgpt")
    except importlib.metadata.PackageNotFoundError:
        version = None
    return {"ftgpt": version, "commit": _git_commit(), "stack": _our_stack(device_type)}


def record(run: RunDir, device_type: str) -> None:
    """Record this launch's software and processor, and warn if a begun run had others."""
    if run.has_begun():
        _compare(run, last_launchs_stack(run), _our_stack(device_type))
    checksums.write(run.stack_file, _our_stack(device_type))


def check_ranks(run: RunDir, group: Group) -> list[str]:
    """Refuse ranks with different software, and warn of each node with another processor.

    Every rank must call this, each time that the group forms. It returns a description of each
    rank's stack. Ranks with equal descriptions compute the same bits.
    """
    reports = group.gather((group.node, _our_stack(group.device.type)))
    for node, stack in reports:
        _refuse_differences(_versions_in(reports[0][1]), _versions_in(stack), reports[0][0], node)
    if group.rank == 0:
        expected = last_launchs_stack(run)
        nodes_by_stack = collections.defaultdict(set)
        for node, stack in reports:
            nodes_by_stack[json.dumps(stack)].add(node)
        for text, nodes in nodes_by_stack.items():
            _compare(run, expected, json.loads(text), sorted(nodes))
    return [json.dumps(stack) for _, stack in reports]


def _refuse_differences(
    ours: dict[str, Any], theirs: dict[str, Any], node: str, other: str
) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise InputError(f"{name} differs between {node} and {other}. All nodes need the same")


def _versions_in(stack: Stack) -> Stack:
    return {f"the version of {name}": stack[name] for name in stack if name != "device"}


def must_be_common(code: "Code | None") -> dict[str, Any]:
    """Return the versions and the hashes that all nodes must share, under names for messages."""
    return _versions_in(_our_stack("cpu")) | (code.named_hashes() if code else {})


def _our_stack(device_type: str) -> Stack:
    return {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        "device": device.processor(device_type),
    }


def last_launchs_stack(run: RunDir) -> Stack:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return checksums.read(run.stack_file)
    # Earlier releases had no such file.
    launches = [row for row in run.key_events("stack_changed") if "nodes" not in row]
    return (launches[-1] if launches else run.environment()).get("stack", {})


def device_type(run: RunDir) -> str:
    """Return `cpu` or `cuda`, for the processor of the run's last launch."""
    return device.type_of(last_launchs_stack(run).get("device", "()"))


def _compare(run: RunDir, before: Stack, now: Stack, nodes: Sequence[str] = ()) -> None:
    changes = [
        f"{name} was {before.get(name)}, is {value}"
        for name, value in now.items()
        if before.get(name) != value
    ]
    if not changes:
        return
    where = f"on {', '.join(nodes)}, " if nodes else ""
    run.warn(f"{where}{'; '.join(changes)}. The run goes on, but its bits may differ from here on")
    fields = {"nodes": nodes} if nodes else {}
    run.log_event("stack_changed", stack=now, **fields)


def _git_commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        # This is an installed copy. git would search upwards, and might find another project.
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.check_output(command, cwd=root, stderr=subprocess.PIPE).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return None


class Code:
    """A hash of each source file of a program, to notice when a run resumes with other code.

    Create it while the script is being imported. The files may be edited later, and the hashes
    must describe the code that is running.

    Args:
        script: The path of the main script.
        *packages: The names of folders beside the script, whose Python files count too.
    """

    def __init__(self, script: str, *packages: str) -> None:
        root = Path(script).parent
        files = [Path(script)]
        for package in packages:
            files += (root / package).rglob("[!.]*.py")
        self._hashes = {
            file.relative_to(root).as_posix(): xxhash.xxh3_64_hexdigest(file.read_bytes())
            for file in sorted(files)
        }

    def named_hashes(self) -> dict[str, str]:
        return {f"the code of {file}": digest for file, digest in self._hashes.items()}

    def changes(self, run: RunDir) -> list[str]:
        """Return the files that were edited, added or removed since the run last started."""
        try:
            before = dict(json.loads(run.code_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return []
        return sorted({name for name, _ in before.items() ^ self._hashes.items()})

    def check(self, run: RunDir, group: Group) -> None:
        """Refuse code that differs between nodes, warn if it is new, and then record it.

        Every rank must call this, each time that the group forms.
        """
        text = json.dumps(self._hashes, indent=0).encode()
        our_digest = xxhash.xxh3_64_hexdigest(text)
        # Each node may have its own copy of the code. The files' hashes are sent only if needed.
        if len(set(group.gather(our_digest))) > 1:
            reports = group.gather((group.node, self.named_hashes()))
            for node, hashes in reports:
                _refuse_differences(reports[0][1], hashes, reports[0][0], node)
        if group.rank != 0:
            return
        files = self.changes(run)
        if files and run.has_begun():
            listed = ", ".join(files[:_FILES_IN_A_WARNING])
            if len(files) > _FILES_IN_A_WARNING:
                listed += ", ..."
            run.warn(f"the code has changed ({listed}), so the bits may differ from here on")
            run.log_event("code_changed", files=files)
        if files or not run.code_file.exists():
            durable.write(run.code_file, text)
