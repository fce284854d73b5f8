"""Recognises a worker that ran out of memory.

If no step has ever fitted, a restart would not help, so the launcher stops with advice. Otherwise
something else may have taken this node's memory, and it is a failure like any other.
"""

import time
from collections import deque

import torch

from ft.launcher.local import host_memory

ADVICE = (
    "Lower train.micro_batch, set parallel.activation_checkpointing=true and parallel.zero=3, "
    "or use more ranks. Snapshots take RAM too, which checkpoint.memory_every=0 frees"
)
_SAMPLE_EVERY_S = 10  # a large process can take this long to be gone after the kernel has killed it
# Only torch's GPU allocator has an error type of its own. The others raise a RuntimeError.
_FAILED_ALLOCATIONS = (
    "DefaultCPUAllocator:",
    "out of memory",  # CUDA's own words, which a new context, Triton and NCCL all pass on
    "Failed to CUDA calloc",  # NCCL
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
    "_ALLOCATION_FAILED",  # cuDNN 9
)


def caused(error: Exception) -> bool:
    """Whether `error` means that an allocation failed."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in _FAILED_ALLOCATIONS
    )


class RecentOomKills:
    """True if the kernel has killed a process for memory in the last 10 to 20 seconds.

    The kernel only keeps a total, and an old kill does not explain why a worker died just now.
    """

    def __init__(self) -> None:
        self._samples = deque([(time.monotonic(), host_memory.oom_kills())], maxlen=2)

    def tick(self) -> None:
        """Sample the kernel's total, if it is time to. Call this often."""
        sampled_at, _ = self._samples[-1]
        if time.monotonic() - sampled_at > _SAMPLE_EVERY_S:
            self._samples.append((time.monotonic(), host_memory.oom_kills()))

    def __bool__(self) -> bool:
        _, earlier_kills = self._samples[0]
        return host_memory.oom_kills() > earlier_kills
