"""Settings and facts of the host's processors. Most matter only when the ranks compute on them."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

import torch

_M_TRIM_THRESHOLD = -1  # the names and numbers are those of malloc.h
_M_MMAP_THRESHOLD = -3
_MKL_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def prepare() -> None:
    """Set this process up for training on the CPU."""
    _use_batch_scheduling()
    _choose_mkl_kernels()
    _keep_freed_memory()


def _use_batch_scheduling() -> None:
    """Stop this process's threads from preempting one another.

    When every core is busy, gloo's network thread preempts the thread whose lock it needs, and then
    spins. Batch scheduling prevents that, and cuts a small collective's time to a third.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _choose_mkl_kernels() -> None:
    """Call each of MKL's vector functions once, from a single thread.

    MKL chooses a function's kernel at its first call. If two threads make that call at once, one of
    them may get a less exact kernel (pytorch/pytorch#188792). Every restart has a first call.
    """
    for name in _MKL_FUNCTIONS.split():
        getattr(torch.ones(1), name)()


def _keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that each step need not page its activations in anew."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest value that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def has_idle_core_for_each(ranks: int) -> bool:
    """Whether so many ranks like this one leave a core for a background thread of each."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) >= ranks * (torch.get_num_threads() + 1)


def seconds_waiting_for_a_core() -> float:
    """How long this thread has been ready to run while other work had the cores."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:  # noqa: PTH123
            nanoseconds = int(file.read(99).split()[1])
    except OSError:
        return 0.0
    return nanoseconds / 1e9


def name() -> str:
    """The processor's model, and the vector instructions that torch uses on it."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"
