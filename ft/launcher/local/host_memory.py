"""What the kernel knows about this job's memory on the host."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_RESERVED_SHARE = 0.1  # training may still grow, as at its first evaluation or save


def spare_bytes() -> float:
    """How much memory training can do without. It is negative if memory is short.

    A scheduler's limit counts too: in a container, the kernel may kill every process at once.
    """
    host = psutil.virtual_memory()
    spare = host.available - _RESERVED_SHARE * host.total
    for folder, version in _own_cgroups():
        # Where there is no limit, the file is missing, or holds the word "max".
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit_file = folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")
            limit = int(limit_file.read_text())
            counts = _counts(folder / "memory.stat")
            # The page cache is left out, since the kernel gives that back.
            names = ("anon", "shmem") if version == 2 else ("total_rss", "total_shmem")
            used = sum(counts[name] for name in names)
            spare = min(spare, (1 - _RESERVED_SHARE) * limit - used)
    return spare


def oom_kills() -> int:
    """How many processes in our cgroup the kernel has killed for memory.

    Such a process dies of an ordinary SIGKILL, so only this count shows the reason.
    """
    for folder, version in _own_cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):
            name = "memory.events" if version == 2 else "memory.oom_control"
            return _counts(folder / name)["oom_kill"]
    return 0


def _own_cgroups() -> Iterator[tuple[Path, int]]:
    """Yield the folder and the version of our memory cgroup, and then of each one above it.

    Slurm sets its limit above ours. A container may see its own cgroup as the root.
    """
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    paths = {}  # our cgroup's path, by controller
    for line in lines:
        _, controller, path = line.split(":", 2)
        paths[controller] = Path(path.removeprefix("/"))
    # In version 2 the controller has no name.
    controller, version = ("memory", 1) if "memory" in paths else ("", 2)
    own = paths.get(controller, Path())
    for cgroup in own, *own.parents:
        yield _CGROUPS / controller / cgroup, version


def _counts(file: Path) -> dict[str, int]:
    pairs = map(str.split, file.read_text().splitlines())
    return {name: int(count) for name, count in pairs}
