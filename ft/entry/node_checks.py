"""Whether this node can do its part: it has the job's device, and the tools to compile for it.

The launcher decides once between the GPUs and the CPU, and its workers get that decision. A node
whose GPUs fail ends with status 75, because a scheduler takes 2 for the end of the whole job.
"""

import os
import shutil
import sysconfig
from pathlib import Path

from ft.base.errors import InputError, Stopped
from ft.launcher.config import LaunchConfig
from ft.parallel import device
from ft.records.run_dir import RunDir
from ft.session import provenance

_ADVICE = "Use a node whose GPUs work, or set train.device=cpu on all nodes"
# The variable that names each device's compiler, and the programs that torch tries without it.
_COMPILERS = {"cuda": ("CC", ["gcc", "clang"]), "cpu": ("CXX", ["g++"])}


def choose_device(asked: str, config: LaunchConfig, run: RunDir) -> str:
    """Return `cpu` or `cuda`, and refuse a node that lacks the GPUs that it needs.

    Args:
        asked: `auto`, `cpu` or `cuda`.
        config: The numbers of nodes and ranks.
        run: The run's folder.
    """
    has_other_nodes = config.node_range()[1] > 1
    if asked == "auto" and has_other_nodes and device.installed_gpus():
        asked = "cuda"  # or a node with a broken driver could start the whole job on the CPU
    try:
        device.ranks(asked, config.nproc)
    except device.NoGpuError as error:
        if has_other_nodes or (run.has_begun() and provenance.device_type(run) == "cuda"):
            raise Stopped(f"this node cannot train: {error}. {_ADVICE}") from error
        raise
    return device.resolve(asked)


def check_same_device(asked: str, chosen: str, run: RunDir, is_joining: bool) -> None:
    """Refuse a device other than that of the running nodes, and a move to the CPU under `auto`."""
    if not (is_joining or run.has_begun()) or chosen == provenance.device_type(run):
        return
    if asked == "auto" and chosen == "cpu":
        raise Stopped(
            f"{run.path} trains on GPUs, and torch sees none here: {device.why_no_gpu()}. {_ADVICE}"
        )
    if is_joining:
        raise InputError(
            f"train.device is {chosen} here, and {provenance.device_type(run)} on the nodes that "
            f"are running {run.path}"
        )


def warn_of_unused_gpus(asked: str, chosen: str, run: RunDir) -> None:
    if asked == "auto" and chosen == "cpu" and (count := device.installed_gpus()):
        run.warn(
            f"TRAINING ON THE CPU, although this machine has {count} GPU{'s' if count > 1 else ''}"
            f": {device.why_no_gpu()}. Set train.device=cuda to make this an error, or "
            "train.device=cpu if you mean it"
        )


def check_compiler(device_type: str, config: LaunchConfig, run: RunDir) -> None:
    """Refuse a node on which `torch.compile` would fail in every rank, at every restart."""
    variable, usual = _COMPILERS[device_type]
    programs = [os.environ[variable]] if os.environ.get(variable) else usual
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not any(map(shutil.which, programs)):
        missing = f"the compiler {' or '.join(programs)}"
    elif not header.exists():
        missing = f"Python's header {header}"
    else:
        return
    may_have_sound_nodes = config.node_range()[1] > 1 and run.environment_file.exists()
    raise (Stopped if may_have_sound_nodes else InputError)(
        f"torch.compile needs {missing}, which this node lacks. On Debian or Ubuntu, install g++ "
        "and python3-dev. To do without, set parallel.compile=false parallel.loss=plain"
    )
