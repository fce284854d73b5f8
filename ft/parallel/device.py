"""All that differs between a CPU and a GPU. No other file in `ft` calls `torch.cuda`."""

import contextlib
import os
import re
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ft.base.errors import InputError
from ft.parallel import compile_cache, cpu, foreach

CPU_RANKS = 2  # on a node, unless launch.nproc is set
DEVICE_FILES = Path("/dev")
# A standby leaves this share of a GPU free, since training may still grow, as when it evaluates.
_RESERVED_SHARE = 0.1
_LEAST_STANDBY_BYTES = 2 << 30  # its context and kernels take up to half of this
_MOST_KEPT_BYTES = 256 << 20  # in tensors, while it waits

# The makers' peak rates for dense bf16, in TFLOP/s. A longer name must come before a shorter one.
_PEAK_TFLOPS = {
    **dict.fromkeys(["GB300", "GB200", "MI355X"], 2500),
    **dict.fromkeys(["B300", "B200"], 2250),
    **dict.fromkeys(["MI325X", "MI300X"], 1307),
    **dict.fromkeys(["H200 NVL", "H100 NVL"], 835),
    **dict.fromkeys(["H100 PCIe", "H800 PCIe"], 756),
    **dict.fromkeys(["GH200", "H200", "H100", "H800"], 989),
    **dict.fromkeys(["A100", "A800"], 312),
    "H20": 148,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 5090": 209.5,
    "RTX 4090": 165.2,
}

# Inductor can choose between kernels by timing them. Timings differ from one node to the next, and
# the kernels round differently. These options forbid that, whatever the environment asks for.
_COMPILE_OPTIONS: dict[str, Any] = {
    "deterministic": True,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "combo_kernels": False,
    # The static launcher holds the GIL while it waits for room in CUDA's queue. A rank that only
    # waits for the others would then not answer the watchdog, and would look like a hang's cause.
    "use_static_cuda_launcher": False,
}


# Choosing the device


class NoGpuError(InputError):
    """This node cannot use a GPU that it needs."""


def resolve(device_type: str) -> str:
    """Turn `auto`, `cpu` or `cuda` into the device type to use."""
    if device_type == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda" and not torch.cuda.is_available():
        raise NoGpuError(f"torch sees no GPU: {why_no_gpu()}")
    return device_type


def installed_gpus() -> int:
    """How many GPUs this machine has, whether or not torch can use them."""
    return len(list(DEVICE_FILES.glob("nvidia[0-9]*")))


def breaks_forked_children() -> bool:
    """Whether this process has called CUDA's driver, so that a forked child could not use a GPU.

    Even `torch.cuda.is_available()` calls the driver. torch says so only in a child, so fork one.
    """
    with warnings.catch_warnings(action="ignore"):  # of other threads, which this child never needs
        child = os.fork()
    if child == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    return os.waitpid(child, 0)[1] != 0


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names the cause, such as a driver that is too old
        return str(error).partition("\n")[0].rstrip(".")
    return "CUDA reports no device"


def ranks(device_type: str, asked: int | None) -> int:
    """How many ranks to start on this node."""
    if resolve(device_type) == "cpu":
        return asked or CPU_RANKS
    gpus = torch.cuda.device_count()
    if asked and asked > gpus:
        raise NoGpuError(
            f"launch.nproc={asked} needs as many GPUs, and this node has {gpus}. "
            "If it should have no more, lower launch.nproc"
        )
    return asked or gpus


def split_into_nodes(device_type: str, nproc: int, most: int) -> list[dict[str, str]]:
    """Environment variables for up to `most` launchers on this machine, with separate GPUs."""
    if resolve(device_type) == "cpu":
        return [{}] * most
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(count)]
    starts = range(0, count - ranks(device_type, nproc) + 1, nproc)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[n : n + nproc])} for n in starts[:most]]


