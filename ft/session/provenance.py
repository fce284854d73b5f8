"""What a run's bits depend on besides its config and data: the software, processor and code.

A run records these. It can resume after any of them has changed, but it then warns that its
bits may differ from those of an undisturbed run. The nodes of one job must have the same code and
software: otherwise a micro-batch's gradient would depend on which rank computes it.
"""

import ast
import collections
import contextlib
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Iterator, Sequence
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


def describe(device_type: str, libraries: Sequence[str]) -> dict[str, Any]:
    """Return the versions and the processor in use, for `environment.json`."""
    try:
        version = importlib.metadata.version("ftgpt")
    except importlib.metadata.PackageNotFoundError:
        version = None
    return {"ftgpt": version, "commit": _git_commit(), "stack": _our_stack(device_type, libraries)}


def record(run: RunDir, device_type: str, libraries: Sequence[str]) -> None:
    """Record this launch's software and processor, and warn if a begun run had others."""
    stack = _our_stack(device_type, libraries)
    if run.has_begun():
        _compare(run, last_launchs_stack(run), stack)
    checksums.write(run.stack_file, stack)


def check_ranks(run: RunDir, group: Group, libraries: Sequence[str]) -> list[str]:
    """Refuse ranks with different software, and warn of each node with another processor.

    Every rank must call this, each time that the group forms. It returns a description of each
    rank's stack. Ranks with equal descriptions compute the same bits.
    """
    reports = group.gather((group.node, _our_stack(group.device.type, libraries)))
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


def must_be_common(code: "Code | None", libraries: Sequence[str]) -> dict[str, Any]:
    """Return the versions and the hashes that all nodes must share, under names for messages."""
    return _versions_in(_our_stack("cpu", libraries)) | (code.named_hashes() if code else {})


def _our_stack(device_type: str, libraries: Sequence[str]) -> Stack:
    return {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        **{name: importlib.import_module(name).__version__ for name in libraries},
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
        *packages: The names of folders beside the script, whose Python files count too. Without
            any, the files count that the script imports from its own folder.
    """

    def __init__(self, script: str, *packages: str) -> None:
        path = Path(script).absolute()
        root = path.parent
        files = [path] if packages else _with_local_imports(path)
        for package in packages:
            files += (root / package).rglob("[!.]*.py")
        self._own_files = [] if packages else list(files)
        self._hashes = {
            file.relative_to(root).as_posix(): xxhash.xxh3_64_hexdigest(file.read_bytes())
            for file in sorted(files)
        }

    def named_hashes(self) -> dict[str, str]:
        return {f"the code of {file}": digest for file, digest in self._hashes.items()}

    def hashes_now(self) -> list[str | None]:
        """Hash a loop's own files again. A worker gets an edit if it imports that file late."""
        return [
            xxhash.xxh3_64_hexdigest(file.read_bytes()) if file.is_file() else None
            for file in self._own_files
        ]

    def changes(self, run: RunDir) -> list[str]:
        """Return the files that were edited or removed since the run last started."""
        try:
            before = dict(json.loads(run.code_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return []
        return sorted(name for name, _ in before.items() - self._hashes.items())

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
        if not run.code_file.exists() or run.code_file.read_bytes() != text:
            durable.write(run.code_file, text)


def _with_local_imports(script: Path) -> list[Path]:
    """Return the script, and the files under its folder that it imports, directly or not.

    This reads the source. `sys.modules` would depend on what each process has happened to import.
    """
    files = [script]
    for file in files:  # the list grows
        for module in _imported_paths(file, script.parent):
            for found in module.with_name(f"{module.name}.py"), module / "__init__.py":
                if found not in files and found.is_relative_to(script.parent) and found.is_file():
                    files.append(found)
    return files


def _imported_paths(file: Path, root: Path) -> Iterator[Path]:
    """Yield where each module that `file` imports would be, without `.py`, and its packages."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] != "ft":  # it may lie beside the script, and it is no part of the loop
                yield from (base.joinpath(*parts[: n + 1]) for n in range(len(parts)))