def claim(device_type: str, local_rank: int) -> torch.device:
    """Select this rank's device, and ask for kernels that give the same bits every time."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
    torch.use_deterministic_algorithms(True)
    # That switch also fills every new tensor with NaN, which costs time and changes no result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if resolve(device_type) == "cpu":
        cpu.prepare()
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise NoGpuError(f"torch no longer sees GPU {local_rank}")
    claimed = torch.device("cuda", local_rank)
    try:
        torch.cuda.set_device(local_rank)
        compile_cache.settle_attention_kernels(claimed)
    except RuntimeError as error:  # no model is here yet, so another process has the card
        cause = str(error).partition("\n")[0]
        raise NoGpuError(f"cannot use GPU {local_rank}: {cause}") from error
    return claimed


# What `auto` means on each device. No default may depend on the number of ranks.


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if is_gpu(device) else "gloo"


def compute_dtype(device: torch.device, precision: str) -> torch.dtype:
    if precision == "auto":
        has_bf16 = is_gpu(device) and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def activations_are_large(device: torch.device, size_bytes: int) -> bool:
    """Whether activations of this size should be recomputed rather than kept."""
    if not is_gpu(device):
        return False
    return size_bytes > torch.cuda.get_device_properties(device).total_memory / 4


def chunk_numel(device: torch.device) -> int:
    """How many elements to process at a time, when making several passes over a large tensor.

    On a CPU a chunk fits a core's cache. On a GPU it is large enough to be worth a kernel launch.
    """
    return 1 << 24 if is_gpu(device) else 1 << 16


# Computing and copying


def seed(value: int) -> None:
    """Seed torch's generators.

    `torch.manual_seed` is too slow to call for each micro-batch: it formats a stack trace for
    every back end that is not in use.
    """
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


def compile_repeatably(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, with options under which every node generates the same kernels."""
    compiled = torch.compile(function, dynamic=False, options=dict(_COMPILE_OPTIONS))
    return compile_cache.checking_settings(compiled, getattr(function, "__qualname__", ""))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to the device, without waiting for the kernels that are queued there.

    Only a copy from pinned memory can be queued. One from ordinary memory blocks the host.
    """
    if is_gpu(device) and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=is_gpu(device))


Mark = torch.cuda.Event | None  # a point in the training stream; None on the CPU


class Copier:
    """Copies tensors to host memory from a background thread, on a CUDA stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if is_gpu(device) else None
        self._pinned: list[Tensor] = []

    def mark(self) -> Mark:
        """Record the point in the training stream that a copy must wait for."""
        if self._stream is None:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def pin(self, buffer: Tensor) -> None:
        """Let the GPU write straight to `buffer`. If the driver refuses, copies are only slower."""
        if self._stream is None:
            return
        torch.cuda.set_device(self._stream.device)  # a new thread starts on GPU 0
        error = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
        if int(error) == 0:
            self._pinned.append(buffer)
            return
        # The error stays pending on this thread until a kernel launch reports it, so launch one.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self._stream.device).add_(1)

    @contextlib.contextmanager
    def stream_after(self, mark: Mark) -> Iterator[None]:
        """Sleep until the GPU has reached `mark`, and queue the block's work on the copy stream."""
        if self._stream is None:
            yield
            return
        assert mark
        mark.synchronize()  # a read in the block would wait too, but it would keep a core busy
        with torch.cuda.stream(self._stream):
            yield

    def copy(self, targets: list[Tensor], sources: list[Tensor], after: Mark) -> None:
        """Copy the tensors once the GPU has reached `after`, and wait until that is done."""
        if self._stream is None:
            foreach.copy_(targets, sources)
            return
        with self.stream_after(after):
            foreach.copy_(targets, sources, non_blocking=True)
        done = torch.cuda.Event(blocking=True)  # waiting for it sleeps; for a stream, it spins
        done.record(self._stream)
        done.synchronize()

    def close(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())


# Sharing a device with a standby


def has_room_for_standby(device: torch.device) -> bool:
    """Asked by a worker. The host's memory is the launcher's concern."""
    return not is_gpu(device) or _spare_bytes(device) > _LEAST_STANDBY_BYTES


@contextlib.contextmanager
def leaving_room_for_training(device: torch.device) -> Iterator[None]:
    """In this block, an allocation fails if it would take memory that training may need."""
    if not is_gpu(device):
        yield
        return
    total = torch.cuda.get_device_properties(device).total_memory
    usual = torch.cuda.get_per_process_memory_fraction(device)
    spare = max(_spare_bytes(device), 0) / total
    torch.cuda.set_per_process_memory_fraction(min(spare, usual), device)
    yield
    torch.cuda.set_per_process_memory_fraction(usual, device)
    # cuDNN catches such a failure, and from then on uses another kernel, which rounds differently.
    if torch.cuda.memory_stats(device).get("num_ooms"):
        raise torch.OutOfMemoryError("the warm-up needs more memory than training leaves free")


def release_memory(device: torch.device) -> None:
    """Give back the memory of the tensors that were freed, which the allocators would keep."""
    cpu.release_freed_memory()
    if is_gpu(device):
        torch._C._cuda_clearCublasWorkspaces()  # each may lie in a large block, and keep all of it
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        if (kept := torch.cuda.memory_reserved(device)) > _MOST_KEPT_BYTES:
            raise MemoryError(f"the warm-up has kept {kept / 1e6:,.0f} MB of the GPU's memory")


def _spare_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    return free - _RESERVED_SHARE * total


# Measuring


class Stopwatch:
    """Adds up intervals of this rank's work. It uses CUDA events on a GPU, which lags the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = is_gpu(device)
        self._times: list[Any] = []  # the start and the end of each interval, in turn

    def resume(self) -> None:
        if not self._is_running():
            self._record_time()

    def pause(self) -> None:
        if self._is_running():
            self._record_time()

    def lap(self) -> float:
        """Return the seconds since the last lap, and reset. The stopwatch must be paused."""
        intervals = list(zip(self._times[::2], self._times[1::2], strict=True))
        self._times = []
        if not self._on_gpu:
            return sum(end - start for start, end in intervals)
        intervals[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in intervals) / 1000

    def _is_running(self) -> bool:
        return len(self._times) % 2 == 1

    def _record_time(self) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._times.append(event)
        else:
            # A rank that waits for a core is not slow itself, so that time does not count.
            self._times.append(time.perf_counter() - cpu.seconds_waiting_for_a_core())


def peak_memory_mb(device: torch.device) -> float:
    """The most that this process has held: in tensors on a GPU, and in resident pages on a CPU."""
    if is_gpu(device):
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def processor(device_type: str) -> str:
    return torch.cuda.get_device_name() if resolve(device_type) == "cuda" else cpu.name()


def type_of(processor_name: str) -> str:
    """The device type that `processor` has named. Only a CPU's name ends with a bracket."""
    return "cpu" if processor_name.endswith(")") else "cuda"


def peak_flops(processor_name: str) -> float | None:
    """The rate that MFU is a share of, or None for a processor that is not in the table."""
    if "Laptop" in processor_name:  # it has the name of a desktop card, and is much slower
        return None
    for name, teraflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b{name}\b", processor_name):
            return teraflops * 1e12
    return None
